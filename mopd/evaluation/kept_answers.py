"""Whether `mopd generate` may use the answers that an interrupted call left, and what `on_change` does if not."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from mopd.base.errors import InputError
from mopd.base.run_folder import read_document, write_document
from mopd.base.terminal import warn
from mopd.runs.code import Named, changed_files, describe_user_code, digests_of
from mopd.runs.identity import next_free_name
from mopd.runs.provenance import Source, describe_source

RECORD = "job.json"
# These name a place, or have no effect on an answer.
NOT_COMPARED = r"model|models|user_code|domains\.[^.]+\.(eval|test|try_task|grade_training|fetch_images)"


def claim_parts(
    scratch: Path,
    settings: Mapping[str, Any],
    sources: Iterable[Source],
    named_code: Named,
    on_change: str,
) -> None:
    """Leaves in `scratch` only answers that these settings, models and code would give, and records them there."""
    parts = sorted(scratch.glob("part-*.json"))
    before = read_document(scratch / RECORD) if parts and (scratch / RECORD).exists() else {}
    # Only the digests of files are reused. A branch of the Hub is resolved again, as it is when the model loads.
    known = {key: {"files": model.get("files")} for key, model in before.get("models", {}).items()}
    models = {source.key: describe_source(source, known.get(source.key, {})) for source in sources}
    code = describe_user_code(named_code)
    others = _changed_settings(before, settings) + _changed_models(before.get("models", {}), models) if before else []
    recorded, grading = before.get("user_code", {}), (key for key in named_code if key.startswith("domains."))
    edited = [key for key in grading if changed_files(digests_of(key, recorded), digests_of(key, code))]
    if (changes := others + edited) and on_change == "restart":
        (aside := next_free_name(scratch)).mkdir()
        for path in [*parts, scratch / RECORD]:
            path.rename(aside / path.name)
        warn(f"The answers of an interrupted call, whose {changes[0]} was different, are now in {aside}.")
    elif others or (edited and on_change == "refuse"):
        go_on = "" if others else " or on_change=continue to answer only the changed domains again"
        raise InputError(
            f"{scratch} holds answers from an interrupted call, whose {changes[0]} was different; repeat that call, "
            f"choose another --out, or set on_change=restart to start again{go_on}"
        )
    else:  # The answers that the earlier code left out are gone, so a domain's parts cannot just be graded again.
        domains = {key.split(".")[1] for key in edited}
        for path in (path for path in parts if path.stem.removeprefix("part-").rpartition("-")[0] in domains):
            path.unlink()
    write_document(scratch / RECORD, {**settings, "models": models, "user_code": code})


def _changed_settings(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [key for key in {**before, **now} if before.get(key) != now.get(key) and not re.fullmatch(NOT_COMPARED, key)]


def _changed_models(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    old, new = (
        {key: model.get("sha256") or (model["name"], model["revision"]) for key, model in models.items()}
        for models in (before, now)
    )
    return [key for key in old | new if old.get(key) != new.get(key)]

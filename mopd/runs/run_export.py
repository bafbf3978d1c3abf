"""A run's own `model/` and `adapter/`. They are written when it ends, and again if they are damaged or outdated."""

import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from mopd.base.run_folder import RunFolder, digest_files, read_document, sha256
from mopd.runs.manifest import add_to_manifest

if TYPE_CHECKING:
    from mopd.runs.export import Live


def write_export(
    folder: RunFolder, update: int, dtype: str, trust_remote_code: bool, card: str = "", live: "Live | None" = None
) -> list[str]:
    """Exports the checkpoint of `update` to the run's `model/` and `adapter/`. Returns warnings.

    This process must have written, loaded or verified that checkpoint.
    """
    from mopd.runs.export import export_verified  # Imported late, so that the launcher does not load torch.

    before = read_document(folder.manifest).get("export", {})
    written, kept = export_verified(
        folder.checkpoint(update), folder.model, folder.adapter, dtype, trust_remote_code, card, before, live
    )
    digests = {name: digest_files(folder.root / name, files) for name, files in written.items()}
    add_to_manifest(folder, export=digests, export_dtype=dtype, export_update=update)
    return [f"a file of the export had been changed, and is kept as {path}" for path in kept]


def _is_json(path: Path) -> bool:
    with suppress(ValueError):
        return json.loads(path.read_bytes()) is not None
    return False


def export_damage(folder: RunFolder) -> str | None:
    """Says how the export is not the run's, if it is not. The user may edit the model card or generation settings."""
    for name, files in read_document(folder.manifest).get("export", {}).items():
        for file, digest in ((file, digest) for file, digest in files.items() if not file.endswith(".md")):
            if not (path := folder.root / name / Path(file).name).is_file() or not path.stat().st_size:
                return f"{path} is missing or empty"
            if (".safetensors" in file or (file.endswith(".json") and not _is_json(path))) and sha256(path) != digest:
                return f"{path} is not what the run wrote"
    return None

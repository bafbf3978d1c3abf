"""Checks that the domains which a run keeps from its student's earlier run are still as that run had them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from mopd.base.errors import InputError
from mopd.base.locations import is_pickled, shown
from mopd.base.secrecy import HIDDEN
from mopd.config import DomainConfig, RunConfig
from mopd.config.keeping import AS_BEGUN, SPLITS, Earlier
from mopd.config.servers import McpConfig
from mopd.data import image_digests
from mopd.data.files import digest, listed
from mopd.runs.code import changed_files, describe_user_code, digests_of

# These hold for all domains at once, and change what a model reads or where its answer ends.
SHARED_SAMPLING = ("stop", "max_turns", "chat_template_args", "response_template")


def check_kept(config: RunConfig) -> list[str]:
    """Returns warnings. Raises InputError if a kept domain's rows or code are gone, or its rows have changed."""
    kept = {name: domain for name, domain in config.domains.items() if domain.kept}
    for name in (name for name, domain in kept.items() if not any(map(domain.has, SPLITS))):
        raise InputError(f"domains.{name}.kept: student.model has no such domain to keep here; remove this section")
    if config.forget == AS_BEGUN:
        raise InputError(
            "forget: this run takes the place of one that kept no domains of student.model, as earlier releases did; "
            "set `forget: []` to keep them, or `forget: all`"
        )
    if config.forget == "all" or not (earlier := Earlier.of(config.student.model)):
        return []
    for name in kept:
        _check_rows(config, name, earlier)
    with naming_forget(kept):
        warnings = _check_code(config, earlier)
    if lost := [name for name in earlier.domains if name not in config.domains and name not in config.forget]:
        warnings.append(
            f"student.model: this run can neither rehearse nor evaluate {', '.join(lost)} of {earlier.root}, and the "
            "student may forget them unnoticed; list them in `forget`, or give them `eval` rows and `kept: true`."
        )
    if unrehearsed := [n for n, d in kept.items() if d.train and not d.is_trained and not config.teaching.distils]:
        warnings.append(
            f"objective: {config.objective.type} has no teacher to rehearse {', '.join(unrehearsed)} against, so the "
            "run only evaluates them."
        )
    if unscored := [name for name, domain in kept.items() if not domain.has("eval")]:
        warnings.append(
            f"student.model: its run held out no rows of {', '.join(unscored)}, so they are rehearsed and not "
            "evaluated; give them `eval` rows."
        )
    return warnings + [
        f"sampling.{key}: the kept domains were trained with {was!r}, and now get {now!r}."
        for key in SHARED_SAMPLING
        if kept and (was := getattr(earlier.sampling, key)) != (now := getattr(config.sampling, key))
    ]


def describe_kept(config: RunConfig) -> list[str]:
    kept = [
        f"{name} ({f'{domain.samples_per_update} samples an update' if domain.is_trained else 'only evaluated'})"
        for name, domain in config.domains.items()
        if domain.kept
    ]
    return [f"student.model comes from a run, and keeps {', '.join(kept)}; `forget` drops a domain."] * bool(kept)


@contextmanager
def naming_forget(domains: Mapping[str, DomainConfig]) -> Iterator[None]:
    """Explains an error about a domain that the user never wrote."""
    try:
        yield
    except InputError as error:
        if name := next((n for n, d in domains.items() if d.kept and str(error).startswith(f"domains.{n}.")), None):
            raise InputError(f"{error} ({name} is kept from student.model, and `forget: [{name}]` drops it)") from error
        raise


def _check_rows(config: RunConfig, name: str, earlier: Earlier) -> None:
    for split in SPLITS:
        if not (source := getattr(config.domains[name], split)):
            continue
        key, cure = f"domains.{name}.{split}", f"or add {name} to `forget`"
        moved = f"set {key}=PATH with domains.{name}.kept=true"
        try:
            found, images = digest(source, split), earlier.manifest.get("images", {}).get(key)
            has_other_images = images and image_digests(config.domains, [key])[key] != images
        except InputError as error:
            raise InputError(
                f"{key}: it is kept from the run in {earlier.root}, but {error}; {moved}, {cure}"
            ) from None
        has_other_rows = split != "test" and found != earlier.manifest["data"].get(key, found)
        if has_other_rows or has_other_images:
            what = "rows" if has_other_rows else "images"
            raise InputError(
                f"{key}: {', '.join(map(shown, listed(source)))} has other {what} than the run in {earlier.root} read; "
                f"to use the old rows, {moved}; to use these, write the domain out with `teacher: earlier`; {cure}"
            )


def _check_code(config: RunConfig, earlier: Earlier) -> list[str]:
    warnings = []
    for key, code in config.named_code.items():
        if not (key.startswith("domains.") and config.domains[key.split(".")[1]].kept):
            continue
        home, function = code if isinstance(code, tuple) else ("", "")  # A server has no file.
        cure = f"set {'.'.join(key.split('.')[:3])} again"
        if (home.endswith(".py") or is_pickled(home)) and not Path(home).exists():
            what = f"{function}, a callable that was given to mopd.train," if is_pickled(home) else home
            raise InputError(f"{key}: {what} is gone; {cure}")
        if isinstance(code, McpConfig) and any(HIDDEN in word for word in code.mcp):
            raise InputError(f"{key}: its command has a secret, which the run in {earlier.root} did not store; {cure}")
        now = digests_of(key, describe_user_code({key: code}))
        if changed_files(digests_of(key, earlier.manifest.get("user_code", {})), now):
            warnings.append(f"{key}: its code has changed since the run in {earlier.root}, so its scores may differ.")
    return warnings

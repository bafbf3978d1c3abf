"""The names under which the teachers' OpenAI-compatible servers answered when a run began."""

from contextlib import suppress

from mopd.base.errors import CrashError, InputError
from mopd.base.run_folder import RunFolder, read_if_whole


def served_models(folder: RunFolder) -> dict[str, str]:
    """By teacher."""
    with suppress(InputError, OSError):  # A teacher that was started by hand may have no access to the run's folder.
        return dict(read_if_whole(folder.manifest).get("served_models", {}))
    return {}


def check_served_model(folder: RunFolder, teacher: str, found: str, is_service: bool = False) -> None:
    """Raises InputError if the run began with another model.

    A run that has no checkpoint starts afresh with its next trainer, so only its services must wait for that.
    """
    if (known := served_models(folder).get(teacher, found)) == found:
        return
    cause = (
        f"the run in {folder.root} began with {known}, and the server now answers as {found}; "
        f"serve {known} again, or choose another `output`"
    )
    if folder.has_begun():
        raise InputError(f"teachers.{teacher}.engine: {cause}")
    if is_service:
        raise CrashError(f"teachers.{teacher}.engine: {cause}")

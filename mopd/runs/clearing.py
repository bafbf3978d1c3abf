"""Removes the files in which large samples and images wait. Any file of the user's among them stays."""

from contextlib import suppress

from mopd.base.run_folder import RunFolder

LEASE = "[0-9a-f]" * 32
DIGEST = "[0-9a-f]" * 64


def remove_payloads(folder: RunFolder, through_update: int | None = None) -> None:
    """Removes the samples' arrays up to and including those of an update, or else all of them."""
    for update in [path for path in folder.payloads.glob("*") if path.name.isdecimal()]:
        if through_update is None or int(update.name) <= through_update:
            with suppress(OSError):
                for path in list(update.glob(LEASE)):
                    path.unlink(missing_ok=True)
                update.rmdir()
    if through_update is None:
        with suppress(OSError):
            folder.payloads.rmdir()


def remove_images(folder: RunFolder) -> None:
    with suppress(OSError):
        for path in list(folder.images.glob(f"{DIGEST}*")):
            path.unlink(missing_ok=True)
        folder.images.rmdir()

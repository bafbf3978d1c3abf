"""What is left to do when a run that is started has finished already."""

from pathlib import Path

from mopd.base.errors import InputError
from mopd.base.run_folder import RunFolder, is_checkpoint, read_document
from mopd.config import RunConfig
from mopd.config.resolved import resolve
from mopd.runs.decisions import kept_choices, read_pins
from mopd.runs.run_export import export_damage, write_export


def mend_export(given: RunConfig) -> list[str]:
    """Exports a finished run again if its export is damaged or outdated. Returns warnings that say what it did."""
    folder, config = RunFolder(given.output), resolve(given, read_pins(given.output), kept_choices(given))
    is_made = config.student.merge or is_checkpoint(Path(config.student.model))
    if config.student.lora and is_made and not folder.start.exists() and folder.saved_updates():
        from mopd.prepare import merged_start  # It imports torch, which a launcher does without.

        merged_start.prepare(config)  # An adapter needs its base, which a mirror does not keep.
        merged_start.base_student(config)
    if not (cause := export_damage(folder) or _other_dtype(folder, config.training.export_dtype)):
        return []
    if not folder.checkpoint(update := folder.read_summary()["updates"]).exists():
        raise InputError(f"{cause}, and {folder.checkpoint(update)} is gone; put it back, or choose another `output`")
    from mopd.runs.checkpoint_files import verify_checkpoint  # It imports torch too.

    verify_checkpoint(folder.checkpoint(update))
    warnings = write_export(folder, update, config.training.export_dtype, config.student.trust_remote_code)
    return [f"{cause}, so the model was exported again", *warnings]


def _other_dtype(folder: RunFolder, wanted: str) -> str | None:
    manifest = read_document(folder.manifest)
    dtype = manifest.get("export_dtype", manifest["config"]["training"]["export_dtype"])
    return f"training.export_dtype was {dtype}" if dtype != wanted else None

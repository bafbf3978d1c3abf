"""What the demos share: stages that are reused once finished, and a last stage that takes the user's overrides."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mopd.base import terminal
from mopd.base.ownership import claim, write_own
from mopd.base.run_folder import RunFolder
from mopd.config import RunConfig
from mopd.config.config_file import build_config, dump_config
from mopd.launch.local.run import run
from mopd.prepare.finished import mend_export
from mopd.reports import display


def claim_folder(out: Path, *names: str) -> None:
    """Refuses, before a demo's first write, a folder where any of these files is the user's."""
    claim([out / name for name in names], "rename it, or choose another --out")


def run_stages(out: Path, recipes: Mapping[str, dict[str, Any]]) -> None:
    """Takes recipes by title, in order."""
    for title, recipe in recipes.items():
        stage = build_config(recipe, [], title, out)
        if RunFolder(stage.output).is_finished(stage.training.updates, stage.may_stop_early):
            terminal.err.print(f"{title}: reusing {stage.output / 'model'}")
            for warning in mend_export(stage):
                terminal.warn(f"{warning}.")
        else:
            claim([path := stage.output.with_suffix(".yaml")], "rename it", lambda file: file.with_suffix("").exists())
            write_own(path, dump_config(stage, stage.output.parent))
            run(stage, title)


def run_last_stage(out: Path, config: RunConfig, title: str) -> None:
    """A run of other settings is moved aside, unless the user has set `on_change`."""
    write_own(out / "run.yaml", dump_config(config, out))
    if not config.is_set("on_change"):
        config = config.model_copy(update={"on_change": "restart"})
    display.print_summary(run(config, title))

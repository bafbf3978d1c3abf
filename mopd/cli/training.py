"""The commands that train on this machine, or test that it can: `run`, `check` and `doctor`."""

from pathlib import Path
from typing import Annotated

import typer

from mopd.base.errors import RunError
from mopd.base.secrecy import redact
from mopd.cli.arguments import ConfigPath, Overrides, read_config


def run(config_path: ConfigPath, overrides: Overrides = None) -> None:
    """Check a config, start its services here, and train. Run again, it resumes."""
    from mopd import api
    from mopd.base import terminal
    from mopd.reports import display

    finished = api.train_config(read_config(config_path, overrides))
    display.print_summary(finished.summary)
    terminal.out.print(f"Model:  {finished.model_path}\nReport: {finished.report_path}")


def check(
    context: typer.Context,
    config_path: ConfigPath,
    overrides: Overrides = None,
    gpus: Annotated[int | None, typer.Option(min=1, help="Plan for another machine, with this many GPUs.")] = None,
    gpu_memory: Annotated[float, typer.Option(min=1, help="Each of those GPUs' memory, in GiB.")] = 80,
    show: Annotated[
        int, typer.Option(min=0, metavar="N", help="Print N rows of each domain as the model reads them.")
    ] = 0,
) -> None:
    """Check a config, its data, its tokenizers and its memory, and start nothing. It may be in the chart's values."""
    from mopd.base import terminal
    from mopd.config.config_file import read_yaml
    from mopd.launch.pods.chart_values import is_values, unpacked

    if for_pods := is_values(values := read_yaml(config_path, "config")):
        config = context.with_resource(unpacked(values, overrides or [], str(config_path)))
    else:
        config = read_config(config_path, overrides)
    from mopd.launch.changes import check_next_run
    from mopd.prepare.checks.placement import Hardware

    # Pods run on other machines, whose memory is planned only if --gpus describes them.
    hardware = Hardware(gpus or 0, gpu_memory * 2**30) if gpus or for_pods else None
    findings = check_next_run(config, hardware, machine=bool(gpus) or not for_pods, for_pods=for_pods)
    for warning in findings.warnings:
        terminal.warn(warning)
    for note in findings.notes:
        terminal.out.print(note)
    if show:
        from mopd.prepare.checks.showing import show_rows

        for text in show_rows(config, show):
            terminal.out.print(text)
        terminal.out.print()
    if findings.may_lack_memory:
        terminal.out.print(f"{config_path} is valid, but may run out of memory; see the warnings.", style="yellow")
    elif findings.lacks_weights:
        terminal.out.print(f"{config_path} is valid and fits, but lacks weights; see the warnings.", style="yellow")
    else:
        terminal.out.print(f"{config_path} is ready to run.", style="green")


def doctor(
    config_path: Annotated[
        Path | None, typer.Argument(metavar="[CONFIG]", help="Test with its student's family, devices and types.")
    ] = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="Check only the versions, the driver and the devices.")
    ] = False,
    seconds: Annotated[float, typer.Option(min=1, help="End the tests that are still running by then.")] = 110,
) -> None:
    """Test this machine: its devices, versions, rates and collectives, and each fast path against the general one."""
    config = read_config(config_path, []) if config_path else None
    from mopd.base import terminal
    from mopd.launch.doctor.report import examine

    failed = []
    for line in examine(config, seconds, quick):
        terminal.out.print(f"{line.subject:<28}{'FAILED: ' * line.failed}{redact(line.text)}")
        failed += [line.subject] * line.failed
    if failed:
        raise RunError(f"these checks failed: {', '.join(failed)}")

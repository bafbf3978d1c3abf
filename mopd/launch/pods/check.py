"""`mopd check` for a trainer's pod, in a process of its own that gives back its memory. It logs as a service does."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from mopd.base.errors import CrashError, InputError
from mopd.base.logs import log
from mopd.base.run_folder import RunFolder, read_document
from mopd.config import RunConfig
from mopd.config.resolved import resolve
from mopd.launch.changes import check_next_run, take_output
from mopd.launch.pods.chart_values import in_chart_keys
from mopd.prepare.finished import mend_export
from mopd.rpc.process import argument_parser, run_service
from mopd.rpc.serving import Ports
from mopd.runs.decisions import kept_choices
from mopd.runs.dividing import count_updates
from mopd.runs.identity import ChangedError, compare_runs
from mopd.runs.manifest import public_settings


@contextmanager
def retried_once_trained(config: RunConfig) -> Iterator[None]:
    """If these settings have made a checkpoint, a fault may be of one node or one moment, and must not fail the Job."""
    try:
        yield
    except InputError as error:
        folder = RunFolder(config.output)
        with suppress(InputError, ValueError):  # The data is not compared, since it may be out of reach.
            if not isinstance(error, ChangedError) and folder.manifest.exists() and folder.saved_updates():
                before = read_document(folder.manifest)
                settings = public_settings(resolve(config, choices=kept_choices(config)))
                if not compare_runs(before, before | {"config": settings}):
                    raise CrashError(str(error)) from error
        raise


@in_chart_keys()
def main(config: RunConfig, _ports: Ports) -> None:
    with retried_once_trained(config):  # The other GPUs, SGLang and Redis belong to other pods.
        findings = check_next_run(config, machine=False)
    for warning in findings.warnings + take_output(config):
        log.warning("check", warning=warning)
    folder = RunFolder(config.output)
    if folder.model.exists() and folder.is_finished(count_updates(config), config.may_stop_early):
        for warning in mend_export(config):
            log.warning("exported_again", cause=warning)
    log.info("checked", notes=findings.notes)


if __name__ == "__main__":
    run_service("check", argument_parser("trainer").parse_args(), main)

"""`mopd campaign`: runs each variant with each seed, one after another, and compares them."""

from typing import Any

from mopd.base import terminal
from mopd.base.errors import InputError, RunError, blaming
from mopd.base.run_folder import RunFolder, lock
from mopd.config import RunConfig
from mopd.config.campaign_file import Campaign
from mopd.config.resolved import resolve
from mopd.evaluation.known_answers import ANSWERS
from mopd.launch.changes import preflight, take_output
from mopd.launch.local.isolated import call_isolated
from mopd.launch.local.nursery import Nursery
from mopd.launch.local.run import run
from mopd.launch.local.sharing import shared_nursery
from mopd.prepare.finished import mend_export
from mopd.reports.comparing.comparison import check_same_data, compare
from mopd.reports.comparing.runs import Run, describe_data
from mopd.reports.comparing.showing import claim_page
from mopd.runs.dividing import count_updates
from mopd.runs.identity import decide
from mopd.runs.manifest import pinned_digests, record_test_data
from mopd.runs.mirror import Mirror


class CampaignError(RunError):
    """Some runs failed. `comparison` is that of the variants whose runs all finished, if there are any."""

    def __init__(self, message: str, comparison: dict[str, Any] | None) -> None:
        super().__init__(message)
        self.comparison = comparison


def run_campaign(campaign: Campaign) -> dict[str, Any]:
    """Finished runs are kept, and a stopped one resumes. One that fails does not hold up the others."""
    claim_page(campaign.output / "comparison.html")
    with lock(campaign.output), shared_nursery(campaign.runs[0][1].timeouts.startup) as nursery:
        waiting = [(name, config) for name, config in campaign.runs if not _is_finished(config)]
        _check(campaign, dict(reversed(waiting)), nursery)
        for config in (config for name, config in campaign.runs if (name, config) not in waiting):
            _keep(config)
        terminal.err.print(f"{len(campaign.runs) - len(waiting)} of {len(campaign.runs)} runs are finished.")
        (campaign.output / ANSWERS).mkdir(exist_ok=True)  # Its runs then share it.
        failures, failed = [], set()
        for name, config in waiting:
            try:
                summary = run(config, title := f"{name}, seed {config.seed}")
                for warning in summary.get("warnings", {}).values():
                    terminal.warn(f"{title}: {warning}")
            except (RunError, InputError) as error:
                terminal.warn(f"{title} failed: {error}")
                failures.append(f"\n  {title}: {str(error).splitlines()[0]}")
                failed.add(name)
        # A variant's surviving seeds alone would flatter it.
        finished = [config for name, config in campaign.runs if name not in failed]
        if not failures:
            return _compare(finished)
        message = f"{len(failures)} runs failed, and the same command tries them again:{''.join(failures)}"
        try:
            comparison = _compare(finished) if finished else None
        except InputError as error:
            raise RunError(f"{message}\nThe other variants cannot be compared: {error}") from error
        if comparison:
            comparison["notes"].append(f"Left out, because a run failed: {', '.join(sorted(failed))}.")
        raise CampaignError(message, comparison)


def _is_finished(config: RunConfig) -> bool:
    """Raises InputError if the folder holds another run that `on_change` does not allow, whether finished or not."""
    folder = RunFolder(config.output)
    return not decide(config).changes and folder.is_finished(count_updates(config), config.may_stop_early)


def _keep(config: RunConfig) -> None:
    take_output(config)
    for warning in mend_export(config):
        terminal.warn(f"{warning}.")
    Mirror(config).finish()


def _compare(configs: list[RunConfig]) -> dict[str, Any]:
    for config in configs:
        record_test_data(config)
    runs = [Run.read(config.output, config) for config in configs]
    has_test = any(domain.test and domain.task for domain in runs[0].config.domains.values())
    if not has_test:
        terminal.warn("no domain has a `test` file and a `task`, so the scores are the development split's.")
    return compare(runs, "test" if has_test else "eval", any_training_data=True)


def _check(campaign: Campaign, waiting: dict[str, RunConfig], nursery: Nursery) -> None:
    """Now, so that no mistake in the last variant comes to light a day later."""
    data = {}
    for name, config in dict(campaign.runs).items():
        with blaming(f"variants.{name}"):
            if name in waiting:
                terminal.err.print(f"Checking {name}")
                call_isolated("checks", preflight, waiting[name], False, nursery=nursery)
            splits = ["eval", "test", *["train"] * any(domain.holdout for domain in config.domains.values())]
            data[f"variants.{name}"] = resolve(config), pinned_digests(config.output, config.domains, *splits)
    for split in ("eval", "test"):
        check_same_data({name: describe_data(*found, split) for name, found in data.items()}, split)

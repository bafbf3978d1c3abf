"""`mopd campaign`: runs each variant with each seed, one after another, and compares them."""

from dataclasses import replace
from typing import Any

from mopd.base.errors import InputError, RunError, blaming
from mopd.base.run_folder import RunFolder, lock, read_document
from mopd.config import RunConfig
from mopd.config.campaign_file import Campaign
from mopd.launch.local.nursery import Nursery
from mopd.launch.local.preflight import preflight
from mopd.launch.local.run import run, shared_nursery
from mopd.reports import display
from mopd.reports.comparing.comparison import check_same_data, compare
from mopd.reports.comparing.runs import Run, describe_data
from mopd.reports.comparison import claim_page
from mopd.runs.decisions import settled
from mopd.runs.manifest import counted, data_digests, differences, pinned, record_test_data
from mopd.runs.mirror import Mirror
from mopd.runs.provenance import describe_models, describe_user_code, refuse_changes
from mopd.runs.run_export import mend_export


def run_campaign(campaign: Campaign) -> dict[str, Any]:
    """Finished runs are kept, and a stopped one resumes. One that fails does not hold up the others."""
    claim_page(campaign.output / "comparison.html")
    with lock(campaign.output), shared_nursery(campaign.runs[0][1].timeouts.startup) as nursery:
        waiting = [(name, config) for name, config in campaign.runs if not _is_finished(config)]
        _check(campaign, dict(reversed(waiting)), nursery)
        display.err.print(f"{len(campaign.runs) - len(waiting)} of {len(campaign.runs)} runs are finished.")
        failures = []
        for name, config in waiting:
            try:
                summary = run(config, title := f"{name}, seed {config.seed}")
                for warning in summary.get("warnings", {}).values():
                    display.warn(f"{title}: {warning}")
            except (RunError, InputError) as error:
                display.warn(f"{title} failed: {error}")
                failures.append(f"\n  {title}: {str(error).splitlines()[0]}")
        if failures:
            raise RunError(f"{len(failures)} runs failed, and the same command tries them again:{''.join(failures)}")
        for _, config in campaign.runs:
            record_test_data(config)
        # The configs at hand have what a manifest leaves out, such as the credentials of a URL.
        runs = [replace(Run.read(config.output), config=pinned(settled(config))) for _, config in campaign.runs]
        has_test = any(domain.test and domain.task for domain in runs[0].config.domains.values())
        if not has_test:
            display.warn("no domain has a `test` file and a `task`, so the scores are the development split's.")
        return compare(runs, "test" if has_test else "eval", any_training_data=True)


def _is_finished(config: RunConfig) -> bool:
    if not RunFolder(config.output).is_finished(counted(config).training.updates):
        return False
    if changes := differences(config):
        raise InputError(f"{config.output} holds another run ({'; '.join(changes)}); remove it, or rename the variant")
    manifest = read_document(RunFolder(config.output).manifest)
    with blaming(str(config.output)):
        refuse_changes(models := manifest.get("models", {}), describe_models(config, models))
    for key, digest in describe_user_code(config).items():
        if digest != manifest.get("user_code", {}).get(key):  # It may only have gained a function for a new variant.
            display.warn(f"{config.output} was trained with an earlier file of {key}; remove it to train it again.")
    for warning in mend_export(counted(settled(config))):
        display.warn(f"{warning}.")
    Mirror(config).finish()
    return True


def _check(campaign: Campaign, waiting: dict[str, RunConfig], nursery: Nursery) -> None:
    """Now, so that no mistake in the last variant comes to light a day later."""
    data = {}
    for name, config in dict(campaign.runs).items():
        with blaming(f"variants.{name}"):
            if name in waiting:
                display.err.print(f"Checking {name}")
                preflight(waiting[name], nursery)
            splits = ["eval", "test", *["train"] * any(domain.holdout for domain in config.domains.values())]
            data[f"variants.{name}"] = config, data_digests(pinned(config), *splits)
    for split in ("eval", "test"):
        check_same_data({name: describe_data(*found, split) for name, found in data.items()}, split)

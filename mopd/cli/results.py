"""The commands that compare runs or read their records: `campaign`, `compare`, `report`, `samples` and `verify`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from mopd.base.errors import InputError
from mopd.cli.arguments import Overrides, RunPath


def campaign(
    path: Annotated[Path, typer.Argument(metavar="FILE", help="A YAML file of variants and seeds.")],
    overrides: Overrides = None,
    config: Annotated[Path | None, typer.Option(help="In place of the file's `config`.")] = None,
    out: Annotated[Path | None, typer.Option(help="In place of the file's `output`.")] = None,
) -> None:
    """Run each variant of a config with each seed, and compare them. Run again, it resumes."""
    from mopd.config.campaign_file import load_campaign

    loaded = load_campaign(path, overrides or [], config, out)
    from mopd.launch.campaign import CampaignError, run_campaign

    page = loaded.output / "comparison.html"
    try:
        _present(run_campaign(loaded), page)
    except CampaignError as error:
        if error.comparison:
            _present(error.comparison, page)
        raise


def compare(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Runs' folders, or a campaign's.")],
    split: Annotated[
        Literal["eval", "test"], typer.Option(help="`test` scores each run's best checkpoint, once.")
    ] = "eval",
    out: Annotated[Path, typer.Option(help="The page to write. The JSON goes beside it.")] = Path("comparison.html"),
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
    any_training_data: Annotated[
        bool, typer.Option("--any-training-data", help="Allow runs that trained on different rows.")
    ] = False,
    trust_runs: Annotated[
        bool, typer.Option("--trust-runs", help="Let `--split test` run the code and call the servers that runs name.")
    ] = False,
) -> None:
    """Compare runs on the same data: scores with paired intervals, time, waste, and what differs."""
    if out.suffix != ".html":
        raise InputError(f"--out {out}: name a file that ends in .html")
    from mopd.reports.comparing import comparison
    from mopd.reports.comparing.runs import find_runs
    from mopd.reports.comparing.showing import claim_page

    claim_page(out)
    _present(comparison.compare(find_runs(runs), split, any_training_data, trust_runs), out, as_json)


def _present(comparison: dict[str, Any], page: Path, as_json: bool = False) -> None:
    from mopd.base import terminal
    from mopd.reports.comparing.showing import save, show

    save(comparison, page)
    print(page.with_suffix(".json").read_text("utf-8"), end="") if as_json else show(comparison)
    terminal.err.print(f"Wrote {page} and {page.with_suffix('.json')}")


def report(run: RunPath) -> None:
    """Write a run's report.html again, or while the run is under way."""
    from mopd.base import terminal
    from mopd.reports.run import write_report

    terminal.out.print(f"Wrote {write_report(run)}")


def samples(
    run: RunPath,
    domain: Annotated[str | None, typer.Option(help="Only this domain.")] = None,
    worst: Annotated[int, typer.Option(min=1, metavar="N", help="How many rows each list has.")] = 5,
) -> None:
    """Show a run's worst answers and those that got worse, beside the label and the teacher's answer."""
    from mopd.reports.wrong_answers import find, show

    show(find(run, domain, worst))


def verify_run(run: RunPath, overrides: Overrides = None) -> None:
    """Check a run's data and exported model against its manifest. Overrides say where data has moved to."""
    from mopd.base import terminal
    from mopd.runs import verify as verifying

    terminal.out.print(f"{run} matches its manifest: {', '.join(verifying.verify(run, overrides or []))}")

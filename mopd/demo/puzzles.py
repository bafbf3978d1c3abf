"""`mopd demo puzzles`: a base model, a specialist for each puzzle, and one student with the skill of both."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from mopd.base import terminal
from mopd.base.errors import InputError
from mopd.base.ownership import write_own
from mopd.base.run_folder import FORMAT_VERSION, RunFolder, atomic_folder, lock, to_json
from mopd.config import RunConfig, TimeoutsConfig
from mopd.config.config_file import build_config
from mopd.demo import puzzle_data, puzzle_recipe, tiny_model
from mopd.demo.stages import claim_folder, run_last_stage, run_stages
from mopd.evaluation.estimates import recovery
from mopd.evaluation.offline import score_model
from mopd.launch.local.sharing import shared_nursery
from mopd.prepare.checks.output import refuse_overwriting
from mopd.reports import display


def run_demo(out: Path, overrides: Sequence[str]) -> None:
    """Whatever an earlier call finished in `out` is reused."""
    # First, so that a mistyped override is reported before minutes of training.
    config = build_config(puzzle_recipe.distillation(), overrides, "the demo's config", out)
    claim_folder(out, "run.yaml", "results.json")
    refuse_overwriting(RunFolder(config.output), config.models)
    with lock(out), shared_nursery(config.timeouts.startup):
        prepare(out)
        run_last_stage(out, config, f"student ({config.objective.type})")
        results = _test(config)
        write_own(out / "results.json", to_json({"format_version": FORMAT_VERSION, **results}, indent=2))
    _print_results(results)
    folder = RunFolder(config.output)
    terminal.out.print(f"Student: {folder.model}\nReport:  {folder.report}\nConfig:  {out / 'run.yaml'}")


def prepare(out: Path) -> None:
    """Makes the data, the base model and the teachers."""
    _write_inputs(out)
    with shared_nursery(TimeoutsConfig().startup):
        run_stages(out, puzzle_recipe.preparation())


def _write_inputs(out: Path) -> None:
    if not (data := out / "data").exists():
        with atomic_folder(data) as scratch:
            puzzle_data.write(scratch)
    elif not (data / "countdown-solutions.jsonl").exists():
        raise InputError(f"{data} is not the demo's; choose another --out")
    if not (model := out / puzzle_recipe.RANDOM_MODEL).exists():
        with atomic_folder(model) as scratch:
            tiny_model.write(scratch, puzzle_data.words(), seed=0)


def _test(config: RunConfig) -> dict[str, Any]:
    """Every model on the test split, which nothing else has read."""
    models = {
        "base": config.student.model,
        **{f"{name} teacher": teacher.model for name, teacher in config.teachers.items() if teacher.model},
        "student": str(RunFolder(config.output).model),
    }
    figures = {title: score_model(config, model, "test") for title, model in models.items()}
    scores = {title: {domain: f["score"] for domain, f in domains.items()} for title, domains in figures.items()}
    recoveries = {
        domain: recovery(base, scores["student"][domain], scores.get(f"{domain} teacher", {}).get(domain))
        for domain, base in scores["base"].items()
    }
    known = [value for value in recoveries.values() if value is not None]
    return {
        "prompts": {domain: f["prompts"] for domain, f in figures["base"].items()},
        "scores": scores,
        "recovery": recoveries,
        "mean_recovery": fmean(known) if len(known) == len(recoveries) else None,
    }


def _print_results(results: dict[str, Any]) -> None:
    rows = [[title, *map(display.percent, scores.values())] for title, scores in results["scores"].items()]
    rows.append(["recovery", *map(display.decimal, results["recovery"].values())])
    header = ["model", *(f"{domain} ({count})" for domain, count in results["prompts"].items())]
    terminal.print_table("Puzzles solved on the test split", header, rows)
    terminal.out.print(f"Mean recovery: {display.decimal(results['mean_recovery'])}")

"""Times mopd and TRL from their commands to a saved student that recovers 0.95 of its teachers' lead.

It takes a config that distils, with held-out rows and built-in tasks. mopd runs first, and TRL is given the merge, the
rate and the schedule that mopd chose, at no cost. Both score the same models on the same held-out rows, at the same
updates, and stop at the first trained student that reaches the target. Each saved student is then scored again, by the
same code and off the clock. No test file is scored.
"""

import argparse
import shutil
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import students
import trl_jobs
from measuring import BUILD, MOPD, measure, write_config
from mopd.base.run_folder import RunFolder, find_model, to_json, write_text
from mopd.config import RunConfig
from mopd.config.config_file import load_config
from mopd.config.resolved import ResolvedConfig
from mopd.evaluation.frozen import answers_folder
from mopd.evaluation.held_out import held_out_sets
from mopd.evaluation.known_answers import ANSWERS
from mopd.runs.hardware import describe_hardware
from mopd.tasks import TASKS
from mopd.text.tokenizer import Tokenizer
from trl_jobs import Job, Result
from trl_scoring import mean_recovery

# TRL's `beta` for each direction of the KL.
DIRECTIONS = {"forward": 0.0, "reverse": 1.0}
# TRL's settings are compared on so many updates, of which the first is not timed.
TRIAL_UPDATES = 3


def check_config(config: RunConfig) -> None:
    trl_jobs.check_teachers(config)
    if not config.teaching.distils or config.student.lora or config.sampling.temperature != 1:
        raise SystemExit("TRL's side distils into all weights at temperature 1, so the config must too")
    if not all(domain.task in TASKS and domain.train and not domain.tools for domain in config.domains.values()):
        raise SystemExit(f"TRL's side grades one turn, so give each domain `train` rows and one of {', '.join(TASKS)}")
    if not all(domain.has("eval") or config.may_hold_out(name) for name, domain in config.domains.items()):
        raise SystemExit("recovery is measured on held-out rows, so give each domain `eval` or `holdout`")
    if config.sampling.stop or config.evaluation.temperature:
        raise SystemExit("TRL's side answers greedily up to a stop token, so leave out `stop` and `temperature`")


def without_known_answers(config: RunConfig, scratch: Path) -> RunConfig:
    """mopd would reuse the answers that an earlier run has kept, and TRL cannot, so such a model is copied without."""

    def copied(name: str, section: Any) -> Any:
        model = Path(find_model(section.model))
        if model.name != "model" or not answers_folder(model.parent).is_dir():
            return section
        copy = shutil.copytree(model.parent, scratch / name, ignore=shutil.ignore_patterns(ANSWERS, "checkpoints"))
        return section.model_copy(update={"model": str(copy / "model")})

    teachers = {name: copied(f"teacher-{name}", teacher) for name, teacher in config.teachers.items()}
    return config.model_copy(update={"student": copied("student", config.student), "teachers": teachers})


def evaluations(folder: RunFolder) -> list[dict[str, Any]]:
    """A run's so far, in the form that TRL's side gives. There are none until the base and the teachers are scored."""
    summary, found = folder.read_summary(), []
    if any(None in (known["baseline"], known["teacher"]) for known in summary.get("eval", {}).values()):
        return []
    for evaluation in summary.get("evaluations", ()):
        scores = {name: figures["score"] for name, figures in evaluation["domains"].items()}
        share = mean_recovery(scores, summary["eval"])
        found.append({"update": evaluation["version"], "scores": scores, "recovery": share})
    return found


def time_mopd(config: RunConfig, scratch: Path, target: float) -> Result:
    """Once a good enough student has a checkpoint, the run is ended, and `mopd export` is timed too."""
    folder = RunFolder(config.output)

    def good_checkpoints() -> list[Path]:
        good = {each["update"] for each in evaluations(folder) if each["recovery"] >= target}
        return [folder.checkpoint(update) for update in folder.saved_updates() if update in good]

    def can_stop() -> bool:
        """A run that has made its last update is about to export the student itself."""
        if not good_checkpoints():
            return False
        summary = folder.read_summary()
        return summary["updates"] < config.training.updates and not summary.get("reached_teachers")

    run = measure([*MOPD, "run", write_config(config, scratch / "run.yaml")], scratch / "mopd.out", can_stop)
    seconds, model = run.seconds, folder.model
    if good_checkpoints() and not (model.exists() and evaluations(folder)[-1]["recovery"] >= target):
        model = scratch / "exported"
        seconds += measure([*MOPD, "export", good_checkpoints()[0], model], scratch / "export.out").seconds
    return {
        "seconds": seconds,
        "peak_bytes": run.peak_bytes,
        "model": str(model),
        "evaluations": evaluations(folder),
        "seconds_by_phase": folder.read_summary()["seconds"],
        "choices": folder.read_summary()["choices"],
    }


def evaluated_updates(ours: Sequence[int], last: int) -> list[int]:
    """Those that mopd evaluated. If it stopped before the `last`, more follow at its latest interval."""
    *_, before, latest = [0, *(trained := sorted(set(ours) - {0}) or [last])]
    return sorted({*trained, *range(latest, last, latest - before), last})


def plan_scoring(config: ResolvedConfig, known: dict[str, Any], updates: list[int], target: float) -> dict[str, Any]:
    """What `trl_scoring.Scoring` reads. `known` is the `eval` of mopd's summary, so both have the same bar to clear."""
    tokenizer, domains = Tokenizer(config.student, config.sampling), {}
    for name, part in held_out_sets(config).items():
        rows = [{"input_ids": tokenizer.encode_prompt(row.prompt).tolist(), "label": row.label} for row in part.rows]
        domains[name] = {"rows": rows, "task": part.asking.task, "max_tokens": part.asking.max_tokens}
        domains[name] |= {key: known[name][key] for key in ("baseline", "teacher")}
    return {
        "domains": domains,
        "base": find_model(config.student.model) if config.student.merge else None,
        "stops": sorted(tokenizer.stop_ids),
        "updates": updates,
        "target": target,
    }


def time_trl(job: Job, folder: Path, python: str, seconds: float) -> Result:
    """A run that takes longer than `seconds` is ended, and has no `model`."""
    deadline, model = time.monotonic() + seconds, str(folder / "model")
    result = trl_jobs.run(job | {"save": model}, folder, python, lambda: time.monotonic() > deadline)
    return result | {"model": model if "ends" in result else None}


def judge(name: str, result: Result, config: ResolvedConfig, known: dict[str, Any], target: float) -> Result:
    if not (model := result.pop("model")):
        print(f"{name} was ended after {result['seconds']:.0f} s, with no student.", flush=True)
        return result | {"reached": False}
    scores = {domain: fmean(rewards) for domain, rewards in students.rewards(config, model, "eval").items()}
    share = mean_recovery(scores, known)
    print(f"{name} saved a student after {result['seconds']:.0f} s, and it recovers {share:.3f}.", flush=True)
    return result | {"scores": scores, "recovery": share, "reached": share >= target}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="its `output` is not used, since every run must start afresh")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--target", type=float, default=0.95, help="the mean of the domains' recoveries")
    trl_jobs.add_python(parser)
    trl_jobs.add_settings(parser)
    ways = "of TRL's KL, in the order of their runs. The soonest counts"
    parser.add_argument("--trl-direction", nargs="+", choices=DIRECTIONS, default=list(DIRECTIONS), help=ways)
    parser.add_argument("--seconds", type=float, default=3600, help="end TRL's runs so long after the start")
    parser.add_argument("--out", type=Path, default=BUILD / "student.json")
    return parser.parse_intermixed_args()


def main() -> None:
    arguments = parse_arguments()
    deadline, target = time.monotonic() + arguments.seconds, arguments.target
    check_config(given := load_config(arguments.config, arguments.overrides))
    arguments.out.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        given = without_known_answers(given, scratch).model_copy(update={"output": scratch / "mopd"})
        ours = time_mopd(given, scratch, target)
        config, start = students.chosen(given)
        known = RunFolder(config.output).read_summary()["eval"]
        ours = judge("mopd", ours, config, known, target)
        job = trl_jobs.describe(config, start)
        search = trl_jobs.Search(job, scratch / "trials", arguments.trl_python, TRIAL_UPDATES, warm_up=1)
        settings, theirs, soonest = search.best(arguments), {}, float("inf")
        updates = evaluated_updates([each["update"] for each in ours["evaluations"]], config.training.updates)
        job["scoring"] = plan_scoring(config, known, updates, target)
        for direction in arguments.trl_direction:
            job["settings"] = settings | {"beta": DIRECTIONS[direction]}
            run = time_trl(job, scratch / direction, arguments.trl_python, min(soonest, deadline - time.monotonic()))
            theirs[direction] = judge(f"{trl_jobs.title(settings)}, by {direction} KL,", run, config, known, target)
            soonest = min(soonest, run["seconds"]) if theirs[direction]["reached"] else soonest
            if theirs[direction]["reached"] and len(run["ends"]) == updates[0]:
                break  # An update costs as much in either direction, and the other could stop no earlier.
    reached = {"mopd": ours["reached"], "TRL": any(run["reached"] for run in theirs.values())}
    if failed := [system for system, did in reached.items() if not did]:
        ratio = None
        print(f"There is no ratio, since {' and '.join(failed)} did not reach {target}.")
    else:
        ratio = soonest / ours["seconds"]
        print(f"mopd gives a student {ratio:.2f} times as soon as TRL.")
    bar = {name: {key: figures[key] for key in ("prompts", "baseline", "teacher")} for name, figures in known.items()}
    found = {"time_ratio": ratio, "target": target, "domains": bar, "mopd": ours, "trl": theirs}
    found |= {"trl_trials": search.trials}
    write_text(arguments.out, to_json(found | {"hardware": describe_hardware()}, indent=2))


if __name__ == "__main__":
    main()

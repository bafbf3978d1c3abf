"""Compares the ways of combining teachers into one student, by their test scores and their arithmetic.

It takes a config that leaves its settings to mopd, with held-out and test rows, and tasks of one turn. Run again, it
resumes. docs/results.md describes the method.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

import mopd
import students
import trl_jobs
from mopd import hub
from mopd.base import terminal
from mopd.base.run_folder import find_model, to_json, write_text
from mopd.config import ModelConfig, RunConfig
from mopd.config.config_file import load_config
from mopd.data import rows_by_domain
from mopd.data.messages import as_fields
from mopd.evaluation.generating import Job, generate
from mopd.evaluation.held_out import Split, held_out_sets
from mopd.models import flops
from mopd.models.architecture import Architecture
from mopd.prepare.strategy import measuring
from mopd.reports import display
from mopd.reports.comparing.statistics import MEAN, Rewards, analyse
from mopd.text.tokenizer import Tokenizer

OBJECTIVES = {name: {"type": name} for name in ("candidate", "reference_kl", "advantage")}
OBJECTIVES |= {f"topk_kl-{way}": {"type": "topk_kl", "direction": way} for way in ("reverse", "forward")}
# The forward passes of the student and of its teacher over a sample. Training takes three, and the rest one each.
Passes = tuple[int, int]
ON_POLICY, WARMUP, EXTRAPOLATED, IMITATION = (4, 1), (3, 2), (4, 2), (3, 1)

# A model's folder, and the operations that it took to make.
Trained = tuple[Path, float]


class Comparison:
    def __init__(self, config: RunConfig, trl_python: str) -> None:
        self.out, self._trl_python = config.output, trl_python
        # The other methods run to their ends, so this one must too.
        length = {"training.updates": config.training.updates} if config.may_stop_early else {}
        self.auto = mopd.train(config, {"output": self.out / "auto", **length})
        self.config, self.start = students.chosen(config.model_copy(update={"output": self.auto.path}))
        self._tokenizer = Tokenizer(config.student, config.sampling)
        self._student = _costs(config.student.model)
        self._teachers = {
            name: _costs(str(config.teachers[route].model)) for name, route in config.teaching.routes.items()
        }
        self._lengths = {name: self._prompt_length(name) for name in config.trained_domains}
        self._start_cost = 0.0
        if merge := self.auto.manifest.get("merge"):
            start = self.auto.summary["evaluations"][0]["domains"]
            for name, found in (entry for trial in merge["trials"] for entry in trial["domains"].items()):
                rows = found.get("answered", start[name]["prompts"])  # A scale that lost the race answered only some.
                self._start_cost += self._pass(name, rows, rows * start[name]["response_tokens"])

    def variants(self) -> dict[str, Callable[[Path, float], Trained]]:
        """Each takes a folder and a learning rate."""
        forward, base = OBJECTIVES["topk_kl-forward"], self.config.student.model
        beyond = {f"teachers.{name}.extrapolate.reference": base for name in self.config.teaching.routed}
        return {
            "sft-from-base": partial(self._imitate, base),
            **({"sft-from-merge": partial(self._imitate, self.start)} if self.start != base else {}),
            **{name: partial(self._distil, objective, {}) for name, objective in OBJECTIVES.items()},
            # Only teachers that could be merged were trained from the student, which is then their reference.
            **({"extrapolation": partial(self._distil, forward, beyond)} if self.start != base else {}),
            "trl": self._trl,
        }

    def automatic(self) -> Trained:
        rows = self.auto.metrics
        samples, tokens = (sum(sum(row[key].values()) for row in rows) for key in ("samples", "tokens"))
        measured = sum(
            self._pass(d, measuring.PROMPTS, measuring.PROMPTS * tokens / samples, (1, 1)) for d in self._lengths
        )
        trained = sum(self._trained([row], WARMUP if row.get("teacher_warmup") else ON_POLICY) for row in rows)
        return self.auto.model_path, self._start_cost + measured + trained

    def merged(self) -> Trained:
        return Path(self.start), self._start_cost

    def rewards(self, name: str, model: str | Path, split: Split, only: str = "") -> dict[str, list[float]]:
        """Each prompt's reward, by domain. A model is scored once on each split, and the result is kept."""
        if not (path := self.out / "scores" / f"{name}-{split}.json").exists():
            write_text(path, to_json(students.rewards(self.config, model, split, only)))
        return dict(json.loads(path.read_bytes()))

    def _distil(self, objective: dict[str, Any], more: dict[str, Any], folder: Path, rate: float) -> Trained:
        domains = {
            name: {"train": self._prompts(name), "teacher": self.config.teaching.routes[name]}
            | domain.model_dump(include={"samples_per_update", "max_tokens"})
            for name, domain in self.config.trained_domains.items()
        }
        objective = objective | self.config.objective.model_dump(include={"reduction"}, exclude_unset=True)
        run = self._train(folder, self.start, rate, {"domains": domains, "objective": objective, **more})
        return run.model_path, self._start_cost + self._trained(run.metrics, EXTRAPOLATED if more else ON_POLICY)

    def _imitate(self, start: str, folder: Path, rate: float) -> Trained:
        """SFT on the teachers' greedy answers, for as many more updates as its cheaper samples allow."""
        updates = self.config.training.updates * sum(ON_POLICY) // sum(IMITATION)
        domains = {}
        for name, domain in self.config.trained_domains.items():
            if not (path := self.out / f"answers-{name}.jsonl").exists():
                job = Job(None, temperature=0, max_prompts=updates * domain.samples_per_update)
                generate(self.config.model_copy(update={"domains": {name: domain}}), job, path)
            domains[name] = {"train": path, "samples_per_update": domain.samples_per_update}
        settings = {"domains": domains, "objective": {"type": "sft"}, "training.updates": updates}
        run = self._train(folder, start, rate, settings)
        return run.model_path, self._start_cost * (start == self.start) + self._trained(run.metrics, IMITATION)

    def _train(self, folder: Path, start: str, rate: float, settings: dict[str, Any]) -> mopd.Run:
        plain = {"strategy": "manual", "student": {"model": start}, "training.teacher_warmup": 0}
        return mopd.train(self.config, {"output": folder, **plain, "training.learning_rate": rate, **settings})

    def _trl(self, folder: Path, rate: float) -> Trained:
        job = trl_jobs.describe(self.config, self.start)
        job.update(learning_rate=rate, save=str(folder / "model"))
        if not (result := trl_jobs.result_of(folder)):
            result = trl_jobs.run(job, folder, self._trl_python)
        rows, tokens = job["rows"], sum(result["tokens"])
        reading = sum(self._pass(row["teacher_id"], 1, tokens / len(rows), ON_POLICY) for row in rows)
        return folder / "model", self._start_cost + reading

    def _prompts(self, domain: str) -> Path:
        """The domain's training prompts in a file of their own, so that a run has no held-out rows to evaluate."""
        if not (path := self.out / f"prompts-{domain}.jsonl").exists():
            rows = rows_by_domain({domain: self.config.domains[domain]}, self.config.divisions)[domain]
            write_text(path, "".join(to_json(as_fields(row.prompt)) for row in rows))
        return path

    def _prompt_length(self, domain: str) -> float:
        return fmean(len(self._tokenizer.encode_prompt(row.prompt)) for row in held_out_sets(self.config)[domain].rows)

    def _pass(self, domain: str, samples: float, tokens: float, passes: Passes = (1, 0)) -> float:
        """The operations of these passes, over samples with this many response tokens in all."""
        read, models = samples * self._lengths[domain] + tokens, (self._student, self._teachers[domain])
        return sum(count * (c.token * read + c.logits * tokens) for count, c in zip(passes, models, strict=True))

    def _trained(self, rows: list[dict[str, Any]], passes: Passes) -> float:
        return sum(self._pass(d, row["samples"][d], row["tokens"][d], passes) for row in rows for d in self._lengths)


def _costs(model: str) -> flops.Costs:
    return flops.Costs.of(Architecture(hub.skeleton(ModelConfig(model=find_model(model)), torch.float32)))


def compare(comparison: Comparison, names: list[str] | None, factors: list[float]) -> dict[str, Any]:
    """Each variant tries the same multiples of auto's learning rate, and the best on the held-out rows is tested."""
    config = comparison.config
    models, rates = {"auto": comparison.automatic()}, {"auto": config.training.learning_rate}
    models |= {"merge": comparison.merged()} if config.student.merge else {}
    for name, train in comparison.variants().items():
        if names is None or name in names:
            tried = {
                rate: train(comparison.out / f"{name}-{rate:g}", rate)
                for rate in np.multiply(factors, rates["auto"]).tolist()
            }

            def merit(rate: float, name: str = name, tried: dict[float, Trained] = tried) -> float:
                return fmean(map(fmean, comparison.rewards(f"{name}-{rate:g}", tried[rate][0], "eval").values()))

            rates[name] = max(tried, key=merit) if len(tried) > 1 else next(iter(tried))
            models[name] = tried[rates[name]]
    finals = {
        name: comparison.rewards(f"{name}-{rates.get(name, 0):g}", model, "test") for name, (model, _) in models.items()
    }
    base, rewards = comparison.rewards("base", config.student.model, "test"), {}
    for domain in base:
        teacher = comparison.rewards(
            f"teacher-{domain}", str(config.teachers[config.teaching.routes[domain]].model), "test", domain
        )
        baselines, ends = (
            dict.fromkeys(models, np.array([base[domain]])),
            {n: np.array([finals[n][domain]]) for n in models},
        )
        # The teacher is also a variant, so that each student gets a paired difference from it.
        baselines["teachers"], ends["teachers"] = baselines["auto"], np.array([teacher[domain]])
        rewards[domain] = Rewards(baselines, ends, np.array(teacher[domain]))
    scores, pairs = analyse(rewards)
    return {
        "scores": scores,
        "pairs": pairs,
        "rates": rates,
        "flops": {name: cost for name, (_, cost) in models.items()},
    }


def show(result: dict[str, Any]) -> None:
    scores = result["scores"]
    overall = MEAN if MEAN in scores["auto"] else next(iter(scores["auto"]))
    gaps = {(pair["first"], pair["second"]): pair["domains"][overall] for pair in result["pairs"]}

    def gap(first: str, second: str) -> str:
        if not (found := gaps.get((first, second))):
            return "-"
        return "{:+.1f} [{:+.1f}, {:+.1f}]".format(*np.multiply([found["difference"], *found["interval"]], 100))

    rows = [
        [
            name,
            f"{result['rates'][name]:.2g}" if name in result["rates"] else "-",
            display.decimal(result["flops"][name] / 1e12 if name in result["flops"] else None),
            *(display.percent(figures["final"]) for figures in domains.values()),
            display.decimal(domains[overall]["recovery"], 3),
            gap("auto", name),
            gap(name, "teachers"),
        ]
        for name, domains in scores.items()
    ]
    header = ["", "rate", "TFLOP", *scores["auto"], "recovery", "auto minus it", "it minus teachers"]
    terminal.print_table("Scores on the test split", header, rows, "Differences are in points, with 95% intervals.")


def plot(result: dict[str, Any], path: Path) -> None:
    axes = (figure := Figure(figsize=(7, 4))).subplots()
    means = {name: list(domains.values())[-1] for name, domains in result["scores"].items()}
    for (name, cost), marker in zip(result["flops"].items(), cycle("os^")):  # There are more methods than colours.
        score, (low, high) = 100 * means[name]["final"], np.multiply(means[name]["interval"], 100)
        axes.errorbar(cost / 1e12, score, [[score - low], [high - score]], marker=marker, linestyle="", label=name)
    axes.axhline(100 * means["teachers"]["final"], color="grey", linestyle="--", label="teachers")
    axes.set(xlabel="TFLOP, with the teachers' generation and scoring", ylabel="Mean test score, %", xlim=0)
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    figure.savefig(path, dpi=110, bbox_inches="tight")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="its `output` becomes the comparison's folder")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    trl_jobs.add_python(parser)
    parser.add_argument("--variants", nargs="*", help="those to run beside auto and the merge; by default, all")
    parser.add_argument(
        "--rates", type=float, nargs="+", default=[1 / 3, 1, 3], help="multiples of auto's learning rate"
    )
    arguments = parser.parse_intermixed_args()
    config = load_config(arguments.config, arguments.overrides)
    trl_jobs.check_teachers(config)
    comparison = Comparison(config, arguments.trl_python)
    if unknown := set(arguments.variants or ()) - comparison.variants().keys():
        parser.error(f"no variant {min(unknown)}; choose from {', '.join(comparison.variants())}")
    result = compare(comparison, arguments.variants, arguments.rates)
    write_text(comparison.out / "combining.json", to_json(result, indent=2))
    plot(result, comparison.out / "combining.png")
    show(result)


if __name__ == "__main__":
    main()

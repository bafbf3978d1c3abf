"""The tables and sentences that describe a run in the terminal."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rich import filesize

from mopd.base.terminal import out, print_table, printable, warn
from mopd.v1.trainer_pb2 import GetStatusResponse

LOW_CANDIDATE_MASS = 0.8
SHOWN = {"loss": "loss", "reverse_kl": "KL", "reward": "reward"}
HELD_OUT = {"loss": "loss", "reverse_kl": "reverse KL"}

VERDICT_STYLES = {"better": "green", "no measurable change": "yellow", "worse": "red", "not measured": "yellow"}


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""


def describe_status(status: GetStatusResponse) -> str:
    figures = (f"{label} {status.metrics[name]:.3f}" for name, label in SHOWN.items() if name in status.metrics)
    return "  ".join([*figures, status.phase])


def percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.1%}"


def decimal(value: float | None, places: int = 2) -> str:
    return "-" if value is None else f"{value:.{places}f}"


def interval(bounds: Sequence[Any] | None) -> str:
    return f"{100 * bounds[0]:.1f}-{100 * bounds[1]:.1f}" if bounds and None not in bounds else "-"


def score_table(summary: Mapping[str, Any]) -> Table:
    domains = summary["eval"]
    before = ["baseline", *["merged"] * any("merged" in scores for scores in domains.values())]
    rows = [
        [
            name + " (kept)" * scores.get("kept", False),
            str(scores["prompts"]),
            *(percent(scores.get(key)) for key in (*before, "final")),
            interval(scores.get("intervals", {}).get("final")),
            percent(scores["teacher"]),
            decimal(scores["recovery"]),
            percent(scores["truncated"]),
        ]
        for name, scores in domains.items()
    ]
    version = max((scores["version"] for scores in domains.values()), default=0)
    header = ["domain", "prompts", *before, "final", "95% CI", "teacher", "recovery", "truncated"]
    return Table(f"Evaluation after {version} updates", header, rows, _describe_samples(domains))


def _describe_samples(domains: Mapping[str, Mapping[str, Any]]) -> str:
    samples = max((figures.get("samples", 1) for figures in domains.values()), default=1)
    return f"Each score is the mean of {samples} answers to each prompt (avg@{samples})." * (samples > 1)


def describe_merge(merge: Mapping[str, Any]) -> str:
    tried = ", ".join(
        f"{trial['scale']:g} gave " + (percent(trial["merit"]) if _is_scored(trial) else f"{-trial['merit']:.3f} nats")
        for trial in merge["trials"]
        if trial["merit"] is not None
    )
    return (
        f"Merged {', '.join(merge['teachers'])} at scale {merge['scale']:g}"
        + f" (on held-out rows, {tried})" * bool(tried)
        + "."
    )


def _is_scored(trial: Mapping[str, Any]) -> bool:
    return any("score" in figures for figures in trial["domains"].values())


def describe_quantized(summary: Mapping[str, Any]) -> list[str]:
    return [
        f"{domain}: in {teacher['quantize']}, teacher {name} is {figures['kl']:.2g} nats a token from its original "
        f"(KL), with the same top token at {percent(figures['same_top_token'])} of {figures['tokens']:,} positions."
        for name, teacher in summary.get("quantized", {}).items()
        for domain, figures in teacher["domains"].items()
    ]


def describe_ledger(ledger: Mapping[str, Any]) -> str:
    dropped = ", ".join(f"{count:,} dropped ({reason})" for reason, count in ledger["dropped"].items()) or "0 dropped"
    return f"Prompts: {ledger['issued']:,} issued, {ledger['trained']:,} trained, {dropped}"


def print_summary(summary: Mapping[str, Any]) -> None:
    if summary["eval"]:
        print_table(*score_table(summary))
    for figure, title in HELD_OUT.items():
        measured = {name: scores for name, scores in summary["eval"].items() if scores.get(figure) is not None}
        if rows := [
            [name, decimal(s.get(f"start_{figure}"), 3), decimal(s[figure], 3)] for name, s in measured.items()
        ]:
            print_table(f"Held-out {title}, in nats a token", ["domain", "start", "final"], rows)
    for name, scores in summary["eval"].items():
        keys = {"baseline": "baseline_pass_at_k", "final": "pass_at_k", "teacher": "teacher_pass_at_k"}
        _print_passes(name, {model: scores.get(key, {}) for model, key in keys.items()})
        _print_metrics(name, task_metrics(scores))
        _warn_of_overlong(name, scores)
    if summary.get("merge"):
        out.print(describe_merge(summary["merge"]))
    for line in describe_quantized(summary):
        out.print(line)
    if summary.get("failed_rewards"):
        first = summary["ledger"].get("first_failure") or "see the rollout logs"
        warn(f"the task failed or was stuck {summary['failed_rewards']:,} times in training, first so: {first}.")
    out.print(describe_ledger(summary["ledger"]))
    out.print("Seconds: " + ", ".join(f"{phase} {seconds:.1f}" for phase, seconds in summary["seconds"].items()))
    if bottleneck := summary.get("bottleneck"):
        out.print(f"Bottleneck: {bottleneck['stage']}. {bottleneck['reason']}")
    if (published := summary.get("published")) and published["bytes"] < published["full_bytes"]:
        sent, full = (filesize.decimal(published[key]) for key in ("bytes", "full_bytes"))
        out.print(f"Weights published: {sent} in place of {full}")
    for warning in (warnings := summary.get("warnings", {})).values():
        warn(warning)
    if (
        mass := summary["last_update"].get("candidate_mass", 1)
    ) < LOW_CANDIDATE_MASS and "low_coverage" not in warnings:
        warn(f"the loss saw only {mass:.0%} of the probability; raise objective.top_k.")
    for reason, count in summary["skipped_updates"].items():
        warn(f"{count} updates were skipped ({reason}).")
    if verdict := summary.get("verdict"):
        out.print(printable(verdict["text"]), style=VERDICT_STYLES[verdict["outcome"]])


def print_scores(title: str, scores: Mapping[str, Mapping[str, Any]]) -> None:
    more = {key: label for key, label in HELD_OUT.items() if any(f.get(key) is not None for f in scores.values())}
    rows = [
        [
            *(name, str(f["prompts"]), percent(f["score"]), interval([f.get("interval_low"), f.get("interval_high")])),
            *(decimal(f["response_tokens"], 1), percent(f["truncated"]), *(decimal(f.get(key), 3) for key in more)),
        ]
        for name, f in scores.items()
    ]
    header = ["domain", "prompts", "score", "95% CI", "tokens", "truncated", *more.values()]
    print_table(title, header, rows, _describe_samples(scores))
    for name, figures in scores.items():
        _print_passes(name, {"estimate": figures.get("pass_at_k", {})})
        _print_metrics(name, {"mean": figures["metrics"]})
        _warn_of_overlong(name, figures)
        if figures["failed"]:
            error = figures.get("first_error")
            warn(
                f"the task of {name} failed on {figures['failed']:,} answers, which are not scored, first so: {error}."
            )
        if seen := figures.get("seen_in_training"):
            warn(f"the model has trained on {seen:,} of the rows of {name}, so they are not held out.")


def _print_passes(domain: str, columns: Mapping[str, Mapping[str, float]]) -> None:
    if len(sizes := max(columns.values(), key=len)) > 1:
        rows = [[f"pass@{k}", *(percent(column.get(k)) for column in columns.values())] for k in sizes]
        print_table(f"pass@k of {domain}", ["", *columns], rows)


def _warn_of_overlong(domain: str, figures: Mapping[str, Any]) -> None:
    if figures.get("overlong"):
        warn(f"{figures['overlong']:,} held-out rows of {domain} do not fit the context, and were left out.")


def task_metrics(scores: Mapping[str, Any]) -> dict[str, Mapping[str, float]]:
    return {"baseline": scores.get("baseline_metrics", {}), "final": scores.get("metrics", {})}


def metrics_table(domain: str, columns: Mapping[str, Mapping[str, float]]) -> Table:
    names = sorted({name for column in columns.values() for name in column})
    rows = [[name, *(decimal(column.get(name), 3) for column in columns.values())] for name in names]
    return Table(f"Metrics of {domain}", ["metric", *columns], rows)


def _print_metrics(domain: str, columns: Mapping[str, Mapping[str, float]]) -> None:
    if (table := metrics_table(domain, columns)).rows:
        print_table(*table)


def print_files(title: str, rows: Mapping[str, int]) -> None:
    print_table(title, ["file", "rows"], [[name, f"{count:,}"] for name, count in rows.items()])

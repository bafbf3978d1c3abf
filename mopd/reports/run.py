"""`report.html`: one run's curves, times and sample answers."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from mopd.base.logs import log
from mopd.base.ownership import claim, is_page
from mopd.base.run_folder import RunFolder, read_document, read_lines
from mopd.config.phase import Phase
from mopd.prepare.checks.distance import describe_distances
from mopd.reports import display, wrong_answers
from mopd.reports.steps import steps
from mopd.runs.manifest import meaning, read_run

ANSWERS_PER_DOMAIN = 4
PROMPT_CHARACTERS = 4000
FULL_COLOUR = 3.0  # nats

Row = Mapping[str, Any]


class Span(NamedTuple):
    text: str
    gap: float | None  # None for the environment's tokens


def import_ahead() -> None:
    """Imports matplotlib in the background, for a report that is soon to be written. That reports any failure."""
    thread = ThreadPoolExecutor(1)
    thread.submit(import_module, "mopd.reports.charts")
    thread.shutdown(wait=False)


def try_report(root: Path) -> None:
    """Writes the report when a run ends. A failure is only logged, since `mopd report` can write the page later."""
    try:
        write_report(root)
    except Exception as error:
        log.warning("report_failed", cause=f"{type(error).__name__}: {error}")


def write_report(root: Path) -> Path:
    from mopd.reports.page import write_page  # jinja2 and matplotlib are not in the image that has no torch.

    folder, (manifest, config) = RunFolder(root), read_run(root)
    claim([folder.report], "rename it", lambda path: is_page(path) or not path.stat().st_size)
    summary = read_document(folder.summary)
    rows = read_lines(folder.metrics) if folder.metrics.exists() else []
    notes, warnings = describe_distances(summary.get("teacher_kl", {}), config.training, config.phase, config.is_auto)
    bottleneck = summary.get("bottleneck")
    models = [
        [key, model["name"], model.get("revision") or model["sha256"]]
        for key, model in manifest.get("models", {}).items()
    ]
    settings = [[key, str(value)] for key, value in meaning(config).items() if value not in (None, [])]
    write_page(
        folder.report,
        "run.html",
        title="/".join(root.resolve().parts[-2:]),
        summary=summary,
        config=config,
        warnings=[*filter(None, [summary.get("cause")]), *summary.get("warnings", {}).values(), *warnings],
        notes=[
            *summary.get("choices", []),
            *notes,
            *display.describe_quantized(summary),
            *([display.describe_merge(summary["merge"])] if summary.get("merge") else []),
            display.describe_ledger(summary["ledger"]),
            *([f"Bottleneck: {bottleneck['stage']}. {bottleneck['reason']}"] if bottleneck else []),
        ],
        scores=display.score_table(summary),
        metrics=[display.metrics_table(name, display.task_metrics(s)) for name, s in summary["eval"].items()],
        held_out=list(wrong_answers.held_out(folder, manifest, summary, ANSWERS_PER_DOMAIN)),
        charts=list(filter(None, _charts(config.phase, summary, rows))),
        examples=dict(_examples(folder, summary["updates"])),
        full_colour=FULL_COLOUR,
        models=display.Table("Models", ["role", "name", "commit, or SHA-256"], models),
        settings=display.Table("Settings", ["key", "value"], settings),
    )
    return folder.report


def _charts(phase: Phase, summary: Row, rows: Sequence[Row]) -> Iterator[Any]:
    from mopd.reports.charts import bars, lines

    def overall(*figures: str) -> dict[str, list[tuple[float, float | None]]]:
        return {figure: [(row["update"], row.get(figure)) for row in rows] for figure in figures}

    def by_domain(figure: str, within: str | None = None) -> dict[str, list[tuple[float, float | None]]]:
        def value(figures: Row) -> Any:
            return (figures.get(within, {}) if within else figures).get(figure)

        return {name: [(row["update"], value(row["domains"].get(name, {}))) for row in rows] for name in phase.domains}

    evaluations, teachers = summary.get("evaluations", []), {name: s["teacher"] for name, s in summary["eval"].items()}

    def held_out(figure: str) -> dict[str, list[tuple[float, float | None]]]:
        return {name: [(e["version"], e["domains"][name].get(figure)) for e in evaluations] for name in teachers}

    title = "Evaluation score" + " (dashed: teacher)" * any(teachers.values())
    yield lines(title, held_out("score"), teachers, percent=True)
    yield lines("Held-out loss, nats a token", held_out("loss"))
    yield lines("Held-out reverse KL, nats a token", held_out("reverse_kl"))
    yield lines("Reverse KL from the teacher, nats a token", by_domain("reverse_kl"))
    yield lines("Tokens aligned with the teacher's", by_domain("aligned"), percent=True)
    yield lines("Reward of the training samples", by_domain("reward"))
    for metric, title in (("tool_calls", "Tool calls an episode"), ("tool_errors", "Tool errors an episode")):
        yield lines(title, by_domain(metric, within="metrics"))
    yield lines("Loss", overall("loss"))
    yield lines("Gradient norm", overall("grad_norm"))
    yield lines("Entropy, nats a token", by_domain("entropy"))
    yield lines("Lag, in versions", overall("mean_lag", "max_lag") if phase.needs.samples else {})
    yield bars("The trainer's time, by phase", summary.get("seconds", {}))
    yield bars("Prompts' time by stage, summed", summary.get("stage_seconds", {}))


def _examples(folder: RunFolder, updates: int) -> Iterator[tuple[int, list[dict[str, Any]]]]:
    """Yields example answers from the first update, and from the last update that has any."""
    made = list(wrong_answers.training_examples(folder, updates).items())
    for update, path in dict(made[:1] + made[-1:]).items():
        examples = read_lines(path)
        shown = examples[: ANSWERS_PER_DOMAIN * len({example["domain"] for example in examples})]
        yield update, [_show(example) for example in sorted(shown, key=lambda example: example["domain"])]


def _show(example: Row) -> dict[str, Any]:
    spans, carried = [], 0.0
    for text, gap in zip(example.get("tokens", ()), example.get("disagreement", ()), strict=True):
        carried += gap or 0.0  # The tokens of one character add up.
        if text:
            spans.append(Span(text, None if gap is None else carried))
            carried = 0.0
    prompt = example["prompt"]
    return {
        **example,
        "prompt": prompt if len(prompt) <= PROMPT_CHARACTERS else "…" + prompt[-PROMPT_CHARACTERS:],
        "thumbnails": [url for url in example.get("thumbnails", ()) if url.startswith("data:image/")],
        "spans": spans,
        "steps": list(steps(example.get("turns", ()))),
        "left_out": example.get("length", 0) - len(example.get("tokens", ())),
    }

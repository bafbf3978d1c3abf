"""`mopd generate`: writes a model's answers to the config's prompts, as rows that `sft` reads."""

import asyncio
import json
import os
import shutil
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

from mopd.base.errors import InputError
from mopd.base.order import PromptOrder, derive_seed
from mopd.base.run_folder import check_writable, lock, read_document, scratch_path, to_json, write_document
from mopd.base.terminal import progress_bar
from mopd.config import DomainConfig, EvaluationConfig, HintConfig, RunConfig, TeacherConfig
from mopd.config.models import CHANGE_ANSWERS
from mopd.config.resolved import ResolvedConfig
from mopd.config.teaching import teacher_of
from mopd.data import Row, rows_by_domain
from mopd.data.hints import for_teacher
from mopd.data.image_sources import fetched_folder
from mopd.data.images import IMAGES, Image, images_of
from mopd.data.messages import Chat, as_fields
from mopd.data.row import as_messages
from mopd.engines import create_engine, running
from mopd.episodes.answering import Answerer
from mopd.episodes.referee import try_task
from mopd.episodes.toolbox import has_invalid_call
from mopd.evaluation.asking import Ask, Asking, evaluate
from mopd.evaluation.kept_answers import claim_parts
from mopd.evaluation.lengths import Room
from mopd.evaluation.loading import KnownModels
from mopd.rpc.channels import together
from mopd.rpc.clients.teacher import TeacherClient
from mopd.runs.dividing import divide_rows
from mopd.runs.manifest import data_digests, meaning
from mopd.runs.plan import plan_run
from mopd.runs.provenance import Source, sources
from mopd.runs.stored_models import source_and_adapter
from mopd.text.tokenizer import Tokenizer
from mopd.v1.generation_pb2 import Answer

# The answers that are saved together.
PART_ANSWERS = 1024
# While one part waits for its longest answers, the next fills the engine's batch. An interruption loses these parts.
PARTS_AT_ONCE = 2
WRITTEN = "written"


@dataclass(frozen=True)
class Job:
    model: str | None  # None stands for each domain's teacher.
    samples: int = 1
    temperature: float | None = None  # By default it is `sampling.temperature`.
    min_reward: float | None = None
    max_prompts: int | None = None  # for each domain


@dataclass(frozen=True)
class Part:
    teacher: str  # that answers, or "" for the job's model
    rows: Sequence[Row]  # all of its domain's
    places: Sequence[int]  # its own rows' numbers
    asking: Asking
    hint: HintConfig | None  # if a teacher answers
    path: Path  # where its result is kept until the whole file is written


def generate(config: RunConfig, job: Job, out: Path) -> dict[str, Counter[str]]:
    """Returns, by domain, how many answers were written and how many were left out for each reason.

    Finished parts are kept in a hidden folder beside `out`, so the same call resumes after an interruption.
    """
    temperature = config.sampling.temperature if job.temperature is None else job.temperature
    _check(job, temperature, out, config.trained_domains, config.teachers)
    if not isinstance(config, ResolvedConfig):
        config = plan_run(config, partial(divide_rows, holds_out=False)).config
    known = KnownModels(config.student, config.teachers, config.rollout.engine)
    settings = EvaluationConfig(temperature=temperature, samples=job.samples)
    parts, scratch = list[Part](), scratch_path(out)
    for name, rows in rows_by_domain(config.trained_domains, config.divisions).items():
        domain = config.domains[name]
        teacher, hint = ("", None) if job.model else (teacher_of(name, domain.teacher, config.teachers), domain.hint)
        # An environment could show a hint that is in its row's prompt, so the teacher adds it to the opening instead.
        adds_hint = bool(hint and try_task(config.episode_rules, name, rows[0]))
        for start, places in _divide(job, config.seed, name, len(rows)):
            seed = derive_seed(config.seed, "generate", places[0])
            asking = Asking(name, settings, config.max_tokens(name), seed, domain.task, bool(domain.tools))
            asking = replace(asking, adds_hint=adds_hint)
            parts.append(Part(teacher, rows, places, asking, hint, scratch / f"part-{name}-{start}.json"))
    with lock(scratch):
        teachers = sorted({part.teacher for part in parts} - {""})
        compared = _settings(config, job, [known.served_teacher(job.model)] if job.model else teachers)
        compared |= known.find_source(job.model)[0].model_dump(include=CHANGE_ANSWERS) if job.model else {}
        claim_parts(scratch, compared, _models(known, job, teachers), config.named_code, config.on_change)
        unsaved = [part for part in parts if not part.path.exists()]
        total, prompts_left = (sum(len(part.places) for part in some) for some in (parts, unsaved))
        with progress_bar("prompts", total) as advance:

            async def answer_each(left: Iterator[Part], ask: Ask, room: Room | None) -> None:
                nonlocal prompts_left
                for part in left:
                    await _answer(ask, job, part, room)
                    prompts_left -= len(part.places)
                    advance(total - prompts_left, "")

            async def answer(teacher: str) -> None:
                left = (part for part in unsaved if part.teacher == teacher)
                async with _model(config, known, job.model, teacher) as (ask, tokenizer):
                    drops = config.sampling.overlong == "drop"
                    room = Room(tokenizer, tokenizer, config.sampling.context) if drops else None
                    await together(answer_each(left, ask, room) for _ in range(PARTS_AT_ONCE))

            for teacher in dict.fromkeys(part.teacher for part in unsaved):
                asyncio.run(answer(teacher))
        counts = _join(parts, scratch / out.name)
        if not any(count[WRITTEN] for count in counts.values()):
            shutil.rmtree(scratch)
            reasons = ", ".join(f"{n:,} {reason}" for reason, n in sum(counts.values(), Counter[str]()).items())
            raise InputError(f"no answer was kept ({reasons}), so {out} was not written")
        _refuse_to_overwrite(out)
        (scratch / out.name).rename(out)
        shutil.rmtree(scratch)
    return counts


def _check(
    job: Job, temperature: float, out: Path, domains: Mapping[str, DomainConfig], teachers: Mapping[str, TeacherConfig]
) -> None:
    if out.suffix != ".jsonl":
        raise InputError(f"--out: the rows are JSON Lines, so end the name of {out} with .jsonl")
    _refuse_to_overwrite(out)
    check_writable(out.parent)
    if not domains:
        raise InputError("domains: none has `train` rows, whose prompts would be answered")
    for name, domain in domains.items():
        if job.min_reward is not None and not domain.task:
            raise InputError(f"domains.{name}.task: --min-reward needs a task that scores the answers")
        if not job.model and teacher_of(name, domain.teacher, teachers) not in teachers:
            raise InputError(f"domains.{name}.teacher: --teachers needs a teacher for this domain; or give --model")
    if job.samples > 1 and not temperature:
        raise InputError("greedy answers are all the same, so with --samples above 1 set a --temperature above 0")


def _refuse_to_overwrite(out: Path) -> None:
    if out.exists() or out.is_symlink():
        raise InputError(f"{out} exists already; remove it, or choose another --out")


def _models(known: KnownModels, job: Job, teachers: Iterable[str]) -> Iterator[Source]:
    if job.model:
        source, adapter = known.find_source(job.model)
        yield from sources({"--model": source})
        yield from [Source("--model", "adapter", adapter, None)] if adapter else ()
    for name in (name for name in teachers if not known.teachers[name].address):
        yield from sources({f"teachers.{name}": known.teachers[name]})


def _settings(config: ResolvedConfig, job: Job, teachers: Iterable[str]) -> dict[str, Any]:
    """The settings and the data that the answers depend on. Models are compared by content, and not by name."""
    wanted = ["seed", "domains.*", "sampling.*"]
    for name in filter(None, teachers):
        wanted += [f"teachers.{name}.{key}" for key in ("engine.served_model", "engine.dtype", "processor.*")]
        wanted += [f"teachers.{name}.{key}" for key in CHANGE_ANSWERS]
        wanted += [f"teachers.{name}.model"] * bool(config.teachers[name].address)
    settings = {
        key: value for key, value in meaning(config).items() if any(fnmatchcase(key, pattern) for pattern in wanted)
    }
    settings |= {f"{key} (its images)": found for key, found in config.plan.images.items() if key.endswith(".train")}
    return {**asdict(job), **settings, **data_digests(config.domains, "train")}


def _divide(job: Job, seed: int, domain: str, rows: int) -> Iterator[tuple[int, Sequence[int]]]:
    places: Sequence[int] = range(rows)
    if job.max_prompts and job.max_prompts < rows:  # A file may be sorted, so its first rows are no fair sample.
        places = sorted(PromptOrder(seed, domain, rows).first(job.max_prompts))
    size = max(1, PART_ANSWERS // job.samples)
    return ((start, places[start : start + size]) for start in range(0, len(places), size))


async def _answer(ask: Ask, job: Job, part: Part, room: Room | None) -> None:
    """Given a `room`, the rows that do not fit it are left out."""
    rows = ((place, part.rows[place]) for place in part.places)
    kept = {place: row for place, row in rows if not room or room.fits(row, part.asking.task, part.hint)}
    hint = None if part.asking.adds_hint else part.hint
    found = await evaluate(ask, part.asking, [for_teacher(row, hint) for row in kept.values()])
    counts, lines = Counter({"overlong": (len(part.places) - len(kept)) * job.samples}), []
    asked = (item for item in kept.items() for _ in range(job.samples))
    for (place, row), answer in zip(asked, found.answers, strict=True):
        counts[verdict := _verdict(answer, job.min_reward)] += 1
        if verdict == WRITTEN:
            fields = _fields(row, answer)
            with row.blamed():
                fields = _with_column(fields, part.path.parent.parent) if row.has_images else fields
            lines.append({"domain": part.asking.domain, "row": place, **fields})
    write_document(part.path, {"counts": +counts, "rows": lines})


@asynccontextmanager
async def _model(
    config: RunConfig, known: KnownModels, model: str | None, teacher: str
) -> AsyncIterator[tuple[Ask, Tokenizer]]:
    settings = config.teachers.get(teacher)
    if settings and settings.address:
        client = TeacherClient(config.contacts[teacher])
        yield partial(client.solve, patience=config.timeouts.reconnect), Tokenizer(config.student, config.sampling)
        return
    source, adapter = source_and_adapter(settings) if settings else known.find_source(str(model))
    teacher = teacher or known.served_teacher(str(model))
    with known.serving(source, adapter, config.sampling, False, teacher) as (engine_settings, served):
        async with running(engine := await create_engine(engine_settings, served, config.timeouts)):
            answerer = Answerer(engine, served.tokenizer, config.episode_rules, config.training.max_lag)
            yield partial(answerer.answer, adapter="".join(served.adapters)), served.tokenizer


def _verdict(answer: Answer, min_reward: float | None) -> str:
    """Why an answer is left out, if it is. SFT would add a stop token to one that was cut off."""
    if answer.failed or answer.truncated:
        return "failed" if answer.failed else "truncated"
    if min_reward is not None and answer.reward < min_reward:
        return "low reward"
    if has_invalid_call(answer.metrics):
        return "invalid tool call"
    is_tool_episode = answer.turns and not answer.opening
    return WRITTEN if (json.loads(answer.turns)[-1]["content"] if is_tool_episode else answer.text).strip() else "empty"


def _fields(row: Row, answer: Answer) -> dict[str, Any]:
    """The row's own columns are left out, so that no `completion_template` can silently replace the answer."""
    reward = {"reward": answer.reward if answer.HasField("reward") else None}
    if answer.opening:
        opening = row.with_tools(as_messages(json.loads(answer.opening)))
        fields = as_fields(Chat.like(opening, [*opening, *json.loads(answer.turns)]))
        return {"messages": fields.pop("prompt"), **fields, **reward}
    label = {} if row.label is None else {"label": row.label}
    if answer.turns:
        fields = as_fields(
            Row(row.where, {**as_fields(row.prompt), "completion": json.loads(answer.turns)}).conversation
        )
        return {"messages": fields.pop("prompt"), **fields, **label, **reward}
    return {**as_fields(row.prompt), "completion": answer.text, **label, **reward}


def _with_column(fields: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Moves the messages' images to the column `images`. `folder` is that of the file that is written."""

    def written(image: Image) -> str:
        if isinstance(image.source, Path) and not image.source.is_relative_to(fetched_folder()):
            return os.path.relpath(image.source, folder)
        return image.data_url()

    said = fields[key := "messages" if "messages" in fields else "prompt"]
    plain = [{name: value for name, value in message.items() if name != IMAGES} for message in said]
    return fields | {key: plain, IMAGES: list(map(written, images_of(said)))}


def _join(parts: list[Part], path: Path) -> dict[str, Counter[str]]:
    counts: dict[str, Counter[str]] = {part.asking.domain: Counter() for part in parts}
    with path.open("w", encoding="utf-8") as file:
        for part in parts:
            document = read_document(part.path)
            counts[part.asking.domain].update(document["counts"])
            file.writelines(map(to_json, document["rows"]))
    return counts

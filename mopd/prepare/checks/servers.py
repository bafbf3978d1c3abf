"""Whether the servers that a config attaches to can be used."""

import asyncio
from collections.abc import Mapping

import numpy as np

from mopd.base.errors import InputError, blaming
from mopd.base.run_folder import RunFolder
from mopd.config import SamplingConfig, TeacherConfig, TeacherEngineConfig, TimeoutsConfig
from mopd.config.phase import Phase
from mopd.config.teaching import Contact
from mopd.data.images import IMAGES, MARK, Image
from mopd.engines import Engine, Query, Served, backend_of, create_engine, release
from mopd.engines.base import UnusableError
from mopd.rpc.clients.teacher import TeacherClient
from mopd.runs.served_models import check_served_model
from mopd.samples.prompt import make_prompt
from mopd.scorers.teacher import check_offered
from mopd.text.tokenizer import Tokenizer
from mopd.v1.teacher_pb2 import DescribeResponse

# A server that is busy with others' requests gets this long to answer one of the probe's.
PROBE_SECONDS = 60
# A check that is not patient waits no longer than this for a server to be there.
BRIEF_SECONDS = 10


def refuse_writers(teachers: Mapping[str, TeacherConfig]) -> None:
    """The config itself is sound, since `mopd generate` and `mopd eval` take it."""
    for name in (name for name, teacher in teachers.items() if not teacher.engine.capabilities.scores):
        raise InputError(
            f"teachers.{name}.engine.api: a server that only chats cannot score the student's responses; "
            "write its answers with `mopd generate --teachers`, and train on those with objective.type=sft"
        )


def check_server(key: str, engine: TeacherEngineConfig, timeouts: TimeoutsConfig, patience: float) -> None:
    if engine.capabilities.url:
        with blaming(f"{key}.engine.url"):
            backend_of(engine).check_server(timeouts, patience)


def probe_teacher(
    contact: Contact, phase: Phase, sampling: SamplingConfig, patience: float, notes: list[str], image: Image | None
) -> int:
    """Probes a server that has its own model, as its teacher service will, and with any image. Returns its context."""
    name, teacher = contact.name, contact.teacher
    waits = {"reconnect": patience, "engine": min(contact.timeouts.engine, max(patience, PROBE_SECONDS))}

    async def attach(served: Served) -> Engine:
        engine = await create_engine(teacher.engine, served, contact.timeouts.model_copy(update=waits))
        try:
            if image:
                await _score_image(engine, served.tokenizer, image)
        finally:
            await release(engine)
        return engine

    with blaming(f"teachers.{name}.engine"):
        tokenizer = Tokenizer.for_teacher(teacher, sampling)
        engine = asyncio.run(attach(Served(teacher.source, tokenizer)))
    check_served_model(RunFolder(contact.output), name, engine.served_model)
    notes.append(f"teachers.{name}: the server at {teacher.engine.capabilities.url} scores with {engine.served_model}")
    if name in phase.teaching.routed and phase.teaching.may_name_top_k(name):
        count = f"up to {engine.top_k_limit}" if engine.top_k_limit else "no"
        notes.append(f"teachers.{name}: its server names {count} top-k tokens")
        wanted = min(phase.candidates, len(tokenizer.tokens)) if phase.uses_teacher_top_k else 0
        check_offered(name, wanted, engine.top_k_limit)
    return engine.context


async def _score_image(engine: Engine, tokenizer: Tokenizer, image: Image) -> None:
    prompt = make_prompt([{"role": "user", "content": MARK, IMAGES: [image]}], tokenizer)
    if len(prompt) < engine.context:  # A row that does not fit is named later.
        try:
            await engine.score(Query(prompt, prompt.ids[-1:], np.zeros((1, 0), np.int32)))
        except UnusableError as error:
            raise InputError(str(error)) from error


def describe_teacher(contact: Contact, patience: float) -> DescribeResponse:
    async def ask() -> DescribeResponse:
        return await TeacherClient(contact).describe(patience)

    if (address := contact.teacher.address or "").startswith(("http://", "https://")):
        raise InputError(
            f"{address} is a URL, and `address` is the HOST:PORT of a mopd teacher; "
            "an SGLang server goes in `engine: {type: sglang, url: ...}`, and any other in `{type: openai, url: ...}`"
        )
    return asyncio.run(ask())

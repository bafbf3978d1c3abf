"""Starts the engines of the teachers that one process serves."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial

from mopd.base.errors import InputError
from mopd.base.run_folder import RunFolder
from mopd.config import RunConfig, TeacherConfig
from mopd.config.resolved import ResolvedConfig
from mopd.engines import Engine, Holder, Served, create_engine, running
from mopd.episodes.answering import Answerer
from mopd.models import fast_paths, lora
from mopd.prepare.topology import by_model
from mopd.rpc.process import join_turns
from mopd.runs.served_models import check_served_model
from mopd.text.tokenizer import Tokenizer
from mopd_teacher.rota import Rota
from mopd_teacher.teacher import Teacher, describe

# The part of `timeouts.teacher` for which the other teachers' calls may be held up by one's late samples.
PATIENCE_SHARE = 1 / 30


def models_of(config: RunConfig, names: Sequence[str]) -> list[list[str]]:
    """The teachers, by the model that they run on. There are several models only if they take turns."""
    if not _take_turns(config, names):
        return [list(names)]
    own = {name: config.teachers[name].model_copy(update={"address": None}) for name in names}
    planned = by_model(replace(config.teaching, teachers={**config.teachers, **own}))
    models = [model for teachers in planned if (model := [name for name in teachers if name in own])]
    return models + [[name] for name in own if name not in config.teaching.active]


def make_rota(config: RunConfig, names: Sequence[str], port: int) -> Rota | None:
    if not _take_turns(config, names):
        return None
    prefetches = all(config.teachers[name].engine.capabilities.prefetches for name in names)
    holder = Holder(join_turns(config, "teacher", port or None))
    return Rota(2 if prefetches else 1, holder, config.timeouts.teacher * PATIENCE_SHARE)


async def load_teachers(
    config: ResolvedConfig, models: Sequence[Sequence[str]], rota: Rota | None, stack: AsyncExitStack
) -> dict[str, Teacher]:
    """Their engines run until the stack closes."""
    plans = [plan for names in models for plan in await _engines_for(config, {n: config.teachers[n] for n in names})]
    takes_turns = bool(rota) and (len(plans) > 1 or config.placement == "turns")
    teachers = dict[str, Teacher]()

    async def start(names: Sequence[str], served: Served) -> Engine:
        if teachers:
            fast_paths.verdicts.clear()  # What the last model passed or failed says nothing about this one.
        engine = await create_engine(config.teachers[names[0]].engine, served, config.timeouts)
        await stack.enter_async_context(running(engine))
        for name in names if engine.served_model else ():
            check_served_model(RunFolder(config.output), name, engine.served_model, is_service=True)
        return engine

    if rota:
        await stack.enter_async_context(running(rota.holder))
    for names, served in plans:
        starting = partial(start, names, replace(served, takes_turns=takes_turns))
        model = await rota.add(names[0], starting) if rota else None
        engine, tokenizer = model.engine if model else await starting(), served.tokenizer
        answerer = Answerer(engine, tokenizer, config.episode_rules, config.training.max_lag)
        description = describe(engine, tokenizer)
        description.output = str(config.output)
        for name in names:
            teachers[name] = Teacher(engine, tokenizer, answerer, description, name if served.adapters else "")
            if rota and model:
                teachers[name].turn = partial(rota.turn, model, teacher=name)
    return teachers


def _take_turns(config: RunConfig, names: Sequence[str]) -> bool:
    engines = (config.teachers[name].engine.capabilities for name in names)
    return config.teachers_take_turns and all(can.takes_turns and not can.url for can in engines)


async def _engines_for(config: ResolvedConfig, teachers: Mapping[str, TeacherConfig]) -> list[tuple[list[str], Served]]:
    """What to run for the teachers on one model. An adapter that may change its base has an engine of its own."""
    first = next(iter(teachers.values()))
    adapters = {name: adapter for name, teacher in teachers.items() if (adapter := lora.fetch_adapter(teacher))}
    if len(adapters) not in (0, len(teachers)) or any(teacher.source != first.source for teacher in teachers.values()):
        raise InputError(
            f"--name: {', '.join(teachers)} can share a process only as adapters on one model, "
            "or with `placement: teacher_turns`"
        )
    tokenizer = await asyncio.to_thread(Tokenizer.for_teacher, first, config.sampling)
    takes_any = first.engine.capabilities.applies_any_adapter
    alone = [name for name, adapter in adapters.items() if takes_any and lora.unusual(adapter)]
    groups = [[name for name in teachers if name not in alone], *([name] for name in alone)]
    return [
        (names, Served(first.source, tokenizer, adapters={n: adapters[n] for n in names if adapters}, frozen=True))
        for names in groups
        if names
    ]

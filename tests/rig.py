"""Real teachers over gRPC, a real sampler and a real learner, in one process and in lockstep (lag 0)."""

import asyncio
import os
import threading
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import torch

from mopd.config import TeacherConfig, TimeoutsConfig
from mopd.config.resolved import resolve
from mopd.config.teaching import Contact
from mopd.data import rows_by_domain
from mopd.engines import Served, create_engine
from mopd.prepare.topology import Topology
from mopd.rpc.causes import first_cause
from mopd.rpc.clients.teacher import TeacherClient
from mopd.rpc.serving import Host, Ports
from mopd.samples.encoding import pack_group, unpack_group
from mopd.scorers import Scorers
from mopd.text.tokenizer import Tokenizer
from mopd.v1.buffer_pb2 import Lease
from mopd.weights.tensors import save_weights
from mopd_rollout.sampler import Sampler
from mopd_rollout.warmup import WarmupSampler
from mopd_teacher.server import serve as serve_teacher
from mopd_trainer.learning.building import build_learner
from mopd_trainer.learning.sharding import gathered
from mopd_trainer.ranks import Ranks
from mopd_trainer.records.metrics import describe_update


def make_learner(config, ranks=None, stop=None):
    ranks = ranks or Ranks(torch.device(config.training.device))
    return build_learner(resolve(config), ranks, stop or threading.Event())


def flat_weights(learner):
    return torch.cat([gathered(parameter.detach()).flatten() for parameter in learner.student.module.parameters()])


@asynccontextmanager
async def running(work):
    """Runs a service beside the block. If the service fails, so does the block, at once."""
    try:
        async with asyncio.TaskGroup() as tasks:
            task = tasks.create_task(work)
            yield task
            task.cancel()
    except ExceptionGroup as group:
        raise first_cause(group) from None


@asynccontextmanager
async def teacher_service(config, *names):
    async with Host(Ports()).running() as host, running(serve_teacher(config, names, host)) as task:
        while not host.address:
            assert not task.done(), task.result()
            await asyncio.sleep(0.01)
        yield host


def teacher_client(name, address, attempts=3, seconds=300, reconnect=30):
    teacher = TeacherConfig(address=address, attempts=attempts)
    timeouts = TimeoutsConfig(teacher=seconds, startup=60, reconnect=reconnect)
    return TeacherClient(Contact(name, teacher, timeouts, Path(os.devnull)))


def training_rows(config):
    return rows_by_domain(config.trained_domains if config.generates else {}, {})


async def connect_scorers(config, tokenizer, phase=None):
    scorers = Scorers(tokenizer, config.episode_rules, config.contacts)
    return await scorers.connect(phase or config.phase, config.training.max_lag)


async def make_sampler(config, engine, tokenizer, warms_up=False):
    phase = config.warmup_phase if warms_up else config.phase
    parts = phase, config.episode_rules, config.seed, engine, tokenizer, training_rows(config)
    scorers = Scorers(tokenizer, config.episode_rules, config.contacts)
    connected = await scorers.connect(phase, config.training.max_lag)
    if not warms_up:
        return Sampler(*parts, connected)
    templates = {name: scorers.template(phase.teaching, name) for name in phase.teaching.routed}
    return WarmupSampler(*parts, connected, templates, config.replied_domains)


class Rig:
    def __init__(self, config, engine, sampler):
        self.config, self.engine, self.sampler = config, engine, sampler
        self.learner = make_learner(config)
        self.version = 0

    async def sample(self):
        leases = [
            Lease(update=self.version + 1, slot=row, domain=name, row=row % 20)
            for name, domain in self.config.domains.items()
            for row in range(domain.samples_per_update // self.config.objective.needs.group_size)
        ]
        groups = await asyncio.gather(*map(self.sampler.sample, leases))
        return [unpack_group(pack_group(group), self.config.output) for group in groups]

    async def update(self):
        """Returns the row of metrics, and the samples."""
        groups = await self.sample()
        self.version += 1
        row = describe_update(self.version, groups, self.learner.step(self.version, groups))
        await self.publish()
        return row, [sample for group in groups for sample in group]

    async def publish(self):
        folder = self.config.output / str(self.version)
        folder.mkdir(parents=True, exist_ok=True)
        save_weights(self.learner.student.snapshot(), folder)
        if self.learner.student.adapter:
            self.learner.student.adapter.save_pretrained(folder)
        await self.engine.load(folder, self.version)


@asynccontextmanager
async def rig(config):
    async with AsyncExitStack() as stack:
        addressed = dict(config.teachers)
        for names in map(list, Topology.of(config).teachers):
            host = await stack.enter_async_context(teacher_service(config, *names))
            addressed |= {name: addressed[name].model_copy(update={"address": host.address}) for name in names}
        config = config.model_copy(update={"teachers": addressed})
        tokenizer = Tokenizer(config.student, config.sampling)
        served = Served(config.student, tokenizer, config.student.lora, reports_routes=config.training.replay_routes)
        engine = await create_engine(config.rollout.engine, served, config.timeouts)
        await stack.enter_async_context(running(engine.run()))
        yield Rig(config, engine, await make_sampler(config, engine, tokenizer))

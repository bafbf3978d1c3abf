"""The plan of a run whose roles take turns, against two updates on fake tensors. It needs no GPU and no weights.

The trainer, rollout's engine and the teachers' rota are the real ones, and so is the code by which they release and
resume. The engines run on fake CUDA tensors, which only a CUDA build of torch has, so use `.tools/oldest/bin/python`.
"""

import asyncio
import json
import shutil
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AsyncExitStack, ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock, patch

import numpy as np
import torch
import transformers
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from measuring import record
from memory_plan import ALLOWED_ERROR, MODELS
from memory_trace import Meter, fake_learner, scored_sample, without_values
from mopd.base.logs import silence_events
from mopd.config import RunConfig, TorchEngineConfig
from mopd.config.config_file import build_config
from mopd.config.resolved import ResolvedConfig, resolve
from mopd.engines import Engine, Query, Request, Served, create_engine, running
from mopd.engines.torch import engine as torch_engine
from mopd.engines.torch import trials
from mopd.engines.torch.caches import STEPS
from mopd.launch.doctor.random_models import STOP, write_outline
from mopd.models import fast_paths, lora
from mopd.models.kernels import compiled
from mopd.models.packed import attention_check
from mopd.prepare.checks.check import check
from mopd.prepare.checks.placement import Hardware
from mopd.prepare.memory.demand import Demand
from mopd.prepare.memory.estimate import COPY_RATE, CUDA_CONTEXT, GIB, Planner
from mopd.prepare.topology import Topology
from mopd.samples.prompt import Prompt
from mopd.text.tokenizer import Tokenizer
from mopd_teacher.loading import load_teachers, make_rota, models_of
from mopd_teacher.teacher import Teacher
from mopd_trainer.learning.residence import Residence

CUDA, H100 = torch.device("cuda", 0), 79 * GIB
TEACHERS, PROMPT_TOKENS, UPDATES = "abcd", 64, (1, 2)
# These need a compiler or a device.
GENERAL = {trials.COMPILED, trials.GRAPHS, compiled.NAME}


def configure(folder: Path, kind: str, sizes: dict[str, Any], *overrides: str) -> RunConfig:
    """A LoRA student and four full teachers, with configs and tokenizers only."""
    write_outline(folder / "student", kind, sizes)
    rows = ({"prompt": " ".join([str(row + 2)] * PROMPT_TOKENS)} for row in range(64))
    (folder / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    tree = {
        "output": "run",
        "student": {"model": "student", "lora": {}},
        "teachers": {name: {"model": str(shutil.copytree(folder / "student", folder / name))} for name in TEACHERS},
        "domains": {name: {"train": "rows.jsonl"} for name in TEACHERS},
    }
    return build_config(tree, overrides, "the benchmark", folder)


@dataclass
class Trace:
    """Of one role's process."""

    meter: Meter
    peaks: list[int] = field(default_factory=list)  # in each update
    left: int = 0  # the most that it keeps between turns

    def updates(self) -> Iterator[int]:
        """The loop's body is one turn, from before it resumes until it has released."""
        for update in UPDATES:
            self.meter.peak, self.meter.copied = self.meter.now, 0
            yield update
            self.peaks.append(self.meter.peak)
            self.left = max(self.left, self.meter.now)


def compare(given: RunConfig) -> dict[str, dict[str, float]]:
    """The planned and the traced bytes: in each phase of each update, in the last one's copies, and pinned."""
    config = resolve(given.model_copy(update={"placement": "turns"}))
    demand = Demand.of(config, PROMPT_TOKENS)
    estimate = Planner(1, H100, demand).estimate(Topology.of(config))
    traces = {"rollout": Trace(Meter("cuda")), "scoring": Trace(Meter("cuda")), "training": Trace(Meter())}
    for phase, work in {"rollout": _generate, "scoring": _score}.items():
        with _on_a_fake_gpu(traces[phase].meter):
            asyncio.run(work(config, demand, traces[phase]))
    _train(config, demand.sample_tokens, traces["training"])
    pairs: dict[str, tuple[float, float]] = {}
    for phase, trace in traces.items():
        # A trace sees no CUDA context, of which each role has one.
        planned = sum(estimate.phases[0][phase].values()) - len(traces) * CUDA_CONTEXT
        others = sum(other.left for other in traces.values() if other is not trace)
        pairs |= {f"{phase} {n}": (planned, peak + others) for n, peak in zip(UPDATES, trace.peaks, strict=True)}
    pairs["copies"] = estimate.copy_seconds * COPY_RATE, sum(trace.meter.copied for trace in traces.values())
    pinned = sum(size for purpose, size in estimate.host.items() if purpose.startswith("pinned"))
    pairs["pinned"] = pinned, sum(trace.meter.pinned for trace in traces.values())
    return {name: {"planned": planned, "traced": traced} for name, (planned, traced) in pairs.items()}


async def _answer(engine: Engine, count: int, tokens: int, top_k: int) -> None:
    prompts = np.random.default_rng(0).integers(2, 1000, size=(count, PROMPT_TOKENS), dtype=np.int32)
    await asyncio.gather(
        *(engine.generate(Request(Prompt(ids), tokens - len(ids), candidates=top_k)) for ids in prompts)
    )


async def _generate(config: ResolvedConfig, demand: Demand, trace: Trace) -> None:
    """All of an update's samples."""
    served = Served(config.student, Tokenizer(config.student, config.sampling), config.student.lora, takes_turns=True)
    engine: Any = await create_engine(config.rollout.engine, served, config.timeouts)
    module, count = engine.model.module, sum(domain.samples_per_update for domain in config.domains.values())
    trained = lora.adapter_parameters(module) if served.lora else dict(module.named_parameters())
    version = {name: torch.empty_like(tensor, device="cpu") for name, tensor in trained.items()}
    async with running(engine):
        await engine.release()
        for update in trace.updates():
            await engine.resume()
            await engine.load(version, update - 1)
            await _answer(engine, count, demand.sample_tokens, config.phase.candidates)
            await engine.release()


async def _score(config: ResolvedConfig, demand: Demand, trace: Trace) -> None:
    """A teacher's scoring passes are all alike, so each makes only one. In a warm-up, it first writes the answers."""
    tokens = demand.sample_tokens

    async def score(name: str, teacher: Teacher, update: int) -> None:
        count, vocabulary = TorchEngineConfig().batch_tokens // tokens, len(teacher.tokenizer.known)
        samples = (scored_sample(config, tokens, vocabulary, seed) for seed in range(count))
        queries = (Query(s.prompt, s.response, s.candidates) for s in samples if s.candidates is not None)
        async with teacher.turn(update, 0):
            await _answer(teacher.engine, demand.warming[name], tokens, 0)
            await asyncio.gather(*map(teacher.engine.score, queries))

    # The trace gives the roles their turns, so the rota is one that takes no lock.
    rota = make_rota(config.model_copy(update={"placement": "teacher_turns"}), names := list(config.teachers), 0)
    assert rota
    async with AsyncExitStack() as stack:
        teachers = await load_teachers(config, models_of(config, names), rota, stack)
        stack.callback(asyncio.create_task(rota.run()).cancel)
        await rota.release()
        for update in trace.updates():
            await rota.resume()
            await asyncio.gather(*(score(name, teacher, update) for name, teacher in teachers.items()))
            await rota.release()


def _train(config: ResolvedConfig, tokens: int, trace: Trace) -> None:
    """AdamW has no state until the first update's step."""
    with fake_learner(config, tokens, trace.meter) as (learner, groups):
        (residence := Residence(learner)).release()
        for update in trace.updates():
            residence.resume()
            learner.step(update, groups)
            residence.release()


class _Inline:
    """torch's fake mode holds only for the thread that entered it."""

    def __init__(self, *_arguments: Any) -> None: ...

    def submit(self, work: Callable[..., Any], *arguments: Any) -> Future[Any]:
        (done := Future[Any]()).set_result(work(*arguments))
        return done


@contextmanager
def _on_a_fake_gpu(meter: Meter) -> Iterator[None]:
    """Stands in for the weights' files and for CUDA's runtime."""

    def from_pretrained(name: str, dtype: torch.dtype, **_options: Any) -> Any:
        with torch.device("meta"):
            module = transformers.AutoModelForCausalLM.from_config(
                transformers.AutoConfig.from_pretrained(name), dtype=dtype
            )
        module.to_empty(device="cpu").tie_weights()
        return module, {"missing_keys": [], "unexpected_keys": []}

    async def to_thread(work: Callable[..., Any], *arguments: Any) -> Any:
        return work(*arguments)

    def numpy(tensor: FakeTensor) -> Any:
        """An answer stops after its first steps. By then, the cache has room for it at its longest."""
        return np.full(tensor.shape, STOP * (tensor.shape[0] == STEPS))

    with ExitStack() as stack:
        for owner, name, value in [
            (transformers.AutoModelForCausalLM, "from_pretrained", from_pretrained),
            (torch_engine, "pick_device", lambda _: CUDA),
            (torch_engine, "ThreadPoolExecutor", _Inline),
            (asyncio, "to_thread", to_thread),
            (fast_paths, "wanted", lambda name, _device: name not in GENERAL),
            (fast_paths, "passes", lambda *_: True),
            (attention_check, "proves", lambda *_: True),  # It makes a backward pass.
            (FakeTensor, "numpy", numpy),
            (FakeTensorMode, "may_turn_const", lambda *_: False),  # A constant would be computed on the device.
            (torch._C, "_cuda_clearCublasWorkspaces", MagicMock()),
            *((torch.cuda, name, MagicMock()) for name in ("Stream", "stream", "current_stream")),
        ]:
            stack.enter_context(patch.object(owner, name, value))
        with without_values(meter), FakeTensorMode(allow_non_fake_inputs=True), meter:
            yield


def main() -> None:
    silence_events()
    with tempfile.TemporaryDirectory() as folder:
        config = configure(Path(folder), *MODELS["Qwen3-8B"])
        findings = check(config, Hardware(1, H100))
        print("\n".join(findings.notes), flush=True)
        assert findings.placement == "turns"
        results = {
            name: {f"{key}_gib": size / GIB for key, size in sizes.items()}
            | {"error": sizes["planned"] / sizes["traced"] - 1}
            for name, sizes in compare(config).items()
        }
    for name, figures in results.items():
        print(name, {key: round(value, 3) for key, value in figures.items()})
    record({"turns_trace": results})
    if (worst := max(abs(figures["error"]) for figures in results.values())) > ALLOWED_ERROR:
        raise SystemExit(f"the plan is {worst:.0%} from the trace, and {ALLOWED_ERROR:.0%} is allowed")


if __name__ == "__main__":
    main()

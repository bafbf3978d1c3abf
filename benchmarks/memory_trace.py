"""The peak memory of one update of the real trainer, on fake tensors, which have shapes and no memory."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from transformers import masking_utils

from mopd import hub
from mopd.config import ModelConfig, RunConfig, TrainingConfig
from mopd.config.resolved import resolve
from mopd.models import fast_paths, flops, lora, precision
from mopd.models.kernels import delta_rule, experts, linear
from mopd.models.model import CHUNK_LOGITS
from mopd.models.packed import leaks, packing, probe
from mopd.models.parking import Parking
from mopd.samples.prompt import Prompt
from mopd.samples.sample import Sample
from mopd_trainer.learning import building, sharding
from mopd_trainer.learning import student as student_module
from mopd_trainer.learning.learner import Learner
from mopd_trainer.learning.mesh import Mesh
from mopd_trainer.learning.optimizer import HostAdamW
from mopd_trainer.ranks import Ranks

# A fake tensor has no values, so whatever asks for one is told that all is well.
ANSWERS = {torch.ops.aten._local_scalar_dense.default, torch.ops.aten.allclose.default, torch.ops.aten.equal.default}


class Meter(TorchDispatchMode):
    """Adds up the storages that are alive. torch's MemTracker refuses a model whose head runs twice in one pass."""

    def __init__(self, device: str = "cpu") -> None:
        super().__init__()
        self._device, self._pinned = device, weakref.WeakSet[torch.UntypedStorage]()
        self.pinned = self.copied = 0  # The bytes that were pinned, and that were copied to or from them.
        self.sizes: dict[int, int] = {}
        self.now = self.peak = 0
        self._counting = True

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # It comes back as operations on this rank's slices.
        if function in ANSWERS:
            return (
                1.0 if function is torch.ops.aten._local_scalar_dense.default and args[0].is_floating_point() else True
            )
        result = function(*args, **kwargs or {})
        for tensor in tree_leaves(result) if self._counting else ():
            if isinstance(tensor, torch.Tensor) and tensor.device.type == self._device:
                self.count(tensor.untyped_storage())
        if function is torch.ops.aten.copy_.default and any(t.untyped_storage() in self._pinned for t in args[:2]):
            self.copied += args[0].nbytes
        return result

    def pin(self, sizes: list[int]) -> list[torch.Tensor]:
        """Host memory, which does not count as the device's."""
        tensors = [self.ignoring(torch.empty)(size, dtype=torch.uint8) for size in sizes]
        self._pinned.update(tensor.untyped_storage() for tensor in tensors)
        self.pinned += sum(sizes)
        return tensors

    def count(self, storage: torch.UntypedStorage) -> None:
        if storage in self._pinned:
            return
        if (key := id(storage)) not in self.sizes:
            weakref.finalize(storage, self._free, key)
        self.now += storage.nbytes() - self.sizes.get(key, 0)
        self.sizes[key], self.peak = storage.nbytes(), max(self.peak, self.now)

    def ignoring(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def ignored(*args: Any, **kwargs: Any) -> Any:
            before, self._counting = self._counting, False
            try:
                return function(*args, **kwargs)
            finally:
                self._counting = before

        return ignored

    def _free(self, key: int) -> None:
        self.now -= self.sizes.pop(key)


class FirstRank(Ranks):
    """The other ranks do not exist, and agree with this one."""

    def gather(self, value: Any) -> list[Any]:
        return [value] * self.count


def trace(config: RunConfig, sample_tokens: int) -> tuple[int, int]:
    """The peak of rank 0's tensors in an update of full micro-batches, and its optimiser's bytes in host memory."""
    meter = Meter()
    with fake_learner(config, sample_tokens, meter) as (learner, groups):
        for parameter in learner.student.parameters:  # Every update but the first finds the optimiser's state there.
            parameter.grad = torch.zeros_like(parameter)
        learner.optimizer.step()
        meter.peak = meter.now
        learner.step(1, groups)
    moments = [sharding.local(tensor) for state in learner.optimizer.state.values() for tensor in state.values()]
    return meter.peak, sum(tensor.nbytes for tensor in moments if id(tensor.untyped_storage()) not in meter.sizes)


@contextmanager
def fake_learner(config: RunConfig, sample_tokens: int, meter: Meter) -> Iterator[tuple[Learner, list[list[Sample]]]]:
    """Rank 0's learner, and one full micro-batch for each rank.

    Its tensors claim to be on a CPU, because without a driver torch makes no backward pass on fake CUDA tensors.
    """
    training = config.training
    vocabulary = hub.load_model_config(config.student).get_text_config(decoder=True).vocab_size
    count = training.ranks * max(1, training.micro_batch_tokens // sample_tokens)
    groups = [[scored_sample(config, sample_tokens, vocabulary, seed)] for seed in range(count)]
    ranks = FirstRank(torch.device("cpu"), 0, training.ranks)
    with _as_on_a_gpu(meter, vocabulary, ranks, training), FakeTensorMode(allow_non_fake_inputs=True), meter:
        learner = building.build_learner(resolve(config), ranks, threading.Event())
        model = learner.student.model
        assert model.packs == (training.pack and packing.can_pack(model.architecture)), fast_paths.verdicts
        yield learner, groups


@contextmanager
def without_values(meter: Meter) -> Iterator[None]:
    """Stands in for what must read a tensor's values, and shows the meter the storages that change their size."""

    def resize(storage: torch.UntypedStorage, size: int) -> None:  # So FSDP frees a layer, and a role its weights.
        resize_(storage, size)
        meter.count(storage)

    resize_ = torch.UntypedStorage.resize_
    with ExitStack() as stack:
        for owner, name, value in [
            (student_module.untrained, "read_untrained", lambda *_: {}),
            (building.ReachRule, "choose", lambda *_: lora.Reach()),
            (fast_paths, "proves", lambda _name, fast, *_: bool(fast())),
            (fast_paths, "disagreement", lambda *_: None),
            (flops, "peak_rate", lambda *_: 1.0),
            (experts, "_fault", lambda _stack: None),  # Its loop over the experts needs values.
            (leaks, "fault", lambda *_: None),
            # The probe's one sequence is no pack, which transformers cannot tell without values.
            (masking_utils, "find_packed_sequence_indices", lambda _positions: None),
            (torch.UntypedStorage, "resize_", resize),
            (Parking, "_allocate", staticmethod(meter.pin)),
            # Moving a module swaps its tensors, which torch refuses for those that the fake mode remembers.
            (torch.utils, "weakref", SimpleNamespace(getweakrefs=lambda _: [])),
        ]:
            stack.enter_context(patch.object(owner, name, value))
        masks = masking_utils.AttentionMaskInterface._global_mapping
        mask = _with_values(masks[probe.ATTENTION])
        stack.enter_context(patch.dict(masks, {probe.ATTENTION: lambda **given: mask(**given | {"device": "cpu"})}))
        yield


@contextmanager
def _as_on_a_gpu(meter: Meter, vocabulary: int, ranks: Ranks, training: TrainingConfig) -> Iterator[None]:
    """Stands in for the model's files and the other ranks, and switches off what the trainer does only on a CPU."""

    def load(source: ModelConfig, dtype: torch.dtype, **_options: Any) -> Any:
        module = hub.skeleton(source, dtype).to_empty(device="cpu")
        module.tie_weights()
        return module

    def stored(source: ModelConfig, dtype: torch.dtype) -> Any:  # Its tensors pass through rank 0's host memory.
        return SimpleNamespace(module=hub.skeleton(source, dtype), values_of=lambda _: torch.zeros(()))

    shapes = "_propagate_tensor_meta_non_cached"
    with without_values(meter), ExitStack() as stack:
        for owner, name, value in [
            (hub, "load_module", load),
            (student_module, "StoredModel", stored),
            (
                building,
                "Tokenizer",
                lambda *_: SimpleNamespace(known=np.ones(vocabulary, bool), stop_action=(), processor=None),
            ),
            (student_module, "LARGE_TABLE", 2**62),
            (linear, "USABLE", False),
            (precision, "_gains_on_cpu", lambda _: True),  # On a GPU, `auto` is bf16.
            (DeviceMesh, "_concatenate", staticmethod(_with_values(DeviceMesh._concatenate))),
            (HostAdamW, "step", meter.ignoring(HostAdamW.step)),
            # DTensor learns a result's shape by making it whole, as a fake tensor.
            (ShardingPropagator, shapes, meter.ignoring(getattr(ShardingPropagator, shapes))),
        ]:
            stack.enter_context(patch.object(owner, name, value))
        if training.expert_ranks > 1:
            stack.enter_context(_even_exchange(training.expert_ranks))
        for by_device in (CHUNK_LOGITS, delta_rule.CHUNK):
            stack.enter_context(patch.dict(by_device, cpu=by_device["cuda"]))
        if ranks.count > 1:
            dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks.count)
            stack.callback(dist.destroy_process_group)
        mesh = Mesh(ranks, training)  # It needs real tensors.
        stack.enter_context(patch.object(building, "Mesh", lambda *_: mesh))
        yield


def _with_values(function: Callable[..., Any]) -> Callable[..., Any]:
    """For what computes on small tensors of its own."""

    def real(*args: Any, **kwargs: Any) -> Any:
        with _disable_current_modes():
            return function(*args, **kwargs)

    return real


def _even_exchange(ranks: int) -> AbstractContextManager[Any]:
    """Each rank sends as many tokens to every other's experts. The real sizes would be read from the routes."""
    from transformers.distributed.expert_parallel import AllToAllEP

    def dispatch(exchange: Any, states: torch.Tensor, routes: torch.Tensor, shares: torch.Tensor) -> Any:
        sizes = [len(part) for part in np.array_split(range(routes.numel()), ranks)]
        with patch.object(FakeTensor, "tolist", lambda _: [sizes, sizes]):
            return real(exchange, states, routes, shares)

    real = AllToAllEP._dispatch_tokens
    return patch.object(AllToAllEP, "_dispatch_tokens", dispatch)


def scored_sample(config: RunConfig, tokens: int, vocabulary: int, seed: int) -> Sample:
    """Its prompt is one token, since a token of the response costs the most."""
    ids = np.random.default_rng(seed).integers(vocabulary, size=tokens, dtype=np.int32)
    scores, wide = np.zeros(tokens - 1, np.float32), np.zeros((tokens - 1, config.phase.candidates), np.float32)
    return Sample(
        id=str(seed),
        domain=next(iter(config.domains)),
        prompt=Prompt(ids[:1]),
        response=ids[1:],
        mask=np.ones(tokens - 1, bool),
        logprobs=scores,
        teacher_logprobs=scores,
        candidates=wide.astype(np.int32),
        candidate_logprobs=wide,
        teacher_candidate_logprobs=wide,
    )

"""The student as the trainer holds it: fp32 master weights or a LoRA adapter, sharded if there are several ranks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.utils.checkpoint import checkpoint

from mopd import hub
from mopd.base.errors import InputError
from mopd.base.run_folder import ADAPTER_PROCESSOR, write_document
from mopd.base.system import release_memory
from mopd.config import Needs, RolloutConfig, StudentConfig, TrainingConfig
from mopd.models import lora, quantization, token_rows
from mopd.models.architecture import Architecture, blocks
from mopd.models.kernels import linear
from mopd.models.mixtures.replay_checks import check_replay, made_up_routes, own_routes_fault, refusal
from mopd.models.model import CausalModel, limit_memory
from mopd.models.packed.lockstep import Lockstep
from mopd.models.precision import adopt_dtype, pick_dtype
from mopd.models.stored import model_files, untrained
from mopd.models.stored.stored_model import StoredModel
from mopd.models.stored.weight_writer import in_hub_layout
from mopd.runs.export import MODEL_FILES, VALUE_HEAD
from mopd.samples.sample import Outline
from mopd.text.tokenizer import Tokenizer
from mopd.weights.tensors import Snapshot
from mopd_trainer.learning import sharding
from mopd_trainer.learning.expert_parallel import divide_experts
from mopd_trainer.learning.mesh import Mesh
from mopd_trainer.learning.routing import Routing, for_a_pass
from mopd_trainer.learning.sequence_split import SequenceSplit
from mopd_trainer.learning.versions import Versions
from mopd_trainer.ppo import value_head
from mopd_trainer.ranks import Ranks

T = TypeVar("T")

LARGE_TABLE = 2**22


class Student:
    def __init__(
        self,
        source: StudentConfig,
        tokenizer: Tokenizer,
        training: TrainingConfig,
        rollout: RolloutConfig,
        needs: Needs,
        mesh: Mesh,
        seed: int,
        choose_reach: Callable[[Tensor | None], lora.Reach],
        has_images: bool,
    ) -> None:
        """`choose_reach` is given the output head's weight, if the model is to have an adapter."""
        self._source, self._engine, self._needs, self._seed = source, rollout.engine, needs, seed
        self.tokenizer, self.mesh, self._choose_reach = tokenizer, mesh, choose_reach
        self._ranks = ranks = mesh.ranks
        self._trains_tower = training.train_tower
        self.compute = _as_led(ranks, lambda: adopt_dtype(training.dtype, ranks.device, source))
        self._published = _as_led(ranks, lambda: pick_dtype(rollout.engine.dtype, ranks.device, source))
        # Whether a snapshot is the weights themselves, and must be written before they change.
        self.lends = (ranks.count, ranks.device.type, self._published) == (1, "cpu", torch.float32)
        self.lends &= not rollout.weight_route.keeps_snapshot
        self._split = SequenceSplit(mesh.sequence) if mesh.sequence else None
        limit_memory(ranks.device, training.memory_share)
        # A frozen base needs no master copy. Trained weights do: in bf16, steps of 1e-6 round away.
        held = self.compute if source.lora else torch.float32
        self._is_tied, self._reach = True, lora.Reach()  # Rank 0 learns both as it loads the model.
        experts = []
        if ranks.count == 1:
            # Each tensor goes straight to the device, unless it may fit only once it is quantised.
            place = "cpu" if source.quantize else ranks.device
            # The Hub's kernels would be those for inference.
            module = hub.load_module(source, held, device_map=place, use_kernels=False)
            with quantization.afterwards(module, source.quantize, ranks.device):
                self._begin(module, module.get_parameter)
            self.module = module.to(ranks.device)
            self._root = sharding.Root(self.module)
            if (table := self.module.get_input_embeddings()).weight.is_cpu and table.weight.numel() >= LARGE_TABLE:
                table.sparse = True  # A micro-batch then adds its few rows to the learner's dense gradient.
        else:
            stored = StoredModel(source, held) if ranks.leads else None
            values, begun = (stored.values_of, self._begin(stored.module, stored.values_of)) if stored else (None, None)
            tied, tokens, reaches_experts = ranks.gather([self._is_tied, *self._reach])[0]
            self._reach = lora.Reach(tuple(tokens), reaches_experts)
            with quantization.afterwards(module := hub.skeleton(source, held, tied), source.quantize, ranks.device):
                self.module = self._prepare(module)
            read = quantization.quantized_values(self.module, values, ranks.device) if values else None
            self._root = sharding.Root(self.module)
            # Which layouts loading changed, so that what is published has the checkpoint's own.
            self.module._weight_conversions = getattr(begun, "_weight_conversions", None)
            experts = divide_experts(self.module, mesh.experts) if mesh.experts else []
            # The ranks have different numbers of images, so they cannot gather a tower's layers together.
            layered = self.module.get_decoder() if has_images else None
            sharding.shard(self._root, read, mesh, self.compute, experts, layered)
            del stored, values, read, begun
            release_memory()
        together = Lockstep(ranks.gather)
        with torch.no_grad():
            make = partial(CausalModel, self.module, tokenizer.known, training.pack, together, tokenizer.processor)
            self.model = self.run(make)
        if has_images and self.model.vision:
            self.model.vision.keeps = not training.train_tower
            with torch.no_grad(), self.precision():
                self.run(partial(self.model.check_vision, together))
        if self._split and not all(ranks.gather(self.model.splits)):
            raise InputError(
                "training.sequence_ranks: it needs packing, which is off for this model; see `mopd doctor`"
            )
        self.model.routers.watch()
        self.routing = Routing(self.model.routers, ranks)
        if training.replay_routes:
            check_replay(Architecture(hub.skeleton(source, torch.float32)))
            with torch.no_grad(), self.precision():
                cause = self.run(lambda: own_routes_fault(self.model))
            if cause := together.fault(cause):
                raise refusal(self.model.architecture, cause)
        routes = made_up_routes(self.model) if training.replay_routes else nullcontext()
        with torch.no_grad(), self.precision(), routes:  # A layer that waits for other ranks is not compiled.
            self.run(lambda: self.model.tune(0 if self._split or experts else training.micro_batch_tokens, trains=True))
        for layer in blocks(self.module) if training.activation_checkpointing else ():
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        self.parameters = [parameter for parameter in self.module.parameters() if parameter.requires_grad]

    def run(self, work: Callable[[], T]) -> T:
        """Does one forward pass's work, and if gradients are enabled, the backward pass from its result.

        Every rank must call it equally often.
        """
        result: T = self._root(work)
        if torch.is_grad_enabled():
            torch.autograd.backward(cast(Tensor, result))
        elif isinstance(self._root, FSDPModule):  # A backward pass would have done it.
            self._root.reshard()
        return result

    def values(self, states: Tensor) -> Tensor:
        """PPO's estimate of the return at each position: [N, H] to [N]."""
        with self.precision():
            values: Tensor = getattr(self.module, VALUE_HEAD)(states)
        return values.squeeze(-1).float()

    def precision(self) -> torch.autocast:
        return torch.autocast(self._ranks.device.type, torch.bfloat16, enabled=self.compute == torch.bfloat16)

    def unchanging(self) -> AbstractContextManager[None]:
        """A block of passes between which the weights do not change. FSDP rounds them itself, as it gathers them."""
        rounds = self.compute == torch.bfloat16 and self._ranks.count == 1
        return linear.rounded_once(self.module) if rounds else nullcontext()

    def response_states(self, samples: Sequence[Outline]) -> Tensor:
        """The routers keep these samples' routes until `Routing.finish`, as a backward pass may run layers again."""
        read = list(map(for_a_pass, samples))
        with self.precision():
            batch = self.model.batch(read, as_sampled=self._needs.samples)
            self.routing.prepare(read, batch, self._split.part if self._split else None)
            return self._split.states(self.model, batch) if self._split else self.model.states(batch)

    def chunks(self, positions: int, room: int = 1) -> Iterator[slice]:
        """The runs of a pass's positions for which this rank computes the head."""
        chunks = partial(self.model.chunks, room=room)
        return self._split.own(chunks, positions) if self._split else chunks(positions)

    def before_pass(self, is_last: bool) -> None:
        """The model's copies exchange gradients only in a step's last pass, since they may be on different nodes."""
        if self.mesh.copies > 1 and isinstance(self._root, FSDPModule):
            self._root.set_requires_all_reduce(is_last)

    def state(self) -> dict[str, Tensor]:
        """What a checkpoint keeps. The tensors are the model's own, so loading into them loads the model."""
        tensors = self.module.state_dict().items()
        return {name: t for name, t in tensors if not self.adapter or ".lora_" in name or name.startswith(VALUE_HEAD)}

    def snapshot(self) -> Snapshot:
        """What the rollout engines load, for rank 0 to read. Every rank must call it. See `lends`."""
        return self._versions.snapshot(copy=not self.lends)

    def outline(self) -> dict[str, Tensor]:
        """The names, shapes and types of what the torch engine loads, as tensors that hold no values."""
        dtype = torch.float32 if self.adapter else self._published
        return {name: torch.empty(tensor.shape, dtype=dtype, device="meta") for name, tensor in self._policy().items()}

    def copy_into(self, targets: Mapping[str, Tensor]) -> None:
        """Fills rank 0's tensors, which follow `outline`. The other ranks call `snapshot` meanwhile."""
        self._versions.copy_into(targets)

    def describe(self, checkpoint_folder: Path) -> None:
        """Writes all that an export needs beside the tensors."""
        folder = checkpoint_folder / MODEL_FILES
        model_files.copy_model_files(self._source, self.tokenizer, folder)
        model_files.describe_weights(folder, torch.float32, self._is_tied)
        model_files.set_stop_ids(folder, self.tokenizer.stop_ids, self.module.config)
        if self.adapter:
            self.adapter.save_pretrained(checkpoint_folder)
            if self._source.processor:
                write_document(checkpoint_folder / ADAPTER_PROCESSOR, {"processor": self._source.processor})
        elif self._untrained:
            save_file(self._untrained, checkpoint_folder / untrained.FILE)

    def _begin(self, module: Any, values_of: Callable[[str], Tensor]) -> Any:
        """Rank 0 learns what only the files can tell, and prepares their model."""
        self._is_tied, head = hub.is_tied(module), module.get_output_embeddings()
        if self._source.lora:
            weights = (values_of(f"{path}.weight") for path, part in module.named_modules() if part is head)
            self._reach = self._choose_reach(next(weights, None))
        self._untrained = {} if self._source.lora else untrained.read_untrained(self._source, module)
        return self._prepare(module)

    def _prepare(self, module: Any) -> Any:
        """Leaves trainable only the adapter, or else the language model and any tower that is to be trained."""
        torch.manual_seed(self._seed)
        self.adapter = (
            lora.add_adapter(module, self._source.lora, self._source, self._reach) if self._source.lora else None
        )
        if not (self.adapter or self._trains_tower):
            Architecture(module).freeze_tower()
        if self._needs.value_head:
            module.add_module(VALUE_HEAD, value_head(module).to(module.device))
        return module

    def _policy(self) -> dict[str, Any]:
        """The parameters that a version holds."""
        if self.adapter:
            ids = {token_rows.IDS: torch.tensor(self._reach.tokens)} if self._reach.tokens else {}
            return {**lora.adapter_parameters(self.module), **ids}  # Ids are exact in float32 up to 16 million.
        return {name: tensor for name, tensor in self.module.named_parameters() if not name.startswith(VALUE_HEAD)}

    @cached_property
    def _versions(self) -> Versions:
        if self.adapter:
            return Versions(self._ranks, self._policy(), torch.float32, only_file=lora.FILE)
        convert = partial(in_hub_layout, self.module) if self._engine.capabilities.reads_hub_layout else dict
        return Versions(self._ranks, self._policy(), self._published, convert)


def _as_led(ranks: Ranks, pick: Callable[[], torch.dtype]) -> torch.dtype:
    """Rank 0's choice. Only it reads the model's files, and the others may have other processors."""
    return torch.bfloat16 if ranks.gather(ranks.leads and pick() == torch.bfloat16)[0] else torch.float32

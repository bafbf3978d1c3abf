"""What the tensors of one replica or rank need, from the models' configs alone."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any

from mopd.config import LoraConfig, ModelConfig, TeacherConfig
from mopd.config.weight_routes import BUCKET_BYTES
from mopd.engines import backend_of
from mopd.models import lora, quantization
from mopd.models.model import CHUNK_LOGITS
from mopd.models.shape import Shape, outline, shape_of
from mopd.models.stored.weight_files import holds_weights
from mopd.prepare.memory.demand import Demand
from mopd.prepare.memory.tower_memory import Tower
from mopd.prepare.memory.trainer_memory import checkpoint_bytes, resting_tensors, trainer_tensors
from mopd.prepare.topology import Role, Topology

# An allowance for the gaps that torch's allocator leaves between the trainer's tensors.
FRAGMENTATION = 1.05


@dataclass(frozen=True)
class Need:
    """In bytes. All but `host` are for each of its GPUs."""

    tensors: float  # at their peak
    parked: float = 0  # in pinned host memory, to wait there between turns
    copied: float = 0  # to the GPU and from it, in one update
    host: dict[str, float] = field(default_factory=dict)  # all else, by purpose, for all its ranks together


class Needs:
    """It reads each model's files once."""

    def __init__(self, demand: Demand) -> None:
        self._demand = demand
        self._outline, self._shape, self._is_alone = cache(outline), cache(shape_of), cache(_is_alone)
        self._trainer, self._resting = cache(trainer_tensors), cache(resting_tensors)
        self._weights, self._unpacked = cache(quantization.weight_bytes), cache(quantization.unpacked_values)
        self._tower = cache(Tower.of)

    def of(self, topology: Topology, role: Role) -> Need:
        return self._serving(topology, role) if role.engine else self._training(topology)

    def outline(self, source: ModelConfig, adapter: LoraConfig | None = None, trains_tower: bool = False) -> Any:
        plain = ModelConfig(model=source.model, revision=source.revision, trust_remote_code=source.trust_remote_code)
        return self._outline(plain, adapter, trains_tower)

    def checkpoint(self, topology: Topology) -> float:
        """What all ranks together copy to the host, if a checkpoint is staged there."""
        student, training = topology.student, topology.training
        shape = self._shape(self.outline(student, student.lora, training.train_tower))
        size = checkpoint_bytes(shape, training, bool(student.lora))
        return size * training.ranks / (training.shard_ranks or training.ranks)

    def _training(self, topology: Topology) -> Need:
        student, training, value = topology.student, topology.training, topology.rollout.engine.value_bytes
        shape = self._shape(module := self.outline(student, student.lora, training.train_tower))
        changing, frozen = self._resting(training, module, student.quantize)
        peak = self._trainer(training, module, self._demand.sample_tokens, student.quantize)
        peak += self._tower(student, module, self._demand.image).training_bytes(training, self._demand.sample_tokens)
        # Before the first update, each quantised teacher is compared with its original here, a layer at a time.
        for teacher in (teacher for teachers in topology.models for teacher in teachers.values() if teacher.quantize):
            other = self._shape(self.outline(teacher.source))
            streamed = 2 * (other.outside_layers + other.largest_layer) + 4 * 4 * CHUNK_LOGITS["cuda"]
            peak = max(peak, changing + frozen + streamed)
        staging = BUCKET_BYTES + value * shape.largest_layer if topology.rollout.weight_route.collective else 0
        # Loading, publishing and the export pass through rank 0 a few layers at a time, at worst in fp32.
        piece = min(4 * shape.parameters, BUCKET_BYTES + 4 * max(shape.largest_layer, shape.outside_layers))
        offloads = training.offload_optimizer and training.optimizer == "adamw"
        host: dict[str, float] = {
            "optimiser": 8 * shape.trained * offloads * training.ranks / (training.shard_ranks or training.ranks),
            # One may still be on its way when the next is made.
            "versions": 2 * _version_bytes(shape, bool(student.lora), value) * topology.has_rollout,
            "in transit": 3 * piece,
        }
        waits = topology.placement == "turns"
        return Need(FRAGMENTATION * peak + staging, waits * (changing + frozen), waits * (2 * changing + frozen), host)

    def _serving(self, topology: Topology, role: Role) -> Need:
        assert role.engine
        student, can, value = topology.student, role.engine.capabilities, role.engine.value_bytes
        engines: list[tuple[ModelConfig, LoraConfig | None, int]] = []
        updates = 1 + topology.overlaps * topology.training.max_lag  # whose samples may be under way at once
        for teachers in role.models:
            # An adapter that may change its base has a copy of its own, and the plain ones share another.
            alone = sum(map(self._is_alone, teachers.values())) if len(teachers) > 1 and can.applies_any_adapter else 0
            requests = sum(self._demand.questions[n] + updates * self._demand.warming[n] for n in teachers)
            engines += [(next(iter(teachers.values())).source, None, requests)] * (alone + (alone < len(teachers)))
        asked = updates * self._demand.sampled + self._demand.evaluated  # Any one replica may get them all.
        weights, working = [], []
        for source, adapter, most in engines or [(student, student.lora, asked)]:
            shape = self._shape(module := self.outline(source, adapter))
            weights.append(self._weights(module, source.quantize, value) / role.gpus)
            unpacked = value * self._unpacked(module) if source.quantize else 0
            own = backend_of(role.engine).working_bytes(shape, self._demand.sample_tokens, most)
            working.append(own + unpacked + value * self._tower(source, module, self._demand.image).passing)
        if topology.placement == "apart" or not can.takes_turns:
            return Need(sum(weights) + sum(working))
        seats = 1 + can.prefetches
        tensors = sum(sorted(weights)[-seats:]) + max(working)  # One model works at a time.
        if topology.placement == "teacher_turns" and len(weights) <= seats:
            return Need(tensors)
        # Only the weights that have changed are copied back to the host.
        changed = 0 if role.models else _version_bytes(shape, bool(student.lora), value) / role.gpus
        return Need(tensors, sum(weights), sum(weights) + changed)


def _version_bytes(shape: Shape, is_adapter: bool, value_bytes: int) -> int:
    return 4 * shape.trained if is_adapter else value_bytes * shape.parameters


def _is_alone(teacher: TeacherConfig) -> bool:
    """An adapter whose weights are not in a folder here is judged by its config."""
    if teacher.adapter and holds_weights(teacher.adapter):
        return bool(lora.unusual(teacher.adapter))
    return bool(teacher.adapter and lora.odd_option(teacher.adapter, teacher.adapter_revision))

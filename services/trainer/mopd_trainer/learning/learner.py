"""One update: the gradient of a whole batch and an optimiser step, or in PPO several."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from mopd.base.errors import Interrupted, RunError
from mopd.base.order import derive_seed
from mopd.base.system import reusing_memory
from mopd.config import TrainingConfig
from mopd.config.phase import Phase
from mopd.models import batching, cores, flops
from mopd.models.packed import packing
from mopd.samples.encoding import read_ahead
from mopd.samples.prompt import Prompt
from mopd.samples.sample import Outline, Outlines
from mopd_trainer.learning import critic
from mopd_trainer.learning.collate import collate, per_token
from mopd_trainer.learning.head import Head
from mopd_trainer.learning.optimizer import make_optimizer, step_scaled
from mopd_trainer.learning.routing import for_a_pass
from mopd_trainer.learning.schedule import learning_rate
from mopd_trainer.learning.sharding import local
from mopd_trainer.learning.student import Student
from mopd_trainer.learning.weighting import Weighted, weigh
from mopd_trainer.objectives.tokens import Tokens

# Takes a micro-batch with its active tokens and their hidden states, and adds to sums by figure, each with an entry for
# every domain. It returns what to differentiate, if anything.
Pass = Callable[[list[Weighted], Tokens, Tensor, dict[str, Tensor]], Tensor | None]
OF_OWN_SAMPLES = ("reverse_kl", "logprob_mismatch")  # These figures mean nothing on a teacher's answers.


class DivergedError(RunError):
    """The weights are no longer finite, and must be neither published nor saved."""


@dataclass(frozen=True)
class Step:
    loss: float
    grad_norm: float
    learning_rate: float
    skipped: str | None  # why the weights did not change
    domain_weights: dict[str, float]
    sums: dict[str, dict[str, float]]  # by figure and domain, over the active tokens
    weight_growth: float  # the norm of the trained weights after the update, over that before it
    flops: float  # the operations of the update's passes, without activation checkpointing's recomputation
    peak_flops: float  # the operations that all the ranks' devices can do in a second
    warms_up: bool  # whether the samples were the teachers' answers
    routing: dict[str, Any] = field(default_factory=dict)  # the figures of a mixture of experts


class Learner:
    def __init__(
        self,
        student: Student,
        training: TrainingConfig,
        phases: Sequence[Phase],
        shares: Mapping[str, float],
        temperature: float,
        seed: int,
        stop: threading.Event,
    ) -> None:
        """`phases` are the run's own and any warm-up. `shares` has every domain's target share of the loss."""
        self.student, self._training, self._shares, self._seed, self._stop = student, training, shares, seed, stop
        self._mesh, self._ranks = student.mesh, student.mesh.ranks
        self._heads = {p.is_warmup: Head(p, student, temperature, training.micro_batch_tokens) for p in phases}
        self._costs = flops.Costs.of(student.model.architecture)
        self._flops = 0.0  # of this update's passes, on all ranks
        self._peak = cores.teams(self._ranks.count) * flops.peak_rate(self._ranks.device, student.compute)
        is_fixed = "micro_batch_tokens" in training.model_fields_set or self._ranks.count > 1
        self._domains = list(shares)
        self._pass_tokens = student.model.pass_tokens(training.micro_batch_tokens, is_fixed)
        self.optimizer = make_optimizer(training, student.parameters)
        self._size = 0.0  # the norm of the weights after the last update
        self.before_change: Callable[[], object] = lambda: None  # called before an update first changes the weights

    @cores.working()
    def step(self, update: int, groups: Sequence[Outlines]) -> Step:
        """Trains on the whole batch, which every rank holds. If it is interrupted, the weights are unchanged."""
        head = self._heads[warms_up := update <= self._training.teacher_warmup]
        ppo, rate = head.phase.needs.value_head, learning_rate(self._training, update)
        samples, domain_weights = weigh(head.phase, self._shares, groups, self._ranks)
        # Seed by update, so that a checkpoint need not store the state of the model's random numbers.
        torch.manual_seed(derive_seed(self._seed, update, self._ranks.rank))
        parts, epochs, before, self._flops = [samples], 1, dict[str, float](), 0.0
        self.student.routing.clear()
        routing = None
        if ppo and samples:
            values, before = self._appraise(head, samples)
            routing = self.student.routing.figures()  # Later passes read the samples again, with other weights.
            samples = critic.with_advantages(ppo, samples, values)
            parts, epochs = critic.minibatches(ppo, samples, derive_seed(self._seed, update)), ppo.epochs
        size = self._size or self._weight_norm()
        steps: list[tuple[float, dict[str, float]]] = []
        head.batch = [item.sample for item in samples]
        for part in parts:
            steps.append(self._descend(head, part, rate, may_stop=not any(math.isfinite(norm) for norm, _ in steps)))
        head.batch = ()
        self._size = self._weight_norm()
        if not math.isfinite(self._size):
            raise DivergedError(
                f"the run has diverged: update {update} left weights that are not finite. Start again with a lower "
                f"training.learning_rate than {self._training.learning_rate:g}"
            )
        sums: dict[str, dict[str, float]] = defaultdict(dict)
        for key in steps[0][1]:
            figure, _, domain = key.partition("/")
            sums[figure][domain] = before.get(key, sum(totals[key] for _, totals in steps) / epochs)
        for figure in OF_OWN_SAMPLES if warms_up else ():
            sums.pop(figure, None)
        norms = [norm for norm, _ in steps]
        skipped = (
            "no_active_tokens" if not samples else None if any(map(math.isfinite, norms)) else "gradient_not_finite"
        )
        loss = sum(sums.pop("loss", {}).values()) * epochs / len(parts)
        growth = self._size / size if size else 1.0
        norm = sum(norms) / len(norms)
        routing = routing or self.student.routing.figures()
        return Step(loss, norm, rate, skipped, domain_weights, sums, growth, self._flops, self._peak, warms_up, routing)

    @cores.working()
    @torch.no_grad()
    def losses(self, samples: Sequence[Outline]) -> list[float]:
        """Each sample's cross-entropy, summed over its active tokens. Every rank holds the samples."""
        device, places = self._ranks.device, {sample: place for place, sample in enumerate(samples)}
        head, totals = self._heads[False], torch.zeros(len(samples), device=device)

        def read(batch: list[Weighted], tokens: Tokens, states: Tensor, _sums: dict[str, Tensor]) -> None:
            owners = per_token(batch, [places[item.sample] for item in batch], device).long()
            for chunk in self.student.chunks(len(states)):  # An idle rank repeats a sample with no weight.
                totals.index_add_(0, owners[chunk], -head.chosen(states[chunk], tokens[chunk]) * batch[0].token_weight)

        self._each_micro_batch([Weighted(sample, 1.0, 0.0) for sample in samples], read)
        return self._ranks.total(totals.cpu()).tolist() if samples else []

    def _descend(
        self, head: Head, samples: list[Weighted], rate: float, may_stop: bool
    ) -> tuple[float, dict[str, float]]:
        """One optimiser step, unless the gradient is not finite. Returns its norm, and the figures."""
        parameters = self.student.parameters
        limit = min(self._training.max_grad_norm or math.inf, head.phase.needs.max_grad_norm)
        for parameter in parameters:
            # Gradients are allocated once, so that they do not fragment the activations' memory. A parameter that no
            # token reaches gets zeros, and so still takes its optimiser step.
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        try:
            totals = self._each_micro_batch(samples, partial(self._loss, head), may_stop)
            gradients = [local(parameter.grad) for parameter in parameters if parameter.grad is not None]
            norm = self._norm(gradients)
            if samples and math.isfinite(norm):
                self.optimizer.param_groups[0]["lr"] = rate
                if may_stop:
                    self.before_change()
                step_scaled(self.optimizer, gradients, min(1.0, limit / norm) if norm else 1.0)
        finally:
            self.optimizer.zero_grad(set_to_none=False)
        return norm, totals

    @torch.no_grad()
    def _appraise(self, head: Head, samples: list[Weighted]) -> tuple[Tensor, dict[str, float]]:
        """Before PPO's first step: each active token's value, and the gap between sampler and trainer."""
        counts = [item.sample.active_tokens for item in samples]
        values = torch.zeros(sum(counts))
        places = dict(zip((item.sample for item in samples), values.split(counts), strict=True))

        def read(batch: list[Weighted], tokens: Tokens, states: Tensor, sums: dict[str, Tensor]) -> None:
            found = self.student.values(states).cpu().split([item.sample.active_tokens for item in batch])
            for item, part in zip(batch, found, strict=True):
                # An idle rank repeats another rank's sample with no weight.
                if item.token_weight and self._mesh.sequence_rank == 0:
                    places[item.sample].copy_(part)
            domains = self._domains_of(batch)
            for chunk in self.student.chunks(len(states)):
                gaps = (head.chosen(states[chunk], tokens[chunk]) - tokens.sampler[chunk]).abs()
                sums["logprob_mismatch"].index_add_(0, domains[chunk], gaps)

        figures = self._each_micro_batch(samples, read)
        return self._ranks.total(values), figures

    @reusing_memory()
    def _each_micro_batch(self, samples: list[Weighted], work: Pass, may_stop: bool = True) -> dict[str, float]:
        """Divides the samples among the ranks. Returns the figures that the work adds up, as `figure/domain`."""
        batches, forward_flops = self._plan(samples)
        # A backward pass costs one forward pass for the activations' gradients, and one for the weights'.
        self._flops += forward_flops * (1 if not torch.is_grad_enabled() else 2 if self.student.adapter else 3)
        zeros = partial(torch.zeros, len(self._domains), device=self._ranks.device)
        sums: dict[str, Tensor] = defaultdict(zeros)
        with self.student.unchanging():
            for number, (batch, following) in enumerate(pairwise([*batches, []]), 1):
                if any(self._ranks.gather(may_stop and self._stop.is_set())):
                    raise Interrupted("stopped by a signal")
                self.student.before_pass(is_last=number == len(batches))
                read_ahead(item.sample for item in following)
                # The ranks gather each layer together, so one with nothing left makes a pass of no weight.
                own = batch or [replace(min(samples, key=_length), token_weight=0.0)]
                self._pass(own, work, sums if batch else defaultdict(zeros))
                self.student.routing.finish(counts=bool(batch))
        figures = {name: zip(self._domains, values.tolist(), strict=True) for name, values in sums.items()}
        return self._ranks.add(
            {f"{name}/{domain}": value for name, pairs in figures.items() for domain, value in pairs}
        )

    def _pass(self, batch: list[Weighted], work: Pass, sums: dict[str, Tensor]) -> None:
        tokens, active = collate(batch, self._ranks.device)
        self.student.run(
            lambda: work(batch, tokens, self.student.response_states([i.sample for i in batch])[active], sums)
        )

    def _plan(self, samples: list[Weighted]) -> tuple[list[list[Weighted]], float]:
        """This rank's micro-batches, padded to the most that any rank has, and all ranks' forward operations."""
        shares = self._divide(samples)
        share, budget = shares[self._mesh.data_rank], self._pass_tokens * self._mesh.sequence_ranks
        own = self.student.model.micro_batches(share, _tokens, budget)
        if len(shares) > 1 and self.student.model.packs:  # Unless shared prefixes save more, fill every pass.
            own = min(own, batching.filled(share, _length, budget), key=len)
        costed = [(self._forward_flops(batch), batch) for batch in own]
        if len(shares) > 1:  # The ranks wait for each other, so pair passes of like cost.
            costed.sort(key=itemgetter(0), reverse=True)
        plans = self._ranks.gather([len(own), sum(cost for cost, _ in costed)])[:: self._mesh.sequence_ranks]
        idle = max(length for length, _ in plans) - len(own)
        return [batch for _, batch in costed] + [[]] * idle, sum(cost for _, cost in plans)

    def _divide(self, samples: list[Weighted]) -> list[list[Weighted]]:
        """A prompt's samples go to one rank, which reads it once, if there are enough prompts to balance the ranks."""
        by_prompt = defaultdict(list)
        for item in samples:
            by_prompt[item.sample.origin].append(item)
        whole = self.student.model.packs and len(by_prompt) >= 4 * self._mesh.data_ranks
        units = list(by_prompt.values()) if whole else [[item] for item in samples]
        shares = batching.balanced(units, lambda unit: sum(map(_length, unit)), self._mesh.data_ranks)
        return [[item for unit in share for item in unit] for share in shares]

    def _loss(
        self, head: Head, batch: list[Weighted], tokens: Tokens, states: Tensor, sums: dict[str, Tensor]
    ) -> Tensor:
        """Adds to the head's gradient, and returns a number whose gradient in the backbone is the loss's."""
        device, domains = self._ranks.device, self._domains_of(batch)
        weights = per_token(batch, [item.token_weight for item in batch], device)
        if any(weight is not None for weight in head.phase.own_reward_weights.values()):
            of_rewards = [head.phase.task_reward_weight(item.sample.domain) for item in batch]
            tokens = replace(tokens, reward_weight=per_token(batch, of_rewards, device))
        # The head goes forward and backward a chunk at a time, so a long sample's logits never exist at once.
        gradient = torch.zeros_like(states)
        for chunk in self.student.chunks(len(states), head.room):
            gradient[chunk], figures = head.backward(states[chunk], tokens[chunk], weights[chunk])
            for name, values in figures.items():
                sums[name].index_add_(0, domains[chunk], values)
        return (states * gradient).sum()

    def _forward_flops(self, batch: list[Weighted]) -> float:
        read = [replace(tokens, ids=tokens.ids[:-1]) for tokens in map(_tokens, batch)]
        positions = packing.unshared(read) if self.student.model.packs else (range(len(tokens)) for tokens in read)
        return self._costs.forward(positions, sum(item.sample.active_tokens for item in batch))

    def _domains_of(self, batch: list[Weighted]) -> Tensor:
        """The index of each active token's domain."""
        return per_token(batch, [self._domains.index(i.sample.domain) for i in batch], self._ranks.device).long()

    def _weight_norm(self) -> float:
        return self._norm([local(parameter.detach()) for parameter in self.student.parameters])

    def _norm(self, slices: list[Tensor]) -> float:
        return math.hypot(*self._ranks.gather(float(torch.nn.utils.get_total_norm(slices)))[: self._mesh.shard_ranks])


def _tokens(item: Weighted) -> Prompt:
    sample = for_a_pass(item.sample)
    return sample.prompt.followed_by(sample.response)


def _length(item: Weighted) -> int:
    return item.sample.length

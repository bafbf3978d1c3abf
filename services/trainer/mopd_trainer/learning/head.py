"""From a chunk of hidden states to each token's loss and figures, and back to the gradient of those states."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from mopd.config.phase import Phase
from mopd.models import fast_paths, stops
from mopd.models.kernels import compiled
from mopd.samples.sample import Outline
from mopd.scorers import alignment, extrapolation
from mopd.scorers.collected import Collected
from mopd_trainer.learning import shortlist
from mopd_trainer.learning.student import Student
from mopd_trainer.objectives import loss_of, task_reward
from mopd_trainer.objectives.tokens import Tokens, entropy

NAME = "fused_loss"
TRIAL_ROWS = 4

Figures = Callable[[Tensor, Tokens], dict[str, Tensor]]


class Head:
    def __init__(self, phase: Phase, student: Student, temperature: float, micro_batch_tokens: int) -> None:
        self.phase, self._student = phase, student
        # These are read once, here, so that the compiler does not have to trace the phase's properties.
        self._objective, self._needs, self._is_scored = phase.objective, phase.needs, bool(phase.teaching.routes)
        self._loss = loss_of(phase.objective)
        self._temperature = temperature if phase.needs.samples else 1.0
        self._stops = student.tokenizer.stop_action if phase.needs.samples else ()
        self._collected = Collected(phase) if phase.objective.is_own else None
        self.batch: Sequence[Outline] = ()  # the whole update's, which may have signals that a chunk lacks
        self._figures: Figures = self._plain_figures
        self._is_fused, self.room = False, 1
        # A user's own loss is not compiled: it may do anything, and may refuse the trial's made-up tokens.
        if fast_paths.wanted(NAME, student.model.device) and not self._needs.user_loss:
            # Fused, the softmax, the loss and the entropy read the logits, and store no float32 copy of them.
            fused = compiled.Program(NAME, self._plain_figures)
            # The compiler tunes its kernels for the first sizes that it sees.
            rows = min(next(student.model.chunks(1)).stop, micro_batch_tokens)
            fast, plain = (partial(self._trial, each, rows) for each in (fused, self._figures))
            if fast_paths.proves(NAME, fast, plain, student.compute):
                self._figures, self._is_fused = fused, True
        elif student.model.suits_cpu and not phase.objective.is_own and shortlist.serves(phase.needs):
            fast, plain = (partial(self._trial, each, TRIAL_ROWS) for each in (self._short_figures, self._figures))
            if fast_paths.proves(shortlist.NAME, fast, plain, student.compute):
                # Larger chunks add to the head's gradient less often.
                self._figures, self.room = self._short_figures, 8 // student.compute.itemsize

    def chosen(self, states: Tensor, tokens: Tokens) -> Tensor:
        """The log-probability of each of the tokens [T]."""
        with self._student.precision():
            logprobs = self._student.model.logprobs(states, self._temperature)
        return stops.gather(logprobs, tokens.ids[:, None], self._stops).squeeze(1)

    def backward(self, states: Tensor, tokens: Tokens, weights: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Adds to the head's gradient. Returns the gradient of the states, and each token's figures."""
        states = states.detach().requires_grad_()
        with self._student.precision():
            logits = self._student.model.logits(states)
        if self._needs.value_head:
            tokens = replace(tokens, values=self._student.values(states))
        if self._collected:
            figures = self._plain_figures(logits, tokens, self._collected)
            if self._is_fused:  # A loss that compiles as one graph reads the same things in every call.
                self._collected = None
        else:
            figures = self._figures(logits, tokens)
        del logits
        figures["loss"] = figures["loss"] * weights
        figures["loss"].sum().backward()
        assert states.grad is not None
        return states.grad, {name: values.detach() for name, values in figures.items()}

    def _normalise(self, logits: Tensor) -> Tensor:
        return stops.pooled(self._student.model.normalise(logits, self._temperature), self._stops)

    def _plain_figures(self, logits: Tensor, tokens: Tokens, collected: Collected | None = None) -> dict[str, Tensor]:
        logprobs = self._normalise(logits)
        if self._stops:
            tokens = replace(tokens, ids=tokens.ids.masked_fill(stops.is_stop(tokens.ids, self._stops), self._stops[0]))
        return self._figures_of(logprobs, tokens, collected)

    def _short_figures(self, logits: Tensor, tokens: Tokens) -> dict[str, Tensor]:
        short = shortlist.shortlist(logits, tokens, self._stops, self._temperature, self._student.model.tempered)
        return self._figures_of(short.logprobs, short.tokens) | {"entropy": short.entropy}

    def _figures_of(self, logprobs: Tensor, tokens: Tokens, collected: Collected | None = None) -> dict[str, Tensor]:
        own = self._loss(self._objective, logprobs, collected.only(tokens, self.batch) if collected else tokens)
        losses, figures = task_reward.mixed(self._needs, logprobs, tokens, own)
        logprobs = logprobs.detach()
        if "entropy" not in figures:
            figures["entropy"] = entropy(logprobs)
        if self._needs.samples:
            figures["logprob_mismatch"] = (tokens.chosen(logprobs) - tokens.sampler).abs()
        if self._is_scored:
            added = tokens.signal(extrapolation.SIGNAL) + tokens.signal(alignment.EXCESS)
            figures["reverse_kl"] = tokens.sampler - tokens.teacher + added
        return {**{name: values.detach() for name, values in figures.items()}, "loss": losses}

    @torch.enable_grad()
    def _trial(self, figures_of: Figures, rows: int) -> list[Tensor]:
        """The figures and the gradient for a chunk of tokens, whose sampler and teacher are close to the student."""
        model, random = self._student.model, torch.Generator().manual_seed(0)
        width = self._student.module.get_output_embeddings().weight.shape[0]
        logits = 3 * torch.randn(rows, width, generator=random).to(model.device, self._student.compute)
        scores, ids = self._normalise(logits).topk(min(model.vocabulary, 5))
        sampler, teacher = scores - 0.1 * torch.rand(2, *scores.shape, generator=random).to(model.device)
        chosen = ids[:, 1].clone(), sampler[:, 1].clone(), teacher[:, 1].clone()
        advantages, returns, values = torch.randn(3, len(logits), generator=random).to(model.device)
        tokens = Tokens(*chosen, ids, sampler, teacher, advantages, returns, values)
        figures = figures_of(logits.requires_grad_(), tokens)
        return [*figures.values(), *torch.autograd.grad(figures["loss"].sum(), logits)]

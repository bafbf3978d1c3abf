"""PPO as a library: one model, one optimiser, and no services. The interface follows Artifex's PPOTrainer.

For example:

    model = WithValueHead(language_model)  # or any module that gives logits [B, L, V] and values [B, L]
    trainer = PPOTrainer(model, torch.optim.AdamW(model.parameters(), 1e-6), PPOConfig())
    advantages, returns = trainer.compute_gae(rewards, values[:, :-1], dones, response_mask[:, 1:])
    loss, terms = trainer.train_step(RolloutBatch(sequences, response_mask, old_log_probs, returns, advantages, dones))
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor, nn

from mopd.config import PpoConfig
from mopd_trainer.objectives import ppo
from mopd_trainer.objectives.tokens import Tokens


@dataclass(frozen=True)
class PPOConfig:
    gamma: float = 0.99
    gae_lambda: float = 0.95
    clip_param: float = 0.2
    vf_coeff: float = 0.5
    entropy_coeff: float = 0.01
    max_grad_norm: float = 0.5

    def __post_init__(self) -> None:
        self.objective()

    def objective(self) -> PpoConfig:
        """The same settings as the service takes them. Raises ValueError for one that is out of range."""
        return PpoConfig(**vars(self))


@dataclass(frozen=True)
class RolloutBatch:
    """Entry t of a [B, L-1] field is about the token `sequences[:, t + 1]`."""

    sequences: Tensor  # [B, L] token ids, with any padding on the right
    response_mask: Tensor  # [B, L], 1 on the tokens that the model generated
    old_log_probs: Tensor  # [B, L-1]
    returns: Tensor  # [B, L-1]
    advantages: Tensor  # [B, L-1]
    dones: Tensor  # [B, L-1]

    @classmethod
    def from_mapping(cls, batch: Mapping[str, Any]) -> "RolloutBatch":
        names = [field.name for field in fields(cls)]
        if missing := [name for name in names if name not in batch]:
            raise ValueError(f"the batch lacks {', '.join(missing)}")
        return cls(**{name: batch[name] for name in names})

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, Tensor):
                raise ValueError(f"{name} must be a tensor, not {type(value).__name__}")
        if self.sequences.ndim != 2 or self.sequences.shape[1] < 2 or self.sequences.is_floating_point():
            raise ValueError(f"sequences must be token ids [B, L] with L >= 2, not {list(self.sequences.shape)}")
        rows, length = self.sequences.shape
        for name, value in vars(self).items():
            form, shape = ("L", length) if name in ("sequences", "response_mask") else ("L-1", length - 1)
            if value.shape != (rows, shape):
                raise ValueError(f"{name} must be [B, {form}] = [{rows}, {shape}], not {list(value.shape)}")
        if not ((self.response_mask == 0) | (self.response_mask == 1)).all():
            raise ValueError("response_mask must hold only 0 and 1")
        if not self.active.any():
            raise ValueError("response_mask selects no token after the first")
        for name in ("old_log_probs", "returns", "advantages"):
            if not getattr(self, name)[self.active].isfinite().all():
                raise ValueError(f"{name} is not finite on a response token")

    @property
    def active(self) -> Tensor:
        """[B, L-1]"""
        return self.response_mask[:, 1:].bool()


class WithValueHead(nn.Module):
    """Gives a causal model of transformers the outputs that PPOTrainer needs."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.value_head = value_head(model).to(model.device, model.dtype)

    def forward(self, sequences: Tensor) -> dict[str, Tensor]:
        output = self.model(input_ids=sequences, output_hidden_states=True, use_cache=False)
        return {"logits": output.logits, "values": self.value_head(output.hidden_states[-1]).squeeze(-1)}


class PPOTrainer:
    """`model(sequences)` gives `logits` [B, L, V] and `values` [B, L]: as a mapping, as attributes, or as a pair."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer, config: PPOConfig | None = None) -> None:
        self.model, self.optimizer, self.config = model, optimizer, config or PPOConfig()

    def compute_gae(
        self, rewards: Tensor, values: Tensor, dones: Tensor, mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Advantages and returns. All are [B, L-1]; positions outside `mask` are skipped."""
        mask = torch.ones_like(values) if mask is None else mask
        for name, value in (("rewards", rewards), ("dones", dones), ("mask", mask)):
            if values.ndim != 2 or value.shape != values.shape:
                raise ValueError(
                    f"{name} is {list(value.shape)} and values {list(values.shape)}; both must be [B, L-1]"
                )
        return ppo.gae(rewards, values, dones, mask, self.config.gamma, self.config.gae_lambda)

    def train_step(self, batch: RolloutBatch | Mapping[str, Any]) -> tuple[Tensor, dict[str, float]]:
        """One optimiser step. Returns the loss, and `policy_loss`, `value_loss`, `entropy` and `total_loss`."""
        batch = batch if isinstance(batch, RolloutBatch) else RolloutBatch.from_mapping(batch)
        logits, values = self._forward(batch.sequences)
        active = batch.active
        tokens = Tokens.of(
            ids=batch.sequences[:, 1:][active].long(),
            sampler=batch.old_log_probs[active].detach(),
            task_advantage=ppo.normalised(batch.advantages[active].detach().float()),
            returns=batch.returns[active].detach(),
            values=values[:, :-1][active].float(),
        )
        losses, figures = ppo.loss(self.config.objective(), logits[:, :-1][active].float().log_softmax(-1), tokens)
        loss = losses.mean()
        self.optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), self.config.max_grad_norm, error_if_nonfinite=True)
        self.optimizer.step()
        terms = {name: figures[name].mean().item() for name in ("policy_loss", "value_loss", "entropy")}
        return loss.detach(), {**terms, "total_loss": loss.item()}

    def _forward(self, sequences: Tensor) -> tuple[Tensor, Tensor]:
        output = self.model(sequences)
        if isinstance(output, Mapping):
            logits, values = output.get("logits"), output.get("values")
        else:
            logits, values = (output.logits, output.values) if hasattr(output, "logits") else output
        if not (isinstance(logits, Tensor) and isinstance(values, Tensor)):
            raise ValueError("the model must give `logits` and `values`; wrap a language model in WithValueHead")
        values = values.squeeze(-1) if values.ndim == 3 else values
        if logits.shape[:-1] != sequences.shape or values.shape != sequences.shape:
            shapes = f"{list(logits.shape)} and {list(values.shape)}"
            raise ValueError(f"the model's logits and values must be [B, L, V] and [B, L], not {shapes}")
        return logits, values


def value_head(model: Any) -> nn.Linear:
    """It starts at zero, so that the first advantages are the rewards and not noise."""
    head = nn.Linear(model.config.get_text_config(decoder=True).hidden_size, 1)
    nn.init.zeros_(head.weight)
    nn.init.zeros_(head.bias)
    return head

"""The user's own loss, called as any other is."""

import re

from torch import Tensor

from mopd.base.errors import InputError
from mopd.config import CustomConfig
from mopd.scorers.collected import NotCollectedError
from mopd.tasks import user_code
from mopd_trainer.objectives.tokens import Loss, Tokens

# The keys of a row of metrics that are not a loss's to give.
TAKEN = frozenset(
    "update loss grad_norm learning_rate skipped reward equal_reward_groups max_lag mean_lag truncated samples tokens "  # noqa: SIM905
    "mixed_versions stage_seconds seconds seconds_by_phase domains weight metrics reverse_kl logprob_mismatch "
    "teacher_warmup turn_seconds route_mismatch expert_balance expert_layers".split()
)


def loss(config: CustomConfig, logprobs: Tensor, tokens: Tokens) -> Loss:
    def wrong(cause: str) -> InputError:
        return InputError(f"objective.loss: {config.loss} {cause}")

    def per_token(value: object, what: str) -> Tensor:
        if isinstance(value, Tensor) and value.shape == logprobs.shape[:1]:
            return value.to(logprobs)
        found = f"of shape {list(value.shape)}" if isinstance(value, Tensor) else f"of type {type(value).__name__}"
        raise wrong(f"returned {what} {found}, not a tensor [{len(logprobs)}] with a value for each token")

    try:
        result = user_code.load(config.loss)(config, logprobs, tokens)
    except NotCollectedError:
        raise
    except Exception as error:
        raise wrong(str(user_code.describe_failure(error))) from error
    has_figures = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
    losses, figures = result if has_figures else (result, {})
    if not (losses := per_token(losses, "a loss")).requires_grad:
        raise wrong("returned a loss that does not depend on `logprobs`")
    if odd := [name for name in figures if name in TAKEN or not re.fullmatch(r"\w+", str(name), re.ASCII)]:
        raise wrong(f"cannot call a figure {odd[0]!r}; use letters, digits and _, and no name that the metrics have")
    return losses, {str(name): per_token(value, f"the figure {name}") for name, value in figures.items()}

"""A mixture of experts in training: replays the sampler's routes, and counts where the tokens go."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mopd.base.arrays import Array
from mopd.models.batch import Batch
from mopd.models.mixtures.routers import Routers
from mopd.samples.prompt import Prompt
from mopd.samples.sample import Outline, Sample
from mopd_trainer.ranks import Ranks


@dataclass(frozen=True, eq=False)
class RoutedPrompt(Prompt):
    """A token's state depends on its experts, so two samples share a prefix only as far as their routes agree."""

    # A hash of each token's experts, for the response that follows too.
    marks: Array = field(kw_only=True)

    @property
    def sort_key(self) -> tuple[bytes, bytes]:
        return self.key, np.stack([self.ids.astype(np.int64), self.marks[: len(self)]], 1).tobytes()

    def shared_with(self, other: Prompt) -> int:
        length = super().shared_with(other)
        if not length or not isinstance(other, RoutedPrompt):
            return 0
        differences = np.flatnonzero(self.marks[:length] != other.marks[:length])
        return int(differences[0]) if len(differences) else length


def for_a_pass(outline: Outline) -> Sample:
    """The sample with what a pass reads of it: its tokens, and any routes."""
    sample = outline.read(only=["routes"])
    if sample.routes is None:
        return sample
    rows = sample.routes.reshape(len(sample.routes), -1)
    factors = np.random.default_rng(0).integers(2**63, size=rows.shape[1])
    marks = np.append(np.einsum("tk,k->t", rows, factors), 0)  # The last token is never read.
    prompt = sample.prompt
    return replace(sample, prompt=RoutedPrompt(prompt.ids, prompt.key + b"routes", prompt.images, marks=marks))


class Routing:
    def __init__(self, routers: Routers, ranks: Ranks) -> None:
        self._routers, self._ranks = routers, ranks
        # At each place of the last pass: how many samples have a token there, and how many of those have routes.
        self._tokens = torch.zeros(0, 2, dtype=torch.long)
        self.clear()

    def clear(self) -> None:
        watched, device = self._routers.watched, self._ranks.device
        # A last entry takes the experts that have no weights, which some families have.
        self._loads = [torch.zeros(router.experts + 1, dtype=torch.long, device=device) for router in watched]
        # Of the replayed tokens: those whose experts differ in each layer, those that do in any, and all.
        self._differences = torch.zeros(len(watched) + 2, dtype=torch.long, device=device)

    def prepare(self, samples: Sequence[Sample], batch: Batch, own: Callable[[Tensor], Tensor] | None) -> None:
        """Gives the routers these samples' routes. `own` picks this rank's rows of a pass that is split."""
        if not self._routers.watched:
            return
        tokens, given = np.zeros((batch.ids.numel(), 2), np.int64), None
        for sample, places in zip(samples, batch.places, strict=True):
            tokens[places] += 1, sample.routes is not None
            if sample.routes is not None:
                given = np.zeros((len(tokens), *sample.routes.shape[1:]), np.int16) if given is None else given
                given[places] = sample.routes.astype(np.int16) + 1

        def sent(rows: Array) -> Tensor:
            return (own(torch.from_numpy(rows)) if own else torch.from_numpy(rows)).to(self._ranks.device)

        self._tokens = sent(tokens)
        self._routers.give(None if given is None else [layer.contiguous() for layer in sent(given).unbind(1)])

    def finish(self, counts: bool) -> None:
        """Ends a pass, after its backward pass. If it `counts`, it is added to the figures."""
        if self._routers.watched and counts:
            self._count()
        self._routers.give(None)

    def figures(self) -> dict[str, Any]:
        """For an update's row of metrics, over all ranks' passes since `clear`. Every rank must call it."""
        if not self._routers.watched:
            return {}
        parts = [self._differences, *self._loads]
        differences, *loads = self._ranks.total(torch.cat(parts).cpu()).split(list(map(len, parts)))
        *by_layer, anywhere, replayed = differences.tolist()
        layers = {
            str(router.layer): {"balance": int(load[:-1].sum()) / router.experts / busiest}
            | ({"route_mismatch": differing / replayed} if replayed else {})
            for router, load, differing in zip(self._routers.watched, loads, by_layer, strict=True)
            if (busiest := int(load[:-1].max()))
        }
        if not layers:
            return {}
        figures = {"expert_balance": min(layer["balance"] for layer in layers.values()), "expert_layers": layers}
        return figures | ({"route_mismatch": anywhere / replayed} if replayed else {})

    def _count(self) -> None:
        """A shared prefix counts once for each sample, so packing does not change the figures."""
        tokens, replayed = self._tokens.unbind(1)
        anywhere = torch.zeros_like(tokens, dtype=torch.bool)
        for place, (router, load) in enumerate(zip(self._routers.watched, self._loads, strict=True)):
            if router.used is None or router.own is None or len(router.used) != len(tokens):
                continue
            chosen = router.used.long().clamp(max=router.experts)
            load.index_add_(0, chosen.flatten(), tokens[:, None].expand_as(chosen).flatten())
            if router.own is not router.used:
                differs = (router.own.sort().values != router.used.sort().values).any(1)
                self._differences[place] += (differs * replayed).sum()
                anywhere |= differs
        self._differences[-2:] += torch.stack([(anywhere * replayed).sum(), replayed.sum()])

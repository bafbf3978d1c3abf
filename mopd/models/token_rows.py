"""The rows of the embedding and the head that a LoRA student trains, for tokens that its base never learnt.

Such tokens have nearly the same row, so no change to the layers can make the model prefer one of them. peft's own
trainable tokens would copy the whole head, and make a gradient of its size, for each chunk of positions. So a change to
each row is trained here, and is put in peft's format when it is exported.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mopd.hub import is_tied
from mopd.models.stored.stored_model import StoredModel

# In a model, the module that holds the changes to a table's rows. In a version, the tensor of their tokens' ids.
ROWS, IDS = "lora_rows", "token_ids"
# The distances within which a row is untrained, as shares of a typical row's distance from the mean. In SmolLM2-135M
# the end of a turn is 0.02 from another row. In its Instruct model it is 0.2, and ordinary tokens are above 0.4.
FROM_ANOTHER_ROW, FROM_MEAN_OR_ZERO = 0.05, 0.25
BLOCK = 4096  # the rows that are widened to float32 at once


@torch.no_grad()
def untrained_among(head: Tensor, tokens: Iterable[int]) -> list[int]:
    """The tokens whose row of the head is still another's, or is as a new row is made."""
    if not (ids := sorted(tokens)):
        return []
    rows, blocks = head[ids].float(), head.split(BLOCK)
    mean = sum(block.float().sum(0) for block in blocks) / len(head)
    typical = torch.cat([(block.float() - mean).norm(dim=1) for block in blocks]).median()
    distances = torch.cat([torch.cdist(rows, block.float()) for block in blocks], dim=1)
    distances[range(len(ids)), ids] = torch.inf
    is_blank = torch.minimum((rows - mean).norm(dim=1), rows.norm(dim=1)) < FROM_MEAN_OR_ZERO * typical
    is_copy = distances.amin(1) < FROM_ANOTHER_ROW * typical
    return [token for token, untrained in zip(ids, (is_blank | is_copy).tolist(), strict=True) if untrained]


class _Changes(nn.Module):
    ids: Tensor

    def __init__(self, table: Tensor, tokens: Sequence[int]) -> None:
        super().__init__()
        # It is named as peft names an adapter's layers, so it is trained, published and checkpointed with those.
        self.default = nn.Embedding.from_pretrained(table.new_zeros(len(tokens), table.shape[1]), freeze=False)
        self.register_buffer("ids", torch.tensor(tokens, device=table.device), persistent=False)

    def embed(self, layer: nn.Module, inputs: tuple[Tensor], states: Tensor) -> Tensor:
        chosen = (inputs[0][..., None] == self.ids).to(states.dtype)
        changes = chosen @ self.default.weight.to(states.dtype) * getattr(layer, "embed_scale", 1)  # Gemma scales them.
        return states + changes.to(states.dtype)

    def score(self, _layer: nn.Module, inputs: tuple[Tensor], logits: Tensor) -> Tensor:
        changes = inputs[0] @ self.default.weight.to(inputs[0].dtype).T
        return logits.index_add(-1, self.ids, changes.to(logits.dtype))


def add_rows(module: Any, tokens: Sequence[int]) -> dict[str, list[int]]:
    """Makes these tokens' rows trainable. Returns peft's `trainable_token_indices` for them."""
    tables = _tables(module)
    changes = [_Changes(table.weight, tokens) for table in tables.values()]
    for table, part in zip(tables.values(), changes, strict=True):
        table.add_module(ROWS, part)
    module.get_input_embeddings().register_forward_hook(changes[0].embed)
    module.get_output_embeddings().register_forward_hook(changes[-1].score)
    return {path: list(tokens) for path in tables}


def tokens_of(indices: Mapping[str, Sequence[int]] | None) -> list[int]:
    """The tokens in what `add_rows` returned."""
    return list(next(iter((indices or {}).values()), ()))


def as_peft_stores_them(base: StoredModel, tokens: Sequence[int], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Replaces the changes among an adapter's tensors with the whole rows."""
    found = dict(tensors)
    for path in _tables(base.module) if tokens else ():
        rows = base[f"{path}.weight"][list(tokens)] + found.pop(_key(path))
        found[f"base_model.model.{path}.token_adapter.trainable_tokens_delta"] = rows
    return found


class ServedRows:
    """Writes each version's rows into an engine's own tables, so that it need not know the tokens when it starts."""

    def __init__(self, module: Any) -> None:
        self._tables = _tables(module)
        self._before: list[tuple[Tensor, Tensor, Tensor]] = []  # each table, the ids that were changed, and their rows
        self.written: dict[str, Tensor] = {}  # the tables that any version has changed

    @torch.no_grad()
    def take(self, version: dict[str, Tensor]) -> None:
        """Removes the rows from a version's tensors, and puts them in place of the last version's."""
        while self._before:
            weight, ids, rows = self._before.pop()
            weight[ids] = rows
        if (tokens := version.pop(IDS, None)) is not None:
            for path, table in self._tables.items():
                ids = tokens.to(table.weight.device, torch.long, copy=True)
                self.written[path] = table.weight
                self._before.append((table.weight, ids, rows := table.weight[ids]))
                table.weight[ids] = (rows + version.pop(_key(path)).to(rows.device)).to(rows.dtype)


def _tables(module: Any) -> dict[str, Any]:
    """The embedding, and the head unless it is tied to that, by path."""
    paths = {part: path for path, part in module.named_modules()}
    tables = [module.get_input_embeddings(), *([] if is_tied(module) else [module.get_output_embeddings()])]
    return {paths[table]: table for table in tables}


def _key(path: str) -> str:
    return f"base_model.model.{path}.{ROWS}.weight"

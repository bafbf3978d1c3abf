"""Puts images into a pass, in one way for every family.

The model's own `forward` runs on one image, up to its decoder. What it would hand to the decoder says what the image's
embeddings and positions are. A pass then has those in place of the image's tokens, and is otherwise one over text.
"""

import inspect
import io
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mopd.base.arrays import Array
from mopd.base.errors import InputError
from mopd.config import ModelConfig
from mopd.data.images import Image
from mopd.hub import skeleton
from mopd.models.architecture import Architecture
from mopd.models.batch import Batch
from mopd.models.overriding import detached
from mopd.samples.prompt import Prompt
from mopd.text.processor import Processor

KEPT_BYTES = 2**28  # of features, in host memory
# The names under which a model's own attention is told which tokens are an image's.
KINDS = ("token_type_ids", "mm_token_type_ids")
# Qwen3-VL's tower has further features for each token, which its decoder adds after each of its first layers.
DEEP, DEEP_PLACES = "deepstack_visual_embeds", "visual_pos_masks"
# Any other tensor that a decoder is given is a further way for an image to reach it, which a pass would lack.
CARRIED = {"inputs_embeds", "position_ids", "attention_mask", "cache_position", "input_ids", *KINDS, DEEP, DEEP_PLACES}
# Such ways that a decoder's signature shows, and that no model of its family does without.
INTO_LAYERS = ("deepstack_features", "cross_attention_states")
TRIAL_SIZES = ((112, 56), (56, 168))


class Part(NamedTuple):
    """The tokens of a sequence that a pass reads."""

    sequence: Prompt
    places: Array  # where each lies among the pass's B * L places
    start: int = 0  # the index of the first in the sequence


class _Seen(NamedTuple):
    features: Tensor  # [the image's tokens, 1 + the layers that take more, H]
    # [axes, tokens + 1]: how far each position is from its token's index. The last is for the text that follows.
    offsets: Array | None


class _Reached(Exception):
    """Ends a pass as it calls the decoder, with that call's arguments."""


class Vision:
    def __init__(self, architecture: Architecture, processor: Processor) -> None:
        self._module, self._architecture, self._processor = architecture.module, architecture, processor
        self.keeps = True  # It must be false while the tower is trained.
        self.adapter = ""  # A teacher's may change the tower.
        self._kept, self._held = OrderedDict[tuple[str, str], _Seen](), 0
        self._has_axes = False  # whether an image's positions are other than its tokens' indexes
        self._kinds: str | None = None  # one of `KINDS`, if the tokens of an image all attend to each other

    def show(self, batch: Batch, parts: Sequence[Part]) -> Batch:
        """Gives a batch the embeddings and positions of these parts' images."""
        shape, device = batch.ids.shape, batch.ids.device
        images = dict.fromkeys(image for part in parts for image, _ in self._tokens(part.sequence))
        seen = {image: self._see(image) for image in images}
        axes = max((len(one.offsets) for one in seen.values() if one.offsets is not None), default=0)
        firsts = dict(zip(seen, np.cumsum([0, *(len(one.features) for one in seen.values())]), strict=False))
        # For each place, its row among the features. A prefix that is shared gets the same one from each sequence.
        rows, offsets = np.full(shape.numel(), -1), np.zeros((axes, shape.numel()), np.int64)
        for sequence, places, start in parts:
            own_rows, own_offsets = np.full(len(sequence), -1), np.zeros((axes, len(sequence)), np.int64)
            for image, tokens in self._tokens(sequence):
                own_rows[tokens] = firsts[image] + np.arange(len(tokens))
                if (moves := seen[image].offsets) is not None:
                    own_offsets[:, tokens] += moves[:, : len(tokens)]
                    own_offsets[:, tokens[-1] + 1 :] += moves[:, -1:]
            read = slice(start, start + len(places))
            rows[places], offsets[:, places] = own_rows[read], own_offsets[:, read]
        embedded, found = self._module.get_input_embeddings()(batch.ids), torch.from_numpy(rows).to(device).view(shape)
        inputs = {"inputs_embeds": embedded}
        if seen:
            features = torch.cat([one.features.to(device, embedded.dtype) for one in seen.values()])[found[found >= 0]]
            inputs["inputs_embeds"] = embedded.index_put((found >= 0,), features[:, 0])
            if (deep := features[:, 1:]).shape[1]:
                inputs[DEEP] = deep.new_zeros(*shape, *deep.shape[1:]).index_put((found >= 0,), deep)
        if self._kinds and batch.attend is None:
            inputs[self._kinds] = (found >= 0).long()
        positions = batch.positions
        if axes:
            counted = torch.arange(shape[1], device=device) if positions is None else positions
            positions = counted + torch.from_numpy(offsets).to(device).view(axes, *shape)
        return replace(batch, positions=positions, inputs=inputs)

    def has_features(self, adapter: str, image: Image) -> bool:
        return (adapter, image.digest) in self._kept

    def shift(self, sequence: Prompt) -> int:
        """How far the position of a token that follows the images is from its index: Qwen's `rope_deltas`."""
        moves = (self._see(image).offsets for image, _ in self._tokens(sequence) if self._has_axes)
        return sum(int(offsets[-1, -1]) for offsets in moves if offsets is not None)

    def ahead(self, parts: Sequence[Part], count: int) -> Tensor | None:
        """How many later tokens each of a pass's `count` places attends to, if any does."""
        if not self._kinds:
            return None
        ahead = np.zeros(count, np.int64)
        for sequence, places, start in parts:
            ahead[places] = self.later(sequence)[start : start + len(places)]
        return torch.from_numpy(ahead).to(self._module.device)

    def later(self, sequence: Prompt) -> Array:
        """How many later tokens each token attends to. In Gemma 3, those of an image see all of it."""
        later = np.zeros(len(sequence), np.int64)
        for _, tokens in self._tokens(sequence) if self._kinds else ():
            for run in np.split(tokens, np.flatnonzero(np.diff(tokens) > 1) + 1):
                later[run] = run[-1] - run
        return later

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Around a change of the weights. The features are kept unless the tower's have changed."""
        before = self._fingerprint() if self._kept else None
        yield
        if before is not None and before != self._fingerprint():
            self._kept, self._held = OrderedDict(), 0

    def study(self) -> tuple[Prompt, Tensor]:
        """Runs plain transformers on two images between words. Returns that sequence, and its hidden states [L, H].

        It learns whether an image's tokens see each other. Raises ValueError for a model that `show` cannot serve.
        """
        images, mark = tuple(map(_noise, TRIAL_SIZES)), self._processor.placeholder
        inputs = self._inputs(f"1 {mark} 2 {mark} 3 4", images)
        sequence = Prompt(inputs["input_ids"][0].cpu().numpy().astype(np.int32), images=images)
        model, decoder = detached(self._module, self._architecture.decoder_path)
        given: dict[str, Any] = {}
        states: list[Tensor] = []

        def watched(**arguments: Any) -> Any:
            given.update(arguments)
            states.append((output := self._module.get_decoder()(**arguments))[0][0])
            return output

        decoder.forward = watched
        model(**inputs, use_cache=False)
        if others := sorted(name for name, value in given.items() if name not in CARRIED and _has_tensor(value)):
            raise ValueError(f"its decoder also takes {', '.join(others)}")
        masks = given.get("attention_mask")
        masks = masks.values() if isinstance(masks, dict) else [masks]
        later = [_later_keys(mask, len(sequence)) for mask in masks]
        if any(part.any() for part in later):
            self._kinds = next((name for name in KINDS if name in inputs), None)
            index = np.arange(len(sequence))
            if any((part != np.triu(index <= (index + self.later(sequence))[:, None], 1)).any() for part in later):
                raise ValueError("its attention is neither causal nor, in every layer, two-way within an image")
        return sequence, states[0]

    def _tokens(self, sequence: Prompt) -> Iterator[tuple[Image, Array]]:
        """Each image that the sequence has reached, with the indexes of its tokens."""
        left: Array = np.flatnonzero(sequence.ids == self._processor.token_id) if sequence.images else np.zeros(0)
        for image in sequence.images:
            if len(left):
                kept = self._kept.get((self.adapter, image.digest))
                own, left = np.split(left, [len(kept.features) if kept else self._processor.expansion(image).tokens])
                yield image, own

    def _see(self, image: Image) -> _Seen:
        if not self.keeps:
            return self._run_tower(image)
        if (key := (self.adapter, image.digest)) not in self._kept:
            with torch.no_grad():
                features, offsets = self._run_tower(image)
            self._kept[key], self._held = _Seen(features.cpu(), offsets), self._held + features.nbytes
        self._kept.move_to_end(key)
        while self._held > KEPT_BYTES and len(self._kept) > 1:
            self._held -= self._kept.popitem(last=False)[1].features.nbytes
        return self._kept[key]

    def _run_tower(self, image: Image) -> _Seen:
        """An image has a pass of its own, so that its features do not depend on what shares a batch."""
        inputs = self._inputs(f"{self._processor.placeholder} 1", [image])
        # A copy, since Qwen keeps `rope_deltas` on the model and would apply them to later passes.
        model, decoder = detached(self._module, self._architecture.decoder_path)
        decoder.forward = _stop
        try:
            model(**inputs, use_cache=False)
        except _Reached as reached:
            [given] = reached.args
        tokens = torch.from_numpy(np.flatnonzero(inputs["input_ids"].cpu().numpy() == self._processor.token_id))
        positions, offsets = given.get("position_ids"), None
        if positions is not None and positions.ndim == 3:
            self._has_axes, indexes = True, torch.cat([tokens, tokens[-1:] + 1])
            offsets = (positions.cpu()[:, 0, indexes] - indexes).numpy()
        return _Seen(torch.stack([given["inputs_embeds"][0, tokens], *(given.get(DEEP) or ())], 1), offsets)

    def _inputs(self, text: str, images: Sequence[Image]) -> dict[str, Tensor]:
        device = self._module.device
        return {name: value.to(device) for name, value in self._processor.inputs(text, images).items()}

    def _fingerprint(self) -> list[float]:
        return [torch.hash_tensor(parameter).item() for parameter in self._architecture.tower]


def deep_arguments(features: Tensor) -> dict[str, Any]:
    """What a decoder takes for a batch's `DEEP` [B, L, layers, H], which is zero where there is text."""
    return {
        DEEP: features.flatten(0, 1).unbind(1),
        DEEP_PLACES: features.new_ones(features.shape[:2], dtype=torch.bool),
    }


def check_family(source: ModelConfig) -> None:
    """Refuses, with no weights, the families that `Vision.study` is known to refuse."""
    architecture = Architecture(skeleton(source, torch.float32))
    taken = inspect.signature(architecture.module.get_decoder().forward).parameters
    if name := next((name for name in INTO_LAYERS if name in taken), None):
        raise refusal(architecture, f"its decoder also takes {name}")


def refusal(architecture: Architecture, cause: str) -> InputError:
    return InputError(
        f"mopd cannot give images to a {architecture.family} model as transformers does: {cause}; "
        "use another model, or rows of text alone"
    )


def _stop(**arguments: Any) -> None:
    raise _Reached(arguments)


def _has_tensor(value: Any) -> bool:
    return any(map(_has_tensor, value)) if isinstance(value, list | tuple) else isinstance(value, Tensor)


def _later_keys(mask: Tensor | None, length: int) -> Array:
    """[L, L]: where a mask of transformers lets a query see a key that comes after it."""
    if mask is None or mask.ndim != 4:
        return np.zeros((length, length), bool)
    return np.triu((mask if mask.dtype == torch.bool else mask == 0)[0, 0].cpu().numpy(), 1)


def _noise(size: tuple[int, int]) -> Image:
    from PIL.Image import fromarray

    pixels = np.random.default_rng(size).integers(256, size=(*size, 3), dtype=np.uint8)
    fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return Image.of(file.getvalue())

"""Any causal model of transformers, split into a backbone and an output head that can run on chosen positions."""

import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from mopd import hub
from mopd.base.arrays import Array
from mopd.base.errors import InputError
from mopd.base.logs import log
from mopd.base.system import GPUS_VARIABLE, usable_cores
from mopd.models import cores, devices, fast_paths, longrope
from mopd.models.architecture import Architecture
from mopd.models.batch import Answered, Batch, Pair
from mopd.models.batching import micro_batches
from mopd.models.kernels import compiled, experts, linear, norms, tiles, varlen
from mopd.models.mixtures.routers import Routers
from mopd.models.overriding import detached
from mopd.models.packed import attention_check, boundaries, leaks, packing
from mopd.models.packed.hooks import Hooks
from mopd.models.packed.lockstep import ALONE, Lockstep
from mopd.models.vision import DEEP, Part, Vision, deep_arguments, refusal
from mopd.samples.prompt import Prompt
from mopd.text.processor import Processor

T = TypeVar("T")

# How many logits exist at one time.
CHUNK_LOGITS = {"cpu": 2**22, "cuda": 2**27}
PASS_TOKENS_PER_CORE = 512
# What a layer of an unknown kind holds in a pass, in values for each token and unit of width.
ACTIVATIONS = 20
# The logit of an id that the tokenizer skips. It is finite so that probability times log-probability is 0, not NaN.
IMPOSSIBLE = -1e9
# These models accept an attention mask, but their convolutions still read the padding.
SEES_PADDING = ("recurrent_gemma",)
# transformers 5.19, which SGLang pins, has the older names.
CACHE_NAMES = ("cache", "past_key_values", "cache_params")


def pick_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() or os.environ.get(GPUS_VARIABLE) else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise InputError(f"device {name} was asked for, and torch cannot use a GPU: {devices.why_no_cuda()}")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device {name} was asked for, and this machine has {torch.cuda.device_count()} GPUs")
    return device


def limit_memory(device: torch.device, share: float | None) -> None:
    """Keeps this process's caching allocator from crowding out the roles that share its GPU."""
    if share is not None and device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(share, device.index)


class CausalModel:
    """Log-probabilities are over the ids that the tokenizer has, however wide the head is."""

    def __init__(
        self, module: Any, known: Array, pack: bool = True, ranks: Lockstep = ALONE, processor: Processor | None = None
    ) -> None:
        """It needs its `processor` to be given images."""
        self.module = module.eval()  # Dropout would make the trainer disagree with the sampler.
        self.device: torch.device = module.device
        self.vocabulary = len(known)
        self._gaps = None if known.all() else torch.from_numpy(~known).to(self.device)
        self.architecture = Architecture(module)
        self.vision = Vision(self.architecture, processor) if processor and hub.has_vision(module.config) else None
        self.has_seen = False  # whether `check_vision` has run
        unsampled = processor.unsampled if processor else []
        self.unsampled = torch.tensor(unsampled, device=self.device) if unsampled else None
        cores.adjust_between(layer.module for layer in self.architecture.layers)
        self.routers = Routers(self.architecture)
        self.switch = self.architecture.rope_switch
        if self.switch:
            longrope.choose_by_row(module, self.switch)
        if self.device.type == "cuda":
            # cuDNN builds a plan for each new shape of attention, and here nearly every pass has a new one.
            torch.backends.cuda.enable_cudnn_sdp(False)
        self.suits_cpu = linear.suits(getattr(self.architecture.text, "hidden_size", 0), self.device)
        if self.suits_cpu:
            norms.accelerate(module.get_decoder() if hub.has_vision(module.config) else module)
        linear.accelerate(module)
        experts.accelerate(module)
        # `logits` takes [N, H] to [N, the head's width], in the type of the arithmetic.
        self._backbone, self.logits = _split(module)
        accepts = inspect.signature(self._backbone.forward).parameters
        self._cache_name = next((name for name in CACHE_NAMES if name in accepts), "cache")
        # Some only hand `use_cache` on. Without it their decoder would make a cache, which a recomputed layer reads.
        self._lacks = {self._cache_name} - accepts.keys()
        self.takes_left_padding = "position_ids" in accepts and "attention_mask" in accepts
        self.takes_left_padding &= self.architecture.family not in SEES_PADDING
        self.takes_batches = True
        self.packs = self._varlen = self._tiles = self._bounds = False
        self._compiles: str | None = None
        # A small batch for comparing fast paths: prompts that begin alike, and responses of several lengths.
        ids = np.random.default_rng(0).choice(np.flatnonzero(known), 24).astype(np.int32)
        self.trial = list(map(Pair, map(Prompt, [ids[:5], ids[:7], ids[7:9]]), [ids[9:15], ids[15:17], ids[17:]]))
        # One for the general path. Some families treat a pass over one token as a step of decoding.
        self.uneven = list(map(Pair, map(Prompt, np.split(ids[:11], [1, 2, 4])), np.split(ids[11:], [1, 4, 6])))
        self._hooks: Hooks | None = None
        if pack and packing.can_pack(self.architecture):
            self._try_packing(ranks)
        if not self.packs:
            self._try_batches()

    @torch.no_grad()
    def tune(self, tokens: int, trains: bool = False) -> None:
        """Enables each further fast path that passes its check on a packed model. Call it in the model's usual mode.

        `tokens` is the usual size of a scoring or training pass, for which the layers are compiled. 0 skips compiling.
        """
        if torch.is_autocast_enabled(self.device.type):  # Its products then take other kernels.
            experts.accelerate(self.module)
        if not self.packs or not self._hooks:
            return
        dtype = fast_paths.arithmetic(self.module.dtype, self.device)
        compiled.prepare(self.architecture.layers)
        designs = self._hooks.designs

        @torch.inference_mode(False)
        def proves(name: str, make: Callable[[packing.Pack], Any]) -> bool:
            return attention_check.proves(name, make, designs, packing.Pack(_read(self.trial), self.device), dtype)

        if not varlen.suits(dtype, self.device) or not varlen.serves(designs):
            if self.suits_cpu and tiles.serves(designs):
                self._tiles = proves(tiles.NAME, partial(tiles.Attention, size=4))
            return
        self._varlen = proves(varlen.NAME, varlen.Attention)
        if tokens and fast_paths.wanted(compiled.NAME, self.device):
            # The compiler tunes its kernels for the first sizes that it sees.
            ids = np.concatenate([sample.response for sample in self.trial])
            rows = np.random.default_rng(0).choice(ids, (max(2, tokens // 128), 2, 64))
            batch = self.batch([Pair(Prompt(prompt), response) for prompt, response in rows])
            # The general attention cannot be compiled. A rank that has it still makes the pass, as all ranks must.
            layers = [layer for layer in self.architecture.distinct_layers if self._varlen and not layer.mixer]
            self._compiles = (
                compiled.NAME if compiled.proves(layers, lambda: self.states(batch), dtype, trains) else None
            )

    @torch.no_grad()
    def check_vision(self, ranks: Lockstep = ALONE) -> None:
        """Refuses a model whose pass with images differs from that of plain transformers. Every rank must call it."""
        assert self.vision, "the model has no tower, or was given no processor"
        self.has_seen = True
        if self._hooks:
            self._hooks.switch(on=False)
        try:
            sequence, expected = self.vision.study()
            whole = Pair(replace(sequence, ids=sequence.ids[:1]), np.append(sequence.ids[1:], 0))
            dtype = fast_paths.arithmetic(self.module.dtype, self.device)
            cause = fast_paths.disagreement([self.states(self.batch([whole]))], [expected], dtype)
        except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
            cause = fast_paths.failure(error)
        if cause := ranks.fault(cause):
            raise refusal(self.architecture, cause)

    def with_images(self, batch: Batch, parts: Sequence[Part], pack: packing.Pack | None = None) -> Batch:
        """The batch with the images of these sequences, if they have any. `pack` is theirs, if they are one."""
        if not any(part.sequence.images for part in parts):
            return batch
        if not self.has_seen:
            self.check_vision()
        assert self.vision
        if pack and (ahead := self.vision.ahead(parts, batch.ids.numel())) is not None:
            batch = replace(batch, attend=partial(pack.attend_ahead, ahead), compiles=None)
        return self.vision.show(batch, parts)

    @property
    def splits(self) -> bool:
        """Whether the tokens of a pack can be split over ranks."""
        return self.packs and (self._bounds or not any(layer.mixer for layer in self.architecture.layers))

    def narrow(self) -> None:
        """Halves the memory of a frozen float32 model, unless it reads a weight without calling that weight's layer."""
        linear.narrow(self.module, lambda: [self.logits(self.states(self.batch(self.trial)))])

    def attention(self, pack: packing.Pack) -> Callable[..., Tensor]:
        """What the layers call for attention within a pack."""
        if self._tiles and tiles.fits(pack):
            return tiles.Attention(pack)
        return varlen.Attention(pack) if self._varlen else pack.attend

    def forward(self, batch: Batch, cache: Any = None, use_cache: bool = False) -> tuple[Tensor, Any]:
        """Hidden states [B, L, H], and the cache if the model made one."""
        if self._hooks:
            self._hooks.switch(on=batch.attend is not None)
        inputs = {self._cache_name: cache, "use_cache": use_cache, "batch": batch if batch.attend else None}
        inputs |= {"position_ids": batch.positions, "attention_mask": batch.mask}
        inputs |= batch.inputs or {"input_ids": batch.ids}
        backbone = self._backbone
        if DEEP in inputs:  # The backbone passes on only what it has from its own tower.
            backbone, inputs = self.module.get_decoder(), inputs | deep_arguments(inputs[DEEP])
        output = backbone(**{k: value for k, value in inputs.items() if value is not None and k not in self._lacks})
        return output[0], getattr(output, self._cache_name, None)

    def states(self, batch: Batch) -> Tensor:
        """The hidden state that predicts each response token, for one response after another: [sum of T, H]."""
        assert batch.wanted is not None
        return self.forward(batch)[0].flatten(0, 1).index_select(0, batch.wanted)

    def pass_tokens(self, budget: int, is_fixed: bool) -> int:
        """The part of a pass's budget that is worth using. On a CPU, a larger pass takes more memory for no gain."""
        if is_fixed or not self.suits_cpu:
            return budget
        return min(budget, PASS_TOKENS_PER_CORE * max(2, usable_cores()))

    def micro_batches(self, items: Iterable[T], tokens: Callable[[T], Prompt], budget: int) -> list[list[T]]:
        """Groups items into batches, each of at most `budget` tokens."""
        if self.packs:
            # A mixer that takes rows holds a shared prefix once for each sample.
            return packing.packs(items, tokens, budget, packing.SHARED_COST if self.splits else 1)
        return micro_batches(items, lambda item: len(tokens(item)), budget if self.takes_batches else 0)

    def batch(self, samples: Sequence[Answered], as_sampled: bool = True) -> Batch:
        """The samples as a pack, or else as padded rows.

        Under LongRoPE, the tokens before the switch were sampled with other factors than the whole sequence has. With
        `as_sampled` they are read as they were then.
        """
        rows = [(read, len(samples[index].prompt) - 1, index) for index, read in enumerate(_read(samples))]
        if self.switch and as_sampled:
            rows = [
                (part, first, index)
                for read, start, index in rows
                for part, first in [
                    (replace(read, ids=read.ids[: self.switch]), start),
                    (read, max(start, self.switch)),
                ]
                if first < len(part)
            ]
        reads, starts, owners = zip(*rows, strict=True)
        wholes = {index: row for row, index in enumerate(owners)}.values()  # the row that has all of each sample
        if self.packs:
            pack = longrope.pack(reads, self.switch, self.device) if self.switch else packing.Pack(reads, self.device)
            own = pack.tensor([places[start:] for places, start in zip(pack.places, starts, strict=True)])
            mix, spans = boundaries.Boundaries(pack) if self._bounds else pack.mix, [pack.places[i] for i in wholes]
            batch = Batch(pack.ids, pack.positions, None, own, self.attention(pack), self._compiles, mix, spans)
            return self.with_images(batch, list(map(Part, reads, pack.places)), pack)
        sequences = [read.ids for read in reads]
        # Padding goes on the right, where no earlier position can see it, so no attention mask is needed.
        ids = np.zeros((len(sequences), max(map(len, sequences))), np.int64)
        wanted = np.zeros(ids.shape, bool)
        for row, (sequence, start) in enumerate(zip(sequences, starts, strict=True)):
            ids[row, : len(sequence)], wanted[row, start : len(sequence)] = sequence, True
        positions = mask = None
        if self.switch:  # Padding repeats a row's last position, so that it does not count toward its length.
            last = [[len(sequence) - 1] for sequence in sequences]
            positions = torch.from_numpy(np.minimum(np.arange(ids.shape[1]), last)).to(self.device)
            mask = torch.ones_like(positions)  # Or they would pass for packed rows.
        tokens, places = (torch.from_numpy(array).to(self.device) for array in (ids, np.flatnonzero(wanted)))
        parts = [Part(read, row * ids.shape[1] + np.arange(len(read))) for row, read in enumerate(reads)]
        return self.with_images(Batch(tokens, positions, mask, places, places=[parts[i].places for i in wholes]), parts)

    def logprobs(self, hidden: Tensor, temperature: float | Tensor = 1.0) -> Tensor:
        """[N, H] to float32 [N, vocabulary], through the model's own scaling and soft-capping."""
        return self.normalise(self.logits(hidden), temperature)

    def normalise(self, logits: Tensor, temperature: float | Tensor = 1.0) -> Tensor:
        """Logits to float32 log-probabilities [N, vocabulary]."""
        return self.tempered(logits, temperature).log_softmax(-1)

    def tempered(self, logits: Tensor, temperature: float | Tensor = 1.0) -> Tensor:
        """Float32 logits [N, vocabulary] at this temperature. They may be the tensor that was given."""
        logits = (logits if logits.shape[-1] == self.vocabulary else logits[:, : self.vocabulary]).float()
        if isinstance(temperature, Tensor) or temperature != 1:
            logits = logits / temperature
        return logits if self._gaps is None else logits.masked_fill(self._gaps, IMPOSSIBLE)

    def chunks(self, positions: int, room: int = 1) -> Iterator[slice]:
        """Runs of positions whose logits fit in memory together. A caller that makes few copies has more `room`."""
        size = max(1, room * CHUNK_LOGITS[self.device.type] // self.vocabulary)
        return (slice(start, start + size) for start in range(0, positions, size))

    @torch.no_grad()
    def _try_batches(self) -> None:
        """Compares a padded batch with each of its samples alone."""
        alone = [self.states(self.batch([sample])) for sample in self.uneven]
        dtype = fast_paths.arithmetic(self.module.dtype, self.device)
        if cause := fast_paths.disagreement([self.states(self.batch(self.uneven))], [torch.cat(alone)], dtype):
            log.warning("one_sample_in_each_pass", cause=cause)
            self.takes_batches = False

    @torch.no_grad()
    def _try_packing(self, ranks: Lockstep) -> None:
        """Compares a pack with padded rows, and with the same pack after one sample has changed."""
        self._hooks, layers = Hooks(self.architecture), self.architecture.layers
        ids = np.concatenate([sample.response for sample in self.trial])
        if cause := self._hooks.study(self.forward, torch.from_numpy(ids).to(self.device, torch.long)[None]):
            return log.info("not_packed", cause=cause)
        samples, dtype = leaks.with_strangers(self.trial), fast_paths.arithmetic(self.module.dtype, self.device)
        expected = self.states(self.batch(samples))
        # Only experts may round the others differently, since the sizes of their products change.
        rounding = dtype if any(layer.experts for layer in layers) else torch.float32

        def fault() -> str | None:
            run, embeddings = partial(ranks.run, self.states), self.module.get_input_embeddings()
            states = run(batch := self.batch(samples))
            differs = ranks.fault(fast_paths.disagreement([states], [expected], dtype))
            return differs or ranks.fault(leaks.fault(run, embeddings, batch, states, rounding))

        self.packs = True
        self.packs = fast_paths.passes("packing", fault)
        if self.packs and boundaries.suits(layers):
            boundaries.install(layers)
            self._bounds = True
            self._bounds = fast_paths.passes(boundaries.NAME, fault)
        self._hooks.switch(on=self.packs)


def _read(samples: Sequence[Answered]) -> list[Prompt]:
    """The model's input tokens. A response's last token is left out, since nothing is predicted from it."""
    return [sample.prompt.followed_by(sample.response[:-1]) for sample in samples]


class _States(tuple[Tensor]):
    """Stands in for any backbone's output. It holds the hidden states, and every other attribute is None."""

    def __getattr__(self, name: str) -> Tensor | None:
        return self[0] if name == "last_hidden_state" else None


class _Head:
    """Runs a model's own `forward` with the backbone cut out.

    Whatever the model does after its backbone (scaling, soft-capping, a further projection) is thus applied with no
    list of architectures. The copies are shallow, so they share the model's parameters.
    """

    def __init__(self, module: nn.Module, path: str) -> None:
        self._model, self._stub = detached(module, path)

    def __call__(self, hidden: Tensor) -> Tensor:
        self._stub.forward = lambda *args, **kwargs: _States((hidden[None],))
        ids = torch.zeros(1, len(hidden), dtype=torch.long, device=hidden.device)
        try:
            logits: Tensor = self._model(input_ids=ids).logits
        finally:
            del self._stub.forward
        return logits.squeeze(0)


@torch.no_grad()
def _split(module: Any) -> tuple[Any, Callable[[Tensor], Tensor]]:
    """The backbone and the head, checked against the whole model's logits. A model that will not split stays whole."""
    ids = torch.tensor([[1, 0, 1]], device=module.device)
    expected = module(input_ids=ids, use_cache=False).logits[0]
    backbones = (module.base_model, module.get_decoder(), getattr(module, "model", None))
    for path, backbone in module.named_modules():
        if path and any(backbone is candidate for candidate in backbones):
            try:
                head = _Head(module, path)
                logits = head(backbone(input_ids=ids, use_cache=False)[0][0])
                if torch.allclose(logits.float(), expected.float(), rtol=1e-2, atol=1e-4, equal_nan=True):
                    return backbone, head
            except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
                continue
    return module, nn.Identity()

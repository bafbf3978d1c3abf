import asyncio
from collections.abc import Iterator, Mapping
from pathlib import Path

from torch import Tensor

from mopd.base.errors import InputError, blaming
from mopd.config import ModelConfig, TimeoutsConfig, TorchEngineConfig
from mopd.engines.backend import Backend
from mopd.engines.base import Served
from mopd.engines.torch.caches import STEPS, width_for
from mopd.engines.torch.engine import TorchEngine
from mopd.hub import load_model_config, quantization
from mopd.models.model import ACTIVATIONS, CHUNK_LOGITS, pick_device
from mopd.models.precision import pick_dtype
from mopd.models.shape import Shape
from mopd.models.stored.stored_model import StoredModel
from mopd.models.vision import check_family
from mopd.weights.route import UnavailableError

# A packed model's cache is rounded up in rows and in width, by a sixteenth each on average.
STATIC_ROOM = 1.125
# Any other has room to grow.
ROW_ROOM, WIDTH_ROOM = 1.25, 1.2
# For each expert of a token, a pass holds at one time about this many vectors of the model's width.
EXPERT_ACTIVATIONS = 3


class TorchBackend(Backend[TorchEngineConfig]):
    async def start(self, served: Served, timeouts: TimeoutsConfig) -> TorchEngine:
        return await asyncio.to_thread(self.load, served)

    def load(self, served: Served) -> TorchEngine:
        return TorchEngine.create(self.config, served)

    def precision_for(self, source: ModelConfig) -> str:
        return str(pick_dtype(self.config.dtype, pick_device(self.config.device), source))

    async def load_model(self, engine: TorchEngine, served: Served, source: ModelConfig) -> bool:
        """It copies one tensor at a time into the model, which keeps its compiled code and its CUDA graphs."""
        module = engine.model.module
        if served.lora or quantization(load_model_config(source)):
            return False
        stored = await asyncio.to_thread(StoredModel, source, module.dtype)
        if (tensors := _Parameters(stored)).keys() != dict(module.named_parameters()).keys():
            return False
        buffers = (name for name, _ in module.named_buffers() if name in stored)
        if not all(module.get_buffer(name).cpu().equal(stored[name]) for name in buffers):  # A load leaves them out.
            return False
        await engine.load(tensors, 0)
        return True

    def working_bytes(self, shape: Shape, sample_tokens: int, requests: int) -> float:
        config, value, tokens = self.config, self.config.value_bytes, max(1, sample_tokens)
        rows = min(requests, config.max_batch_size, max(1, config.cache_tokens // tokens))
        # A short row is rounded up by more than the usual room.
        width = max(WIDTH_ROOM * tokens, width_for(tokens + STEPS) / ROW_ROOM)
        growing = ROW_ROOM * rows * shape.row_bytes(width, value)
        cache = STATIC_ROOM * rows * shape.row_bytes(tokens, value) if shape.packs else growing
        widths = ACTIVATIONS + EXPERT_ACTIVATIONS * shape.experts_per_token
        one_layer = max(config.batch_tokens, tokens) * shape.width * widths * value
        return cache + max(one_layer, 4 * 4 * CHUNK_LOGITS["cuda"])

    def check_images(self, source: ModelConfig) -> None:
        check_family(source)

    def check_machine(self, key: str) -> None:
        with blaming(f"{key}.engine.device"):
            pick_device(self.config.device)


class _Parameters(Mapping[str, Tensor]):
    """A stored model as a version, which has no buffers and each tied tensor once."""

    def __init__(self, stored: StoredModel) -> None:
        self._stored, self._names = stored, dict(stored.module.named_parameters()).keys()
        self._is_folder = Path(stored.source.model).is_dir()

    def __getitem__(self, name: str) -> Tensor:
        try:
            return self._stored[name]
        except InputError as error:
            if self._is_folder and not Path(self._stored.source.model).exists():
                raise UnavailableError(self._stored.source.model) from error
            raise

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

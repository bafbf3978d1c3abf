"""A model's tensors, one at a time, under the names and in the layouts that transformers gives them in memory."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    convert_and_load_state_dict_in_model,
    rename_source_key,
)
from transformers.modeling_utils import LoadStateDictConfig
from transformers.quantizers import AutoHfQuantizer

from mopd import hub
from mopd.base.errors import InputError
from mopd.config import ModelConfig
from mopd.models.stored.weight_files import WeightFiles

# transformers undoes these quantisations as it reads each tensor, and the others only in a whole model.
UNDONE_BY_TENSOR = ("fp8", "mxfp4")


class StoredModel(Mapping[str, Tensor]):
    """Maps each name in the `state_dict` of `hub.load_dequantized` to its tensor, which is read when it is asked for.

    `module` is that model without its weights: each is NaN, and takes no memory. It has the right shapes, ties and
    computed buffers, and takes an adapter as the whole model would. A model that transformers can only load whole, such
    as one of bitsandbytes or one with an adapter in its folder, is in `module` whole.
    """

    def __init__(self, source: ModelConfig, dtype: torch.dtype = torch.float32) -> None:
        self.source = source
        self._stored_as: dict[str, str] = {}  # Of tied names, the files may have only one.
        if _can_stream(source):
            self._reader = _Reader(source, dtype)
            self.module = self._without_weights(dtype)
        else:
            self.module = hub.load_dequantized(source, dtype)
        self._tensors: dict[str, Tensor] = self.module.state_dict(keep_vars=True)
        self._names = {tensor: name for name, tensor in self._tensors.items()}

    def __getitem__(self, name: str) -> Tensor:
        stored = self._stored_as.get(name)
        return self._reader.read(stored) if stored else self._tensors[name].detach().clone()

    def values_of(self, path: str) -> Tensor:
        """Any parameter or buffer of `module` as it is now, with whatever an adapter has renamed or added."""
        tensor: Tensor = self.module.get_parameter_or_buffer(path)
        return self[self._names[tensor]] if tensor in self._names else tensor.detach()

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def _without_weights(self, dtype: torch.dtype) -> Any:
        reader, module = self._reader, _skeleton(self.source, dtype)
        for first, *others in filter(None, ([n for n in names if n in reader.keys] for names in aliases(module))):
            if not all(torch.equal(reader.read(first), reader.read(other)) for other in others):
                module = _skeleton(self.source, dtype, tied=False)
                setattr(module, hub.FALSELY_TIED, True)
                break
        for names in aliases(module):
            if stored := next((name for name in names if name in reader.keys), None):
                self._stored_as |= dict.fromkeys(names, stored)
        optional = module._keys_to_ignore_on_load_missing or ()
        missing = module.state_dict().keys() - self._stored_as
        hub.refuse_missing(self.source, [name for name in missing if not any(re.search(p, name) for p in optional)])
        # transformers computes whatever the files do not hold, such as the rotary frequencies.
        tensors = dict([*module.named_parameters(), *module.named_buffers()])
        for name, tensor in tensors.items():
            tensor._is_hf_initialized = name in self._stored_as
            if name not in self._stored_as:
                _put(tensor, torch.empty_like(tensor, device="cpu"))
        module.initialize_weights()
        for tensor in (tensors[name] for name in tensors.keys() & self._stored_as):
            _put(tensor, blank(tensor))
        # What `from_pretrained` and `hub.load_module` would have noted.
        module._weight_conversions = reader.used_conversions
        hub.note_unloaded(module, reader.unloaded)
        return module.eval()


def aliases(module: nn.Module) -> Iterable[list[str]]:
    """The names of each tensor in the `state_dict`. A tied one has several."""
    names = defaultdict(list)
    for name, tensor in module.state_dict(keep_vars=True).items():
        names[id(tensor)].append(name)
    return names.values()


def blank(like: Tensor) -> Tensor:
    """A CPU tensor of this shape and type, which stores a single value."""
    return torch.full((), torch.nan if like.is_floating_point() else 0, dtype=like.dtype).expand(like.shape)


def _put(tensor: Tensor, values: Tensor) -> None:
    """Moves a tensor off the meta device. It stays the same object, so its ties hold."""
    torch.utils.swap_tensors(
        tensor, nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values
    )


def _skeleton(source: ModelConfig, dtype: torch.dtype, tied: bool = True) -> Any:
    module = hub.skeleton(source, dtype, tied)
    for part in (module.config, module.config.get_text_config(decoder=True)):
        vars(part).pop("quantization_config", None)
    return module


def _can_stream(source: ModelConfig) -> bool:
    config = hub.load_model_config(source)
    if (settings := hub.quantization(config)) and settings.get("quant_method") not in UNDONE_BY_TENSOR:
        return False
    has_other_files = getattr(config, "transformers_weights", None) or getattr(config, "extra_files", None)
    return not (has_other_files or Path(source.model, "adapter_config.json").exists())


class _Reader:
    """Has transformers load into a skeleton only the stored tensors that make up one of the model's."""

    def __init__(self, source: ModelConfig, dtype: torch.dtype) -> None:
        self._source, self._files, self._module = source, WeightFiles(source), hub.skeleton(source, dtype)
        self._outline: dict[str, Tensor] = self._module.state_dict(keep_vars=True)
        conversions, quantizer = get_model_conversion_mapping(self._module), None
        self.keys, self.unloaded = self._sort(conversions)
        self.used_conversions = [conversion for conversion in conversions if conversion.was_used()]
        if settings := hub.quantization(self._module.config):
            hub.check_dequantizer(source)
            quantizer = AutoHfQuantizer.from_config(settings | {"dequantize": True}, pre_quantized=True)
            quantizer.preprocess_model(self._module, dtype)
            conversions = get_model_conversion_mapping(self._module, hf_quantizer=quantizer)
            self.keys, self.unloaded = self._sort(conversions)
        plan = self._module._get_dtype_plan(dtype)
        self._how = LoadStateDictConfig(
            dtype=dtype, dtype_plan=plan, hf_quantizer=quantizer, weight_mapping=conversions
        )
        # transformers would walk the whole skeleton for each tensor, although `read` leaves it as it was.
        tensors, buffers = self._module.state_dict(), list(self._module.named_buffers())
        self._module.state_dict, self._module.named_buffers = lambda: tensors, lambda: buffers

    def read(self, name: str) -> Tensor:
        with hub.reading("model", self._source.model):
            stored = {key: self._files.read(key) for key in self.keys[name]}
            report, _ = convert_and_load_state_dict_in_model(self._module, stored, self._how)
        tensor: Tensor = self._module.get_parameter_or_buffer(name).detach()
        for loaded in self._outline.keys() - report.missing_keys:
            path, _, attribute = loaded.rpartition(".")
            setattr(self._module.get_submodule(path), attribute, self._outline[loaded])
        if tensor.is_meta:
            raise InputError(
                f"cannot load the model {self._source.model}: its {self.keys[name][0]} does not fit its config, "
                f"in which {name} has the shape {list(tensor.shape)}"
            )
        return tensor

    def _sort(self, conversions: list[Any]) -> tuple[dict[str, list[str]], list[str]]:
        """The stored tensors that make up each of the model's, and those that are left over."""
        renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
        converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]
        targets = {pattern: entry.target_patterns for entry in converters for pattern in entry.source_patterns}
        keys, unloaded, prefix = defaultdict(list), [], self._module.base_model_prefix
        for key in self._files.shapes:
            name, pattern = rename_source_key(key, renamings, converters, prefix, self._outline)
            if name not in self._outline and key in self._outline:
                name, pattern = key, None
            if name not in self._outline:
                unloaded.append(key)
                continue
            # A converter that splits a tensor is known by its first part.
            for part in [name.replace(targets[pattern][0], other) for other in targets[pattern]] if pattern else [name]:
                keys[part].append(key)
        return dict(keys), unloaded

"""Reads a model's files, from a folder or the Hugging Face hub, and says in one line when it cannot."""

import json
import logging
import re
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from packaging.version import Version
from safetensors import safe_open

from mopd.base.errors import InputError
from mopd.base.readable import check_readable
from mopd.base.run_folder import damage, is_checkpoint
from mopd.config import ModelConfig

# We set this attribute on a loaded model. It has patterns for the tensors in its files that were not loaded.
UNLOADED = "mopd_unloaded"
# We set this one on a loaded model whose config.json says that its head is tied, although it has its own.
FALSELY_TIED = "mopd_falsely_tied"
# While transformers builds a model, it changes the default type and turns off tying for the whole process. Two threads
# that overlap would get untied heads, and could leave tying off for good.
_building = threading.Lock()
# This repeats pyproject.toml, because an image that brings its own libraries can bypass that requirement.
OLDEST_TRANSFORMERS = "5.19"

# transformers' progress bars and log handler would break up the JSON logs and our progress display.
transformers.logging.disable_progress_bar()
transformers.logging.disable_default_handler()
transformers.logging.enable_propagation()
logging.getLogger("huggingface_hub").handlers.clear()


@contextmanager
def reading(what: str, name: str) -> Iterator[None]:
    check_readable(Path(name))
    if Path(name).is_absolute() and not Path(name).is_dir():
        raise InputError(f"cannot load the {what} {name}: no such folder")
    try:
        yield
    except Exception as error:  # transformers, the hub client and safetensors have no common base for a bad file.
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        if "trust_remote_code" in str(error):
            cause = "it comes with Python code of its own; if you trust that, set `trust_remote_code: true`"
        raise InputError(f"cannot load the {what} {name}: {cause}") from error


def load_model_config(source: ModelConfig) -> Any:
    if Version(transformers.__version__) < Version(OLDEST_TRANSFORMERS):
        raise InputError(
            f"transformers {transformers.__version__} is too old; "
            f"run `pip install 'transformers>={OLDEST_TRANSFORMERS}'`"
        )
    check_readable(Path(source.model))
    if (Path(source.model) / "adapter_config.json").exists() and not (Path(source.model) / "config.json").exists():
        raise InputError(
            f"{source.model} is an adapter, not a whole model. A student starts from it through a teacher with that "
            "`model`, and `student.merge: {scale: 1}`"
        )
    if Path(source.model).is_dir() and not (Path(source.model) / "config.json").exists():
        raise InputError(f"{source.model} has no config.json; name the folder of a model, a run or a checkpoint")
    with reading("model", source.model):
        config = transformers.AutoConfig.from_pretrained(source.model, **_options(source))
    remote = source.trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not (has_vision(config) or remote):
        raise InputError(f"{source.model} is a {config.model_type} model, not a causal language model")
    return config


def load_dequantized(source: ModelConfig, dtype: torch.dtype | str) -> Any:
    """As `load_module`, with ordinary weights whatever the files' quantisation and the machine's devices."""
    check_dequantizer(source)
    if not (settings := quantization(config := load_model_config(source))):
        return load_module(source, dtype)
    settings["dequantize"] = True  # FP8, MXFP4 and compressed-tensors do it as they load, and bitsandbytes afterwards.
    module = load_module(source, dtype, config=config)
    with reading("model", source.model):
        return module.dequantize() if getattr(module, "is_quantized", False) else module


def quantization(config: Any) -> dict[str, Any] | None:
    """How the config says that the weights are quantised."""
    parts = (config, config.get_text_config(decoder=True))
    return next(filter(None, (getattr(part, "quantization_config", None) for part in parts)), None)


def check_dequantizer(source: ModelConfig) -> None:
    """Refuses a quantised model that transformers cannot turn into ordinary weights here."""
    if not (settings := quantization(load_model_config(source))):
        return
    from transformers.quantizers import AutoHfQuantizer, HfQuantizer

    try:
        quantizer = AutoHfQuantizer.from_config(settings | {"dequantize": True}, pre_quantized=True)
        if not hasattr(quantizer.quantization_config, "dequantize") and (
            type(quantizer)._dequantize is HfQuantizer._dequantize
        ):
            raise NotImplementedError("it has no way to")
        quantizer.validate_environment(device_map=None, weights_only=True)
    except Exception as error:  # Each method's library has its own kinds of error.
        raise InputError(
            f"{source.model} is quantised with {settings.get('quant_method')}, which transformers cannot undo here "
            f"({' '.join(str(error).split())[:200]}); name an unquantised copy of the model"
        ) from error


def load_module(source: ModelConfig, dtype: torch.dtype | str, **options: Any) -> Any:
    """The model on the CPU, with its vision tower if it has one."""
    auto, options = _auto_class(load_model_config(source)), options | _options(source)
    with reading("model", source.model), _building:
        module, report = auto.from_pretrained(source.model, **options, dtype=dtype, output_loading_info=True)
    refuse_missing(source, report["missing_keys"])
    # The files may hold a separate head although the config says that it is tied. transformers then keeps both.
    if not is_tied(module) and _untie(module.config):
        module.all_tied_weights_keys = {}
        setattr(module, FALSELY_TIED, True)
    note_unloaded(module, report["unexpected_keys"])
    for part in module.modules() if getattr(module, "is_loaded_in_4bit", False) else ():
        part.support_avx512bf16_for_cpu = False  # bitsandbytes' kernel for such CPUs has no gradient.
    return module


def refuse_missing(source: ModelConfig, missing: Collection[str]) -> None:
    if missing:
        raise InputError(f"the model {source.model} lacks {len(missing)} of its tensors, such as {min(missing)}")


def note_unloaded(module: Any, names: Collection[str]) -> None:
    ignored = getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ()
    setattr(module, UNLOADED, [*ignored, *(f"^{re.escape(name)}$" for name in names)])


def tying_parts(config: Any) -> list[Any]:
    """The parts of a config that mark the head as tied."""
    parts = (config, config.get_text_config(decoder=True))
    return [part for part in parts if getattr(part, "tie_word_embeddings", False)]


def _untie(config: Any) -> bool:
    """Marks the head as untied in the config. Returns whether it was marked as tied before."""
    for part in (parts := tying_parts(config)):
        part.tie_word_embeddings = False
    return bool(parts)


@contextmanager
def as_declared(module: Any) -> Iterator[None]:
    """Within the block, the config says what its file says about the head. peft ties an adapter's layers by that."""
    if is_false := getattr(module, FALSELY_TIED, False):
        module.config.tie_word_embeddings = True
    yield
    if is_false:
        _untie(module.config)


def is_tied(module: Any) -> bool:
    """Whether the output head has the input embeddings for its weights."""
    head = module.get_output_embeddings()
    return head is None or head.weight is module.get_input_embeddings().weight


def skeleton(source: ModelConfig, dtype: torch.dtype, tied: bool = True) -> Any:
    """Builds the model on the meta device, with no memory for its tensors. `tied=False` gives it a separate head."""
    config = load_model_config(source)
    if not tied:
        _untie(config)
    with _building, torch.device("meta"):
        return _auto_class(config).from_config(config, dtype=dtype, trust_remote_code=source.trust_remote_code)


def load_generation_config(source: ModelConfig, model_config: Any) -> Any:
    try:
        return transformers.GenerationConfig.from_pretrained(source.model, revision=source.revision)
    except OSError:  # The file is optional.
        return transformers.GenerationConfig.from_model_config(model_config)


def check_weights(source: ModelConfig) -> None:
    """Opens a folder's weight files without reading their tensors. A hub model's are fetched when it is loaded."""
    folder = Path(source.model)
    if not folder.is_dir():
        return
    if is_checkpoint(folder.parent):
        if cause := damage(folder.parent):
            raise InputError(f"the checkpoint {folder.parent} is damaged: {cause}; name another")
        return
    files = sorted(folder.glob("model*.safetensors"))
    if not files and not any(folder.glob("pytorch_model*.bin")):
        raise InputError(f"{folder} has no weights: model.safetensors is missing")
    if (index := folder / "model.safetensors.index.json").exists():
        with reading("index of", source.model):
            files = sorted({folder / name for name in json.loads(index.read_bytes())["weight_map"].values()})
    for file in files:
        with reading(f"file {file.name} of", source.model), safe_open(file, "pt"):
            pass


def find_file(name: str, revision: str | None, file: str) -> str | None:
    """The path of a file that a model may or may not have."""
    # Loading the model has put every file that it needs in the hub's cache. Any other counts as absent if it cannot be
    # fetched, as when the cache is read-only, or the model is gated and there is no token.
    with suppress(OSError):
        found: str | None = transformers.utils.cached_file(name, file, revision=revision)
        return found
    return None


def fetch_files(name: str, revision: str | None, *files: str) -> str:
    """The folder that holds these files: the model's own, or that of its revision in the hub's cache."""
    paths = [transformers.utils.cached_file(name, file, revision=revision) for file in files]
    return str(Path(paths[0]).parent)


def has_vision(config: Any) -> bool:
    return hasattr(config, "vision_config") and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def _auto_class(config: Any) -> Any:
    # AutoModelForCausalLM would leave the tower out, and the export would be another architecture.
    return transformers.AutoModelForImageTextToText if has_vision(config) else transformers.AutoModelForCausalLM


def _options(source: ModelConfig) -> dict[str, Any]:
    """Unless it is told either way, transformers asks on the terminal whether to run a model's own code."""
    return {"revision": source.revision, "trust_remote_code": source.trust_remote_code}

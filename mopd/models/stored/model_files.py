"""The files beside a model's weights. They are the original's, so that whatever loaded the original loads them.

transformers would write them in its own version's format, which earlier versions and other programs misread.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.dynamic_module_utils import get_relative_imports

from mopd import hub
from mopd.config import ModelConfig
from mopd.text.processor import PROCESSOR_CONFIG, PROCESSOR_TEMPLATE, Processor
from mopd.text.tokenizer import Tokenizer

CONFIG, GENERATION_CONFIG, TOKENIZER_CONFIG = "config.json", "generation_config.json", "tokenizer_config.json"
# A tokenizer's class may name further files. Those of earlier classes are here, since today's may not know them.
TOKENIZER_FILES = {TOKENIZER_CONFIG, "tokenizer.json", "special_tokens_map.json", "added_tokens.json"}
TOKENIZER_FILES |= {"chat_template.jinja", "vocab.json", "merges.txt", "tokenizer.model", "tekken.json"}
IMAGE_CONFIG = "preprocessor_config.json"
PROCESSOR_FILES = (IMAGE_CONFIG, "video_preprocessor_config.json", PROCESSOR_CONFIG, PROCESSOR_TEMPLATE)


def copy_model_files(source: ModelConfig, tokenizer: Tokenizer, folder: Path) -> None:
    """Copies the config, the generation settings, the tokenizer, the processor's files, and the code that they name."""
    folder.mkdir(parents=True, exist_ok=True)
    _copy(source.model, source.revision, folder, CONFIG, GENERATION_CONFIG)
    _copy_code(source.model, source.revision, folder, CONFIG)
    if hub.has_vision(hub.load_model_config(source)):
        _copy(source.model, source.revision, folder, *PROCESSOR_FILES)
        _store_settings(tokenizer.processor, folder)
    if source.tokenizer and (folder / PROCESSOR_TEMPLATE).exists():  # The processor would prefer the model's own.
        _write(folder / PROCESSOR_TEMPLATE, {"chat_template": tokenizer.inner.chat_template})
    origin = (source.tokenizer, source.tokenizer_revision) if source.tokenizer else (source.model, source.revision)
    templates = tokenizer.inner.chat_template if isinstance(tokenizer.inner.chat_template, dict) else ()
    further = [f"additional_chat_templates/{name}.jinja" for name in templates]
    _copy(*origin, folder, *{*TOKENIZER_FILES, *tokenizer.inner.vocab_files_names.values(), *further})
    _copy_code(*origin, folder, TOKENIZER_CONFIG)
    if source.tokenizer and not _read(folder / TOKENIZER_CONFIG).get("tokenizer_class"):
        # Its class came from another model's config, and only this writes it down.
        tokenizer.inner.save_pretrained(folder)


def describe_weights(folder: Path, dtype: torch.dtype, tied: bool) -> None:
    """Makes the config true of weights that are stored unquantised in `dtype`."""
    config = _read(folder / CONFIG)
    for part in (config, *(part for key, part in config.items() if key.endswith("_config") and isinstance(part, dict))):
        part.pop("quantization_config", None)
        part |= {key: str(dtype).removeprefix("torch.") for key in ("dtype", "torch_dtype") if part.get(key)}
    for part in () if tied else (config, config.get("text_config") or {}):
        part["tie_word_embeddings"] = False
    _write(folder / CONFIG, config)


def set_stop_ids(folder: Path, stop_ids: frozenset[int], model_config: Any) -> None:
    """Makes generation stop where it stopped in training."""
    if not (file := folder / GENERATION_CONFIG).exists():
        transformers.GenerationConfig.from_model_config(model_config).to_json_file(file)
    ends = (settings := _read(file)).get("eos_token_id")
    if stop_ids != set(ends if isinstance(ends, list) else [ends]):
        _write(file, settings | {"eos_token_id": sorted(stop_ids) or None})


def _store_settings(processor: Processor, folder: Path) -> None:
    """Makes the processor's files give the pixels and ids that the model was trained on."""
    if not processor.settings:
        return
    own, of_images = _read(folder / PROCESSOR_CONFIG), processor.image_settings
    own |= {key: value for key, value in processor.settings.items() if key not in of_images}
    if "image_processor" in own:  # as transformers 5 saves it
        own["image_processor"] |= of_images
    _write(folder / PROCESSOR_CONFIG, own)
    if (folder / IMAGE_CONFIG).exists():
        _write(folder / IMAGE_CONFIG, _read(folder / IMAGE_CONFIG) | of_images)


def _copy(name: str, revision: str | None, folder: Path, *files: str) -> None:
    """Copies those of the files that the model has."""
    for file in filter(None, files):
        if found := hub.find_file(name, revision, file):
            (folder / file).parent.mkdir(exist_ok=True)
            shutil.copyfile(found, folder / file)


def _copy_code(name: str, revision: str | None, folder: Path, settings: str) -> None:
    """Copies the modules that a file's `auto_map` names, and those that they import. It runs none of them."""
    named = _read(folder / settings).get("auto_map") or {}
    entries = named.values() if isinstance(named, dict) else [named]
    classes = [one for entry in entries for one in (entry if isinstance(entry, list) else [entry]) if one]
    waiting = [one.rpartition(".")[0] for one in classes]
    while waiting:
        # A class of another repository is written `owner/name--module.Class`, and stays there.
        file = folder / f"{(module := waiting.pop()).replace('.', '/')}.py"
        if all(map(str.isidentifier, module.split("."))) and not file.exists():
            _copy(name, revision, folder, str(file.relative_to(folder)))
            waiting += get_relative_imports(file) if file.exists() else []


def _read(file: Path) -> dict[str, Any]:
    return dict(json.loads(file.read_bytes())) if file.exists() else {}


def _write(file: Path, content: dict[str, Any]) -> None:
    # Not `to_json`: a config may hold Infinity, as Mamba's does.
    file.write_text(json.dumps(content, indent=2) + "\n", "utf-8")

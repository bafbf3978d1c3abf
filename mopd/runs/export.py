"""Turns a checkpoint into Hugging Face files, on a CPU and a layer at a time."""

import json
import shutil
import warnings
import zlib
from collections.abc import Callable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from mopd.base import terminal
from mopd.base.errors import InputError, RunError
from mopd.base.ownership import replace_files
from mopd.base.run_folder import ADAPTER_PROCESSOR, MODEL_FILES, RunFolder, read_document, scratch_path
from mopd.base.system import release_memory
from mopd.config import ModelConfig
from mopd.hub import is_tied, skeleton
from mopd.models import lora, token_rows
from mopd.models.stored.adapter_merge import AdapterMerge
from mopd.models.stored.model_files import describe_weights
from mopd.models.stored.stored_model import StoredModel, aliases
from mopd.models.stored.untrained import FILE as UNTRAINED
from mopd.models.stored.untrained import read_untrained, undeclare_untrained
from mopd.models.stored.weight_writer import by_layer, in_hub_layout, raw_bytes, write_weights
from mopd.runs.checkpoint_files import StoredTensors, verify_checkpoint
from mopd.runs.relocation import find_base

# torch warns when it loads a checkpoint in a single process, although that is what we ask for.
warnings.filterwarnings("ignore", message="torch.distributed is disabled")

# In a checkpoint, beside its tensors:
HISTORY = "history.json"
CARD = "README.md"  # among its MODEL_FILES
VALUE_HEAD = "value_head"  # The key of PPO's value head in a checkpoint. It is never exported.


def find_checkpoint(path: Path) -> Path:
    """Resolves a checkpoint, or a run to its latest complete checkpoint. If none is complete, reading reports why."""
    if saved := RunFolder(path).saved_updates() or RunFolder(path).checkpointed_updates():
        for later in (update for update in RunFolder(path).checkpointed_updates() if update > saved[-1]):
            terminal.warn(f"{RunFolder(path).checkpoint(later)} is torn, so the one after update {saved[-1]} is used.")
        path = RunFolder(path).checkpoint(saved[-1])
    if not (path / HISTORY).exists():
        raise InputError(f"{path} is neither a checkpoint nor a run that has one")
    read_document(path / HISTORY)
    return path


def find_best(run: Path) -> Path:
    """The checkpoint with the best evaluation."""
    if not (summary := RunFolder(run).summary).exists():
        raise InputError(f"--best takes a run's folder, and {run} has no {summary.name}")
    if not (best := read_document(summary).get("best_checkpoint")):
        raise InputError(
            f"{run} has no best checkpoint, since none has been evaluated; give a domain `eval` or `holdout`, "
            "or leave out --best for the latest"
        )
    return find_checkpoint(run / best)


class Live(NamedTuple):
    """A whole model in memory, whose checkpoint may still be on its way to the disk."""

    tensors: Mapping[str, Tensor]
    describe: Callable[[Path], None]  # writes what a checkpoint has beside its tensors
    await_checkpoint: Callable[[], None]


class Exported(NamedTuple):
    written: dict[str, list[str]]  # the files' names, under "model" and any "adapter"
    kept: list[Path]  # the user's files that were in the way, by their new names


def export(
    checkpoint: Path,
    model_folder: Path,
    adapter_folder: Path,
    dtype: str,
    trust_remote_code: bool = False,
    card: str = "",
) -> None:
    """Writes the model. For LoRA that is the merged one, and the adapter goes to `adapter_folder`."""
    verify_checkpoint(checkpoint)
    export_verified(checkpoint, model_folder, adapter_folder, dtype, trust_remote_code, card, {}, None)


def export_verified(
    checkpoint: Path,
    model_folder: Path,
    adapter_folder: Path,
    dtype: str,
    trust_remote_code: bool,
    card: str,
    before: Mapping[str, Mapping[str, str]],
    live: Live | None,
) -> Exported:
    """As `export`, for a checkpoint that this process has written, loaded or verified.

    `before` has the digests of an earlier export into these folders. No other file in them is overwritten.
    A `live` model is read in place of its checkpoint, and its export appears only after that does.
    """
    shutil.rmtree(scratch := scratch_path(model_folder), ignore_errors=True)
    (model := scratch / "model").mkdir(parents=True)
    try:
        if live:
            live.describe(checkpoint := scratch / "described")
        _write(checkpoint, model, scratch / "adapter", getattr(torch, dtype), trust_remote_code, live)
        if live:
            live.await_checkpoint()
        found = Exported({}, [])
        for name, folder in (("model", model_folder), ("adapter", adapter_folder)):
            if (scratch / name).exists():
                if card:
                    (scratch / name / CARD).write_text(card, "utf-8")
                found.written[name] = sorted(path.name for path in (scratch / name).iterdir() if path.is_file())
                found.kept.extend(replace_files(scratch / name, folder, before.get(name, {})))
        return found
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


class _Trained(NamedTuple):
    module: Any  # without its weights
    read: Callable[[dict[str, Tensor]], object]  # fills tensors, by their names in the module
    untrained: dict[str, Tensor]


def _write(
    checkpoint: Path, folder: Path, adapter: Path, dtype: torch.dtype, trust_remote_code: bool, live: Live | None
) -> None:
    if (checkpoint / lora.ADAPTER_CONFIG).exists():
        trained = _merged(checkpoint, adapter, trust_remote_code)
    else:
        trained = _whole(checkpoint, trust_remote_code, live)
    shutil.copytree(checkpoint / MODEL_FILES, folder, dirs_exist_ok=True)  # the original's other files
    describe_weights(folder, dtype, is_tied(trained.module))
    if not trained.untrained:
        undeclare_untrained(folder)
    expected = _write_weights(trained, folder, dtype)
    del trained
    loaded = StoredModel(ModelConfig(model=str(folder), trust_remote_code=trust_remote_code), dtype)
    for name in expected | dict.fromkeys(loaded):
        if name not in loaded or expected.get(name) != _fingerprint(_as(loaded[name], dtype)):
            raise RunError(f"transformers would load another {name} from the export than was trained; none was written")


def _write_weights(trained: _Trained, folder: Path, dtype: torch.dtype) -> dict[str, int]:
    """Holds one layer at a time. Returns the fingerprint of each of the module's tensors."""
    module, fingerprints = trained.module, dict[str, int]()
    # A tied tensor is stored once, under the name that the others are tied to.
    names = {min(tied, key=lambda name: name in module.all_tied_weights_keys): tied for tied in aliases(module)}
    like = {name: _as(module.get_parameter_or_buffer(name).detach().to("meta"), dtype) for name in names}
    layers = [{name: like[name] for name in layer} for layer in by_layer(names)]

    def read(layer: dict[str, Tensor]) -> dict[str, Tensor]:
        release_memory()
        trained.read(tensors := {name: torch.empty(t.shape, dtype=t.dtype) for name, t in layer.items()})
        for name, tensor in tensors.items():
            fingerprints.update(dict.fromkeys(names[name], _fingerprint(tensor)))
        return in_hub_layout(module, tensors)

    outline = {name: tensor for layer in layers for name, tensor in in_hub_layout(module, layer).items()}
    extra = {name: tensor for name, tensor in trained.untrained.items() if name not in outline}
    tensors = chain.from_iterable(read(layer).items() for layer in layers)
    write_weights(folder, outline | extra, chain(tensors, extra.items()))
    return fingerprints


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def _fingerprint(tensor: Tensor) -> int:
    return zlib.crc32(raw_bytes(tensor))


def _whole(checkpoint: Path, trust_remote_code: bool, live: Live | None) -> _Trained:
    source = ModelConfig(model=str(checkpoint / MODEL_FILES), trust_remote_code=trust_remote_code)
    module = skeleton(source, torch.float32)
    untrained = load_file(checkpoint / UNTRAINED) if (checkpoint / UNTRAINED).exists() else {}
    if live:
        return _Trained(module, lambda layer: [t.copy_(live.tensors[name]) for name, t in layer.items()], untrained)
    stored = StoredTensors(checkpoint)

    def read(tensors: dict[str, Tensor]) -> None:
        stored.read_into({"model": tensors})

    def fingerprint(name: str) -> int:
        read({name: (tensor := torch.empty(module.get_parameter(name).shape))})
        return _fingerprint(tensor)

    def differ(first: str, second: str) -> bool:
        return not stored.are_one(f"model.{first}", f"model.{second}") and fingerprint(first) != fingerprint(second)

    # An earlier release saved a config that says the head is tied, even if the head was trained separately.
    if any(differ(*names) for names in module.all_tied_weights_keys.items()):
        module = skeleton(source, torch.float32, tied=False)
    return _Trained(module, read, untrained)


def _merged(checkpoint: Path, adapter: Path, trust_remote_code: bool) -> _Trained:
    config = lora.read_adapter_config(str(checkpoint))
    name = find_base(config.base_model_name_or_path, checkpoint.resolve().parent.parent)
    stored = StoredTensors(checkpoint)
    tensors = {
        key.removeprefix("model."): torch.empty(entry.size)
        for key, entry in stored.entries.items()
        if key.startswith("model.") and ".lora_" in key
    }
    stored.read_into({"model": tensors})
    adapter.mkdir()
    described = json.loads((checkpoint / lora.ADAPTER_CONFIG).read_bytes()) | {"base_model_name_or_path": name}
    (adapter / lora.ADAPTER_CONFIG).write_text(json.dumps(described, indent=2, sort_keys=True))
    for path in (*(checkpoint / MODEL_FILES).glob(CARD), *checkpoint.glob(ADAPTER_PROCESSOR)):
        shutil.copy(path, adapter)
    # Merged in fp32: added to bf16 weights, a small adapter would round away.
    source = ModelConfig(model=name, revision=config.revision, trust_remote_code=trust_remote_code)
    base = StoredModel(source, torch.float32)
    tensors = {lora.stored_name(name): tensor for name, tensor in tensors.items()}
    tokens = token_rows.tokens_of(config.trainable_token_indices)
    save_file(token_rows.as_peft_stores_them(base, tokens, tensors), adapter / lora.FILE)
    merge = AdapterMerge(base, adapter)

    def read(layer: dict[str, Tensor]) -> None:
        for key, tensor in layer.items():
            tensor.copy_(merge.read(key))

    return _Trained(base.module, read, read_untrained(source, base.module))

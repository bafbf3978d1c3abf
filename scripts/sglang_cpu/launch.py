"""Starts a real SGLang server on a plain CPU, for tests. Run it with the Python of SGLang's own environment.

SGLang imports two packages that a dense text model never calls: the stand-ins for them can be imported, and raise if
used. Its LoRA code and its record of routes ask for pinned memory, which needs a GPU and changes no result, so they get
ordinary memory. The library that unmaps a GPU's memory has a stand-in too, which spoils that memory instead.
A vision model's processor is loaded without its part for videos, which needs torchvision.
"""

import contextlib
import functools
import importlib.abc
import importlib.machinery
import os
import sys
import tempfile
import types
import weakref

import torch
import transformers.processing_utils
import transformers.utils.import_utils
from torch.utils._python_dispatch import TorchDispatchMode

ABSENT = {"torchvision", "sgl_kernel"}
FLAGS = (
    "--device cpu --dtype float32 --attention-backend torch_native --sampling-backend pytorch --grammar-backend none "
    "--lora-backend torch_native --disable-overlap-schedule --sleep-on-idle --max-total-tokens 4096 "
    "--max-running-requests 16"
)


def stand_in(owner, name):
    if name.startswith("__"):
        raise AttributeError(name)
    return Missing(f"{owner.__name__}.{name}", (), {})


class Missing(type):
    __getattr__ = stand_in

    def __call__(cls, *args, **kwargs):
        raise RuntimeError(f"{cls.__name__} is not installed")


class Module(types.ModuleType):
    __getattr__ = stand_in


class Finder(importlib.abc.Loader):
    def find_spec(self, name, path=None, target=None):
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if name.partition(".")[0] in ABSENT else None

    def create_module(self, spec):
        return Module(spec.name)

    def exec_module(self, module):
        pass


class Allocations(TorchDispatchMode):
    """Notes the storage of each tensor that is made from no other."""

    def __init__(self, note):
        super().__init__()
        self.note = note

    def __torch_dispatch__(self, operation, kinds, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.is_cpu and not any(map(torch.is_tensor, args)):
            self.note(result.untyped_storage())
        return result


class MemorySaver:
    """As with torch_memory_saver, paused memory is unusable, and comes back empty unless its region has a backup."""

    enabled = True
    disable = staticmethod(contextlib.nullcontext)

    def __init__(self):
        self.regions, self.backups = weakref.WeakKeyDictionary(), {}

    def region(self, tag, enable_cpu_backup=False):
        return Allocations(lambda storage: self.regions.setdefault(storage, (tag, enable_cpu_backup)))

    def pause(self, tag):
        found = [(storage, kept) for storage, (own, kept) in self.regions.items() if own == tag]
        self.backups[tag] = [(storage, storage.clone() if kept else None) for storage, kept in found]
        for storage, _ in found:
            storage.fill_(255)  # NaN, in every floating-point type

    def resume(self, tag):
        for storage, backup in self.backups.pop(tag):
            storage.fill_(0) if backup is None else storage.copy_(backup)


def unpinned(make):
    return functools.wraps(make)(lambda *args, pin_memory=False, **kwargs: make(*args, **kwargs))


def without_videos(parts):
    return classmethod(lambda cls: [name for name in parts(cls) if name != "video_processor"])


# At the top level, because the server's workers import this file again.
transformers.utils.import_utils.is_torchvision_available()  # It caches "no" before the stand-in exists.
sys.meta_path.append(Finder())
IMAGES = "sglang.srt.multimodal.exact_gpu_image_preprocess"
sys.modules[IMAGES] = Module(IMAGES)
sys.modules["torch_memory_saver"] = saver = types.ModuleType("torch_memory_saver")
saver.torch_memory_saver, saver.configure_subprocess = MemorySaver(), contextlib.nullcontext
torch.Tensor.pin_memory = lambda tensor, *args, **kwargs: tensor
torch.tensor, torch.zeros = unpinned(torch.tensor), unpinned(torch.zeros)
torch.cuda.cudart = lambda: types.SimpleNamespace(cudaHostRegister=lambda *_: 0)
Processor = transformers.processing_utils.ProcessorMixin
Processor.get_attributes = without_videos(Processor.get_attributes.__func__)

if __name__ == "__main__":
    os.environ.update(
        SGLANG_USE_CPU_ENGINE="1",
        # Without these three it would probe a public route, and listen on every interface.
        SGLANG_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME=os.environ.get("GLOO_SOCKET_IFNAME", "lo"),  # In a pod, a broadcast needs the pod's own.
        SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE=f"file://{tempfile.mkdtemp()}/rendezvous",
        SGLANG_CACHE_DIR=tempfile.mkdtemp(),
        HF_HUB_OFFLINE="1",
        OMP_NUM_THREADS="1",
        TORCHDYNAMO_DISABLE="1",  # A vision tower would compile its rotary embedding.
    )
    from sglang.launch_server import prepare_server_args, run_server

    run_server(prepare_server_args([*sys.argv[1:], *FLAGS.split()]))

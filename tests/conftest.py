import gc
from importlib.util import find_spec

import pytest
import torch

from mopd.config.config_file import load_config
from mopd.launch.local.reporter import LOGGING, Reporter
from mopd.launch.local.run import run
from mopd.launch.local.sharing import shared_nursery
from mopd.models import quantization
from redis_server import RedisServer
from support import write_model

pytest_plugins = [
    "episodes.tool_calling",
    "image_passes",
    "models.tuned_paths",
    "object_store",
    "released.stored_run",
    "runs.mirrored",
    "trainer.saving",
]

# The models are tiny, so a second thread only competes with the services that the tests start.
torch.set_num_threads(1)
if find_spec("bitsandbytes"):  # The tests' own calls of peft and transformers would let it fetch a kernel.
    quantization.import_library()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"nursery", "object_store"} & set(item.fixturenames):
            item.add_marker("slow")


def pytest_unconfigure():
    gc.collect()  # gRPC's servers cannot be freed once Python has begun to exit, and say so on standard error.


@pytest.fixture(scope="session")
def redis_url(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server.url


@pytest.fixture(scope="session")
def nursery():
    """The runs that this process starts fork their services from one nursery, which saves each of them the imports."""
    with shared_nursery(300):
        yield


@pytest.fixture(scope="session")
def train(nursery):
    """Runs a config as `mopd run` does, and returns its messages."""

    def train(path, *overrides):
        said = []
        run(load_config(path, overrides), "test", Reporter(said.append, said.append, LOGGING.progress_bar))
        return "\n".join(said)

    return train


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Three random models with one tokenizer."""
    folder = tmp_path_factory.mktemp("models")
    return {name: write_model(folder / name, seed=seed) for seed, name in enumerate(["student", "left", "right"])}

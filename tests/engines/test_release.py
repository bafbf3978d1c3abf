"""The torch engine gives up its memory, and takes it again."""

import gc
import weakref

import numpy as np
import pytest
import torch

from cuda_stand_ins import use_graphs
from engines.driving import never_stop
from loops import in_a_loop
from mopd.config import LoraConfig, ModelConfig, TorchEngineConfig
from mopd.engines import Query, Request, Served, running
from mopd.engines.torch.engine import TorchEngine
from mopd.models import fast_paths, lora, token_rows
from mopd.models.parking import Parking
from mopd.samples.prompt import Prompt
from support import ids, load_engine, load_tokenizer, write_model

QUERY = Query(Prompt(ids(5)), ids(9, 1), np.zeros((9, 0), np.int32))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """In float32 its weights have memory of their own, as on a GPU, and are not mapped from the file."""
    return write_model(tmp_path_factory.mktemp("model"), dtype=torch.bfloat16, edit=never_stop)


def held_bytes(engine):
    module = engine.model.module
    return sum(tensor.untyped_storage().nbytes() for tensor in (*module.parameters(), *module.buffers()))


async def leave_and_return(engine):
    for _ in range(2):
        await engine.release()
        assert held_bytes(engine) == 0
    for _ in range(2):
        await engine.resume()


def test_views_of_a_parked_tensor_come_back_and_only_what_has_changed_is_copied_out_again():
    frozen, trained, parking = torch.arange(12.0), torch.zeros(3, dtype=torch.bfloat16), Parking(torch.device("cpu"))
    view = frozen.view(3, 4).t()[1:]
    for _ in range(2):
        parking.park([view, frozen, trained], changed=[trained])
        assert view.untyped_storage().nbytes() == trained.untyped_storage().nbytes() == 0
        parking.fetch()
        assert view.tolist() == [[1, 5, 9], [2, 6, 10], [3, 7, 11]]
        frozen += 1
        trained += 1
    assert trained.tolist() == [2, 2, 2]


@pytest.mark.parametrize("adapter", [None, LoraConfig(rank=2)])
@in_a_loop
async def test_a_student_comes_back_with_the_version_that_it_had(path, adapter):
    served = Served(ModelConfig(model=path), load_tokenizer(path), adapter, takes_turns=True)
    engine, seen = TorchEngine.create(TorchEngineConfig(device="cpu"), served), set()
    module = engine.model.module
    await leave_and_return(engine)  # before it runs
    async with running(engine):
        for number in (1, 2, 3):
            trained = lora.adapter_parameters(module) if adapter else dict(module.named_parameters())
            version = {name: torch.randn_like(parameter) / 5 for name, parameter in trained.items()}
            if adapter and number == 2:  # The next version puts these rows back.
                keys = map(token_rows._key, ["model.embed_tokens", "lm_head"])
                version |= {key: torch.ones(1, 32) for key in keys} | {token_rows.IDS: torch.tensor([ids(5)[0]])}
            await engine.load(version, number)
            before, *_ = await engine.score(QUERY)
            await leave_and_return(engine)
            np.testing.assert_array_equal((await engine.score(QUERY))[0], before)
            assert (await engine.generate(Request(QUERY.prompt, 1))).versions.tolist() == [number]
            seen.add(before.tobytes())
    assert len(seen) == 3


@in_a_loop
async def test_its_caches_and_graphs_go_too(path, monkeypatch, verdicts):
    monkeypatch.setenv(fast_paths.SWITCHED_ON, "static_decoding,cuda_graphs")
    graphs = use_graphs(monkeypatch)
    engine, request = load_engine(path), Request(Prompt(ids(130)), 10, episode="one")
    graphs.clear()
    async with running(engine):
        before = await engine.generate(request)
        caches = [engine._decoder._cache.layers, engine._past._episodes["one"].layers]
        held = [*graphs, *(part for layers in caches for parts in layers.values() for part in parts.values())]
        assert graphs and len(held) == len(graphs) + 8
        held, caches, graphs[:] = list(map(weakref.ref, held)), [], []
        await leave_and_return(engine)
        gc.collect()
        assert not any(reference() is not None for reference in held)
        np.testing.assert_array_equal((await engine.generate(request)).logprobs, before.logprobs)
    assert graphs

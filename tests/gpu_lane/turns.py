"""A role that gives up its turn must really free its memory. The model and SGLang lanes rehearse this on a CPU."""

import asyncio
import gc
from functools import partial

import numpy as np
import torch
from safetensors.torch import load_file

from mopd.config import ModelConfig, SglangEngineConfig, TimeoutsConfig, TorchEngineConfig
from mopd.engines import Query, Request, Served, create_engine, running
from mopd.samples.prompt import Prompt
from mopd_trainer.learning.residence import Residence
from rig import flat_weights, make_learner, teacher_client, teacher_service
from support import ids, load_tokenizer, make_config, scored_sample, write_model

# On a GPU, the weights must be far larger than the steps in which the driver hands out memory.
SHAPES = {
    "cuda": {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 16},
    "cpu": {"hidden_size": 128, "intermediate_size": 512},
}
QUERY = Query(Prompt(ids(9)), ids(20, 1), np.zeros((20, 0), np.int32))
LEFT_OVER = 0.05  # of the weights' size


def write(folder, device, seed=0):
    """Returns a model and the number of its weights. They are in bf16, so a CPU does not leave them in their file."""
    path = write_model(folder, seed, dtype=torch.bfloat16, initializer_range=0.02, **SHAPES[device])
    return path, sum(tensor.numel() for tensor in load_file(folder / "model.safetensors").values())


def in_tensors(device):
    """This process's bytes. On a CPU, the host's copies are told apart by their being mapped."""
    gc.collect()
    if device == "cuda":
        return torch.cuda.memory_allocated()
    storages = {
        item.untyped_storage()
        for item in gc.get_objects()
        if type(item) in (torch.Tensor, torch.nn.Parameter)
        and item.is_cpu
        and item.layout == torch.strided
        and not item.is_mkldnn
    }
    return sum(storage.nbytes() for storage in storages if storage.resizable())


def in_use(device):
    """What the driver cannot give to another process."""
    if device == "cpu":
        return in_tensors(device)
    free, total = torch.cuda.mem_get_info()
    return total - free


async def check_turns(engine, size, used, left=lambda: 0):
    """`used` is awaited for the bytes in use. Twice, since the first release makes the host's copy."""
    request = Request(QUERY.prompt, 12, temperature=0)
    answer, scores = await engine.generate(request), (await engine.score(QUERY))[0]
    for _ in range(2):
        awake = await used()
        await engine.release()
        assert awake - await used() >= (1 - LEFT_OVER) * size and left() < LEFT_OVER * size
        await engine.resume()
        np.testing.assert_array_equal((await engine.generate(request)).tokens, answer.tokens)
        np.testing.assert_allclose((await engine.score(QUERY))[0], scores, atol=1e-5)


def _served(path):
    return Served(ModelConfig(model=path), load_tokenizer(path), takes_turns=True)


def check_torch_engine(folder, device):
    (path, weights), config = write(folder / "model", device), TorchEngineConfig(device=device, dtype="float32")

    async def main():
        before, engine = in_tensors(device), await create_engine(config, _served(path), TimeoutsConfig())
        async with running(engine):
            await check_turns(
                engine, 4 * weights, lambda: asyncio.to_thread(in_use, device), lambda: in_tensors(device) - before
            )

    asyncio.run(main())


def check_sglang(folder, command):
    path, weights = write(folder / "model", "cuda")

    async def main():
        config = SglangEngineConfig(command=command, memory_share=0.5)
        async with running(engine := await create_engine(config, _served(path), TimeoutsConfig())):
            # Its cache takes what the weights leave of its share, and both must go.
            size = max(2 * weights, 0.4 * torch.cuda.mem_get_info()[1])
            await check_turns(engine, size, partial(asyncio.to_thread, in_use, "cuda"))

    asyncio.run(main())


def check_teachers(folder, models, device):
    """Of four teachers, only one at work and the next are ever on the device."""
    written = {name: write(folder / name, device, seed) for seed, name in enumerate(["left", "right", "up", "down"])}
    engine = f"engine: {{device: {device}, dtype: float32}}"
    settings = [f"teachers.{name}={{model: {path}, {engine}}}" for name, (path, _) in written.items()]
    settings += [f"domains.{name}={{train: {folder}/a-train.jsonl}}" for name in ("up", "down")]
    config, sample = make_config(folder, models, "placement=teacher_turns", *settings), scored_sample(20, 0)

    async def serve(*names):
        """Two rounds of scores, and the most that the service held after any."""
        before, scores, held = in_tensors(device), [], []
        async with teacher_service(config, *names) as host:
            for client in 2 * [teacher_client(name, host.address) for name in names]:
                scores.append((await client.score(sample))[0])
                held.append(in_tensors(device) - before)
        return scores, max(held)

    (alone, _), one = asyncio.run(serve("left"))
    scores, four = asyncio.run(serve(*written))
    assert one >= 2 * written["left"][1] and four < 2.5 * one
    np.testing.assert_allclose([alone, *scores[4:]], [scores[0], *scores[:4]], atol=1e-5)
    assert len({each.tobytes() for each in scores[:4]}) == 4


def check_trainer(folder, models, device, *overrides):
    path, weights = write(folder / "model", device)
    settings = [f"training={{device: {device}, dtype: float32, learning_rate: 1e-4}}", *overrides]
    config = make_config(folder, models | {"student": path}, *settings)

    def train(takes_turns):
        before, learner = in_tensors(device), make_learner(config)
        start, residence = flat_weights(learner).cpu().numpy().copy(), Residence(learner)
        for update in (1, 2, 3):  # Adam's state appears in the first.
            learner.step(update, [[scored_sample(20, update)]])
            if takes_turns:
                awake = in_use(device)
                residence.release()
                assert awake - in_use(device) >= (1 - LEFT_OVER) * 4 * weights
                assert in_tensors(device) - before < LEFT_OVER * 4 * weights
                residence.resume()
        return flat_weights(learner).cpu().numpy() - start

    expected = train(takes_turns=False)
    assert np.linalg.norm(train(takes_turns=True) - expected) < 0.01 * np.linalg.norm(expected)

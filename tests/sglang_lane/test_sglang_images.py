"""Images on a real SGLang server on a CPU. Its CPU build runs Qwen2.5-VL, and has no kernels for Qwen3.5."""

import asyncio
import json
from pathlib import Path

import pytest

from engines.shown import favouring, largest_difference, prompts
from mopd.base.errors import InputError, RunError
from mopd.config import ModelConfig, SamplingConfig, SglangEngineConfig, TimeoutsConfig, TorchEngineConfig
from mopd.engines import Request, Served, create_engine
from mopd.engines.sglang import engine as sglang_engine
from mopd.engines.sglang import images
from mopd.text.tokenizer import Tokenizer
from rig import rig, running
from support import load_tokenizer, make_config, write_rows
from vision_models import FAMILIES, IMAGE, write_picture, write_seeing

ROOT = Path(__file__).parents[2]
COMMAND = [str(ROOT / ".tools/sglang/bin/python"), str(ROOT / "scripts/sglang_cpu/launch.py")]
PROCESSOR = {"min_pixels": 9000, "image_std": [0.2, 0.3, 0.4]}
TIMEOUTS = TimeoutsConfig(engine=60, reconnect=1, startup=400)

pytestmark = [pytest.mark.timeout(900), pytest.mark.slow]


@pytest.fixture(autouse=True)
def real_patches(monkeypatch):
    """SGLang takes patches of any other size for features that it need not compute."""
    family, size = FAMILIES["qwen2_5_vl"], {"shortest_edge": 3136, "longest_edge": 20000}
    monkeypatch.setitem(family, "images", family["images"] | {"patch_size": 14, "size": size})
    monkeypatch.setitem(family["config"][2], "patch_size", 14)
    monkeypatch.setitem(family["config"][2], "window_size", 56)


def write(folder, seed, logit=-10):
    return write_seeing(folder, "qwen2_5_vl", seed, favouring([IMAGE, -3], logit))


def served(path, processor=PROCESSOR):
    source = ModelConfig(model=path, processor=processor)
    return Served(source, Tokenizer(source, SamplingConfig()))


async def assert_agrees(engine, path, shown):
    local = await create_engine(TorchEngineConfig(device="cpu", dtype="float32"), served(path), TIMEOUTS)
    async with running(local.run()):
        print("largest difference:", difference := await largest_difference(engine, local, shown, candidates=4))
    assert difference < 1e-4


async def assert_trains(folder, models, student, url):
    """The student is its own teacher at the same server, and its tower is trained."""
    rows = [{"prompt": "What?", "image": write_picture(folder / f"row-{n}.png", n).name} for n in range(3)]
    attached = {"type": "sglang", "url": url, "admin_key_env": "TEAM_KEY", "dtype": "float32"}
    model, data = {"model": student, "processor": PROCESSOR}, write_rows(folder / "a.jsonl", [*rows, {"prompt": "So?"}])
    settings = {"student": model, "teachers": {"a": model | {"engine": attached}}, "rollout.engine": attached}
    settings |= {"domains": {"a": {"train": data, "holdout": None, "samples_per_update": 4}}}
    settings |= {"objective": {"type": "topk_kl", "top_k": 4}, "training.train_tower": True}
    async with rig(make_config(folder, models, *(f"{k}={json.dumps(v)}" for k, v in settings.items()))) as system:
        for _ in range(2):
            row, samples = await system.update()
            print("update:", row["logprob_mismatch"], row["reverse_kl"])
            assert sum(len(sample.prompt.images) for sample in samples) == 3
            assert row["logprob_mismatch"] < 1e-4 and abs(row["reverse_kl"]) < 1e-4


def test_the_server_reads_images_as_the_torch_engine_and_the_trainer_do(tmp_path, models, monkeypatch):
    monkeypatch.setattr(sglang_engine, "PIECE_TOKENS", 4)
    monkeypatch.setattr(images, "SPAN_SCORES", 40)
    monkeypatch.setenv("TEAM_KEY", "a-test-key")
    first, second, eager = write(tmp_path / "first", 0), write(tmp_path / "second", 1), write(tmp_path / "eager", 0, 10)
    shown = prompts(tmp_path, served(first).tokenizer)

    async def main():
        config = SglangEngineConfig(command=COMMAND, dtype="float32", admin_key_env="TEAM_KEY")
        async with running((engine := await create_engine(config, served(first), TIMEOUTS)).run()):
            await assert_agrees(engine, first, shown)
            await engine.load_base(second)  # The server must not keep the old tower's features.
            await assert_agrees(engine, second, shown)

            await engine.load_base(eager)
            for answer in await asyncio.gather(*(engine.generate(Request(shown[0], 8, heat)) for heat in (0.0, 1.0))):
                assert not set(answer.tokens.tolist()) & set(load_tokenizer(eager).processor.unsampled)

            attached = SglangEngineConfig(url=engine.server.url)
            with pytest.raises(InputError, match=r"other `processor` settings; start it with .* --mm-process-config"):
                await create_engine(attached, served(first, {"min_pixels": 9000}), TIMEOUTS)
            other = await create_engine(attached, served(first, None), TIMEOUTS)
            with pytest.raises(RunError, match=r"read \d+ tokens that are not the \d+ of a prompt with images; start"):
                await other.generate(Request(prompts(tmp_path, load_tokenizer(first))[0], 4))
            await other.server.close()

            await engine.load_base(first)
            await assert_trains(tmp_path, models, first, engine.server.url)

    asyncio.run(main())

"""bitsandbytes' CUDA kernels under `quantize`."""

import asyncio

import pytest
import torch

from gpu_lane.devices import CUDA, needs
from models.quantized import KINDS
from mopd.config import TeacherConfig
from mopd.models.batch import Pair
from mopd.prepare.quantized_teachers import compare
from mopd.samples.prompt import Prompt
from rig import rig
from support import ids, load_tokenizer, make_config, write_model


@needs(1)
@pytest.mark.parametrize("kind", KINDS)
def test_a_quantised_run_takes_the_fast_paths_and_the_sampler_stays_close(tmp_path, models, verdicts, kind):
    quantized = [f"student.quantize={kind}", "student.lora.rank=4", f"teachers.left.quantize={kind}"]

    async def main():
        async with rig(make_config(tmp_path, models, *CUDA, *quantized)) as system:
            return [(await system.update())[0] for _ in range(3)]

    assert all(row["logprob_mismatch"] < 0.1 and row["skipped"] is None for row in asyncio.run(main()))
    assert {verdicts[name] for name in ("compiled_layers", "cuda_graphs")} == {"used"}


@needs(1)
def test_a_teacher_is_measured_as_on_a_cpu_without_its_original_on_the_gpu(tmp_path):
    path = write_model(tmp_path, hidden_size=1024, intermediate_size=4096, num_hidden_layers=16, initializer_range=0.02)
    teacher = TeacherConfig(model=path, quantize="nf4", engine={"dtype": "float32"})
    asked = teacher, load_tokenizer(path), {"a": [Pair(Prompt(ids(8)), ids(32, 1))]}
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    found = compare(*asked, torch.device("cuda"))["a"]
    assert torch.cuda.max_memory_allocated() - before < (tmp_path / "model.safetensors").stat().st_size / 4
    assert found["kl"] == pytest.approx(compare(*asked, torch.device("cpu"))["a"]["kl"], rel=0.05)

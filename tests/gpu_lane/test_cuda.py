"""What only a GPU can show. `make test-gpu` runs these."""

import asyncio

import pytest
import torch
from safetensors.torch import load_file

from architectures import PRODUCTION, write_architecture
from gpu_lane.devices import CUDA, needs
from launching import mopd, read_json, read_lines, write_config
from mopd_trainer.ranks import Ranks
from planning import estimate_gpus
from rig import make_learner, rig
from support import make_config, scored_sample, write_model

TUNED = {"packing", "variable_length_attention", "compiled_layers"}


@needs(1)
@pytest.mark.parametrize("overrides", [[], ["student.lora.rank=4"]], ids=["full", "lora"])
@pytest.mark.parametrize("kind", PRODUCTION)
def test_in_bf16_the_sampler_stays_close_to_the_trainer(tmp_path, models, kind, overrides):
    config = make_config(
        tmp_path, {**models, "student": write_architecture(tmp_path / "base", kind)}, *CUDA, *overrides
    )

    async def main():
        async with rig(config) as system:
            assert system.engine.model.module.dtype == torch.bfloat16
            assert {(p.device.type, p.dtype) for p in system.learner.student.parameters} == {("cuda", torch.float32)}
            return [(await system.update())[0] for _ in range(3)]

    assert all(row["logprob_mismatch"] < 0.1 and row["skipped"] is None for row in asyncio.run(main()))


@needs(1)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_memory_estimate_covers_a_real_update(tmp_path, models, checkpointing):
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 16}
    student = write_model(tmp_path / "student", initializer_range=0.02, max_position_embeddings=4096, **sizes)
    config = make_config(
        tmp_path, {**models, "student": student}, *CUDA, f"training.activation_checkpointing={checkpointing}"
    )
    torch.cuda.reset_peak_memory_stats()
    learner = make_learner(config, Ranks(torch.device("cuda")))
    for update in (1, 2):
        learner.step(update, [[scored_sample(1000, seed)] for seed in range(8)])
    estimate = estimate_gpus(config, 1, 80 * 2**30, 1024).phases[0][""]["training"]
    assert 0.3 * estimate < torch.cuda.max_memory_allocated() < estimate


@needs(1)
def test_on_a_gpu_the_doctor_finds_that_every_fast_path_agrees():
    report = mopd("doctor").stdout
    paths = [*TUNED, "cuda_graphs", "fused_loss", "grouped_experts", "packed_mixers"]
    assert "not used" not in report and all(path in report for path in paths), report


@needs(1)
def test_a_whole_run_shares_one_gpu(tmp_path, models):
    sharing = [f"{key}.gpus=[0]" for key in ("training", "rollout", "teachers.left", "teachers.right")]
    mopd("run", write_config(tmp_path, models), *CUDA, *sharing, "training.memory_share=0.2", "training.updates=20")
    rows = read_lines(tmp_path / "run/metrics.jsonl")
    assert read_json(tmp_path / "run/summary.json")["status"] == "completed"
    for role, verdicts in read_json(tmp_path / "run/manifest.json")["fast_paths"].items():
        assert set(verdicts.values()) == {"used"} and verdicts.keys() >= TUNED, (role, verdicts)
    assert sum(row["loss"] for row in rows[-3:]) < sum(row["loss"] for row in rows[:3])


@needs(2)
def test_fsdp_over_nccl_gives_the_weights_of_one_rank_and_resumes_on_one(tmp_path, models):
    sft = [
        "run",
        write_config(tmp_path, models),
        *CUDA,
        "objective.type=sft",
        "training.optimizer=sgd",
        "training.dtype=float32",
    ]
    sft += ["domains.a.eval=null", "domains.b.eval=null", "training.updates=4"]
    mopd(*sft, f"output={tmp_path / 'one'}")
    mopd(*sft, f"output={tmp_path / 'two'}", "training.ranks=2", "training.updates=2")
    mopd(*sft, f"output={tmp_path / 'two'}")
    torch.testing.assert_close(
        *(load_file(tmp_path / n / "model/model.safetensors") for n in ("one", "two")), atol=1e-4, rtol=0
    )


@needs(2)
@pytest.mark.parametrize("overrides", [[], ["student.lora.rank=4"]], ids=["full", "lora"])
def test_a_sharded_trainer_in_bf16_stays_close_to_the_sampler(tmp_path, models, overrides):
    mopd("run", write_config(tmp_path, models), *CUDA, "training.ranks=2", "training.max_lag=0", *overrides)
    assert all(
        row["logprob_mismatch"] < 0.1 and not row["skipped"] for row in read_lines(tmp_path / "run/metrics.jsonl")
    )

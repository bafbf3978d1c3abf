"""Teachers of every kind take turns in one process."""

import torch

from architectures import write_architecture
from cuda_stand_ins import use_flash_attention
from loops import in_a_loop
from mopd.models import fast_paths
from mopd.models.kernels import compiled
from mopd_teacher import rota
from support import WORDS, write_adapter, write_model
from teachers.comparing import assert_as_apart, config_of, results

ENGINE = "engine: {device: cpu, dtype: float32, batch_tokens: 256}"


@in_a_loop
async def test_each_kind_scores_and_answers_to_the_last_bit_as_it_does_apart(tmp_path, models, monkeypatch):
    monkeypatch.setattr(rota, "LINGER_SECONDS", 0.02)

    def stored(name, kind="llama", **settings):  # Weights that are widened from bf16 are not mapped from their file.
        return write_architecture(tmp_path / name, kind, len(name), dtype=torch.bfloat16, **settings)

    base, wide = stored("base"), {"hidden_size": 256, "intermediate_size": 256, "num_key_value_heads": 4}
    teachers = {kind: f"model: {stored(kind, kind)}" for kind in ("qwen3_moe", "lfm2", "deepseek_v3", "gpt2")}
    teachers |= {
        "prepacked": f"model: {stored('prepacked', **wide)}",
        "quantised": f"model: {stored('quantised', hidden_size=64)}, quantize: int8",
        "mapped": f"model: {models['left']}",
        "foreign": f"model: {write_model(tmp_path / 'foreign', words=[*WORDS[:4], *WORDS[:3:-1], 'more'])}",
        "first": f"model: {base}, adapter: {write_adapter(tmp_path / 'first', base, 1)}",
        "second": f"model: {base}, adapter: {write_adapter(tmp_path / 'second', base, 2)}",
    }
    await assert_as_apart(tmp_path, models, {name: f"{own}, {ENGINE}" for name, own in teachers.items()}, 14)


@in_a_loop
async def test_teachers_of_one_shape_share_their_compiled_graphs(tmp_path, models, monkeypatch, verdicts):
    graphs = []
    monkeypatch.setattr(compiled, "BACKEND", lambda graph, _inputs: graphs.append(graph) or graph)
    monkeypatch.setenv(fast_paths.SWITCHED_ON, "all")
    use_flash_attention(monkeypatch)
    paths = {name: write_model(tmp_path / name, seed, dtype=torch.bfloat16) for seed, name in enumerate("xyz")}
    counts = []
    torch._dynamo.reset()
    for names in ("x", "xyz"):
        teachers = {name: f"model: {paths[name]}, {ENGINE}" for name in names}
        _, copies = await results(config_of(tmp_path, models, teachers, "placement=teacher_turns"))
        counts.append(len(graphs))
    assert copies >= 2 and counts[0] == counts[1] > 0
    assert verdicts[compiled.NAME] == verdicts["compiled_decoding"] == "used"

"""`quantize`. The other families, several ranks and whole runs are in the lanes."""

import asyncio
import sys
import threading
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file

from architectures import write_architecture
from engines.driving import use
from models.quantized import KINDS, by_transformers, chosen, logprobs, query, teacher_engine
from models.storage import change_config, load
from models.teacher_adapters import ALONE
from mopd import hub
from mopd.base.errors import InputError, RunError
from mopd.base.run_folder import RunFolder, write_document
from mopd.config import ModelConfig, StudentConfig, TeacherConfig
from mopd.evaluation.loading import KnownModels
from mopd.models import quantization
from mopd.models.batch import Pair
from mopd.prepare import quantized_teachers
from mopd.prepare.checks.check import check
from mopd.prepare.checks.quantized import check_quantized
from mopd.rpc.clients.teacher import TeacherClient
from mopd.runs.manifest import public_settings
from mopd.runs.plan import plan_run
from mopd.samples.prompt import Prompt
from mopd.v1.generation_pb2 import Answer
from rig import rig
from support import ids, load_tokenizer, make_config, write_adapter, write_model

QUERIES = [query(Prompt(ids(3 + n, n)), ids(9 - n, 10 + n)) for n in range(3)]
CPU = torch.device("cpu")


@pytest.mark.parametrize("kind", KINDS)
def test_a_teacher_scores_as_transformers_does_and_has_the_size_that_is_planned(tmp_path, kind):
    path = write_model(tmp_path, hidden_size=48, attention_bias=True)  # A block of nf4 then spans rows.
    engine, theirs, original = teacher_engine(path, kind), by_transformers(path, kind), load(path)
    for asked, (scores, *_) in zip(
        QUERIES, use(engine, lambda: asyncio.gather(*map(engine.score, QUERIES))), strict=True
    ):
        np.testing.assert_allclose(scores, chosen(theirs, asked), atol=1e-4)
        assert np.abs(scores - chosen(original, asked)).max() > 5e-3
    planned = quantization.weight_bytes(hub.skeleton(ModelConfig(model=path), torch.float32), kind, 4)
    assert planned == sum(tensor.nbytes for tensor in engine.model.module.state_dict().values())


@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_has_the_gradient_of_its_weight_and_does_not_keep_that(models, kind):
    with quantization.afterwards(module := load(models["student"]), kind, CPU):
        layer, inputs, kept = module.model.layers[0].mlp.up_proj, torch.randn(2, 5, 32, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        outputs = layer(inputs)
    assert {tensor.data_ptr() for tensor in kept} == {layer.codes.data_ptr(), layer.scales.data_ptr()}
    ours, plain = (torch.autograd.grad(each.square().sum(), inputs) for each in (outputs, inputs @ layer.weight.T))
    torch.testing.assert_close(ours, plain, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "objective"), [("nf4", "advantage"), ("int8", "ppo")])
def test_the_sampler_agrees_with_the_trainer_on_a_quantised_base(tmp_path, models, kind, objective):
    qlora = [f"student.quantize={kind}", "student.lora.rank=4", f"objective.type={objective}"]

    async def main():
        async with rig(make_config(tmp_path, models, *qlora)) as system:
            held = [system.engine.model.module, system.learner.student.module]
            assert [len(quantization.layers_of(module)) for module in held] == [14, 14]
            return [(await system.update())[0] for _ in range(2)]

    for row in asyncio.run(main()):
        assert row["logprob_mismatch"] < 1e-5
        assert row["grad_norm"] > 0.01 or objective == "ppo"
    assert all(".lora_" in name for file in tmp_path.glob("run/2/*.safetensors") for name in load_file(file))


def test_a_model_that_bitsandbytes_stored_has_a_gradient_after_a_pass_without_one(tmp_path):
    by_transformers(write_model(tmp_path / "plain", hidden_size=64), "nf4").save_pretrained(tmp_path / "stored")
    layer = hub.load_module(ModelConfig(model=str(tmp_path / "stored")), torch.float32).model.layers[0].mlp.up_proj
    layer(inputs := torch.ones(2, 64))
    assert torch.autograd.grad(layer(inputs.requires_grad_()).sum(), inputs)[0].any()


def test_adapters_share_a_quantised_base(tmp_path, models):
    adapters = {name: write_adapter(tmp_path / name, models["student"], seed) for seed, name in enumerate("ab")}
    engine = teacher_engine(models["student"], "nf4", adapters)
    asked = [query(QUERIES[0].prompt, QUERIES[0].response, name) for name in adapters]
    for one, (scores, *_) in zip(asked, use(engine, lambda: asyncio.gather(*map(engine.score, asked))), strict=True):
        base = by_transformers(models["student"], "nf4").dequantize()
        theirs = peft.PeftModel.from_pretrained(base, adapters[one.adapter])
        np.testing.assert_allclose(scores, chosen(theirs, one), atol=1e-4)


def test_the_distance_from_the_original_is_exact(models):
    path, pairs = models["left"], [Pair(asked.prompt, asked.response) for asked in QUERIES]
    teacher = TeacherConfig(model=path, quantize="nf4")
    found = quantized_teachers.compare(teacher, load_tokenizer(path), {"a": pairs}, CPU)
    ours, theirs = (
        np.concatenate([logprobs(model, pair.prompt.ids, pair.response) for pair in pairs])
        for model in (by_transformers(path, "nf4"), load(path))
    )
    kl, same = (np.exp(ours) * (ours - theirs)).sum(1).mean(), (ours.argmax(1) == theirs.argmax(1)).mean()
    assert kl > 0.01 and 0 < same < 1
    assert found == {"a": {"kl": pytest.approx(kl, abs=1e-5), "same_top_token": pytest.approx(same), "tokens": 24}}


@pytest.mark.parametrize("awaited", ["answers of the quantised teacher left", "comparison of teacher left"])
def test_a_hang_in_measuring_the_distance_ends_at_a_deadline(tmp_path, models, monkeypatch, awaited):
    async def solve(_client, questions, **_options):
        await asyncio.sleep(20 * awaited.startswith("answers"))
        return [Answer() for _ in questions.prompts]

    settings = ["teachers.left.quantize=int8", "timeouts={startup: 0.05, evaluation: 0.05}"]
    config, over = plan_run(make_config(tmp_path, models, *settings)).config, threading.Event()
    config.output.mkdir(exist_ok=True)
    write_document(RunFolder(config.output).manifest, {})
    monkeypatch.setattr(TeacherClient, "solve", solve)
    monkeypatch.setattr(quantized_teachers, "compare", lambda *_: over.wait(20))
    with pytest.raises(RunError, match=rf"waited 0\.1 s \(timeouts\.startup and .*\) for the {awaited}"):
        quantized_teachers.measure(config)
    over.set()


def test_a_reference_is_quantised_as_its_teacher_is_unless_it_is_listed(tmp_path, models):
    def of_reference(*overrides):
        config = make_config(tmp_path, models, "teachers.left.quantize=nf4", *overrides)
        return config.teachers[config.teaching.references["left"]].quantize

    assert of_reference(f"teachers.left.extrapolate.reference={models['student']}") == "nf4"
    assert of_reference("teachers.left.extrapolate.reference=right") is None


def test_a_command_quantises_an_adapters_base_if_the_config_does_for_that_adapter(tmp_path, models):
    base, run = models["student"], RunFolder(tmp_path / "run")
    merge = write_model(run.start / "merge-0123456789ab")
    own, left, right = run.root / "adapter", tmp_path / "left", tmp_path / "right"
    for adapter, trained_on in {own: merge, left: base, right: base}.items():
        peft.LoraConfig(base_model_name_or_path=trained_on).save_pretrained(adapter)
    teachers = [
        f"teachers.left={{model: {base}, adapter: {left}}}",
        f"teachers.right={{model: {right}, quantize: int8}}",
    ]
    config = make_config(tmp_path, models, "student.quantize=nf4", "student.lora={}", *teachers)
    write_document(run.manifest, {"config": public_settings(config)})
    known = KnownModels(config.student, config.teachers, config.rollout.engine)
    found = [known.find_source(str(model))[0] for model in (own, left, right, run.model)]
    expected = [(merge, "nf4"), (base, None), (base, "int8"), (str(run.model), None)]
    assert [(source.model, source.quantize) for source in found] == expected


@pytest.mark.parametrize(
    ("overrides", "cure"),
    [
        (["student.quantize=nf4"], "add `lora: {}`"),
        (["student.quantize=fp4", "student.lora={}"], "'nf4' or 'int8'"),
        (["student.quantize=nf4", "student.lora={}", "rollout.engine={type: sglang}"], "engine.type to torch"),
        (["teachers.left.quantize=int8", "teachers.left.engine={type: sglang}"], "SGLang cannot apply `quantize`"),
        (["teachers.left={address: '127.0.0.1:1', quantize: nf4}"], "`quantize` needs a `model`"),
    ],
)
def test_what_cannot_be_quantised_is_refused(tmp_path, models, overrides, cure):
    with pytest.raises(InputError, match=cure):
        make_config(tmp_path, models, *overrides)


def test_check_names_the_extra_and_refuses_quantised_files(tmp_path, models, monkeypatch):
    change_config(Path(write_model(tmp_path / "fp8")), quantization_config={"quant_method": "fp8"})
    with pytest.raises(InputError, match=r"teachers\.left.*already quantised with fp8"):
        check(make_config(tmp_path, models | {"left": str(tmp_path / "fp8")}, "teachers.left.quantize=nf4"))
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(InputError, match=r"student.*pip install 'mopd\[quantize\]'"):
        check(make_config(tmp_path, models, "student.quantize=nf4", "student.lora={}"))


def test_a_model_that_is_mostly_experts_gets_a_warning(tmp_path, models):
    path = write_architecture(tmp_path, "qwen3_moe", num_experts=16)
    teachers = {name: TeacherConfig(model=model, quantize="nf4") for name, model in (models | {"moe": path}).items()}
    [warning] = check_quantized(StudentConfig(model=path), teachers, True)
    assert warning.startswith("teachers.moe.quantize: the model keeps")


@pytest.mark.parametrize("kind", ["repeated", "parameters"])
def test_an_adapter_that_needs_the_original_layers_is_refused(tmp_path, models, kind):
    peft.LoraConfig(**ALONE[kind]).save_pretrained(tmp_path)
    teacher = TeacherConfig(model=models["left"], adapter=str(tmp_path), quantize="int8")
    with pytest.raises(InputError, match=r"teachers\.a.*remove `quantize`"):
        check_quantized(StudentConfig(model=models["student"]), {"a": teacher}, True)

import math
import sys

import pytest

from mopd.base.errors import InputError, RunError
from mopd.base.run_folder import RunFolder, read_lines, write_document
from mopd.evaluation import exact_kl
from mopd.evaluation.baseline import score_base
from mopd.evaluation.estimates import recovery
from mopd.evaluation.offline import score_model
from mopd.runs.plan import plan_run
from rollout.replicas import beside_services
from support import fixed_logits, make_config, write_model, write_rows


def test_the_exact_reverse_kl_is_over_the_whole_vocabulary_and_from_each_domains_teacher(tmp_path):
    def model(name, *probabilities):
        logits = {4 + i: math.log(p) for i, p in enumerate(probabilities)}
        return write_model(tmp_path / name, edit=fixed_logits(logits, rest=-100))

    student = model("student", 0.8, 0.1, 0.1)
    models = {"student": student, "left": model("left", 0.5, 0.3, 0.2), "right": student}
    scores = score_model(make_config(tmp_path, models, "evaluation.max_prompts=4"), student, "eval", kl=True)
    expected = 0.8 * math.log(0.8 / 0.5) + 0.1 * math.log(0.1 / 0.3) + 0.1 * math.log(0.1 / 0.2)
    assert [figures["reverse_kl"] for figures in scores.values()] == pytest.approx([expected, 0], abs=1e-5)
    assert {**scores["a"], "reverse_kl": 0} == {
        "failed": 0,
        "metrics": {},
        "score": 0,
        "prompts": 4,
        "truncated": 1,
        "response_tokens": 8,
        "reverse_kl": 0,
    }


def test_the_exact_kl_of_rows_in_one_pass_is_that_of_each_alone_and_a_teacher_is_loaded_once(
    tmp_path, models, monkeypatch
):
    real, loaded = exact_kl.load_in_process, []

    def load(*arguments):
        """This teacher groups the rows in another order than the student does."""
        loaded.append(engine := real(*arguments))
        group = engine.model.micro_batches
        engine.model.micro_batches = lambda *items: [batch[::-1] for batch in group(*items)]
        return engine

    def nats(tokens):
        settings = ["evaluation.max_prompts=6", "domains.b.teacher=left", f"training.micro_batch_tokens={tokens}"]
        scores = score_model(make_config(tmp_path, models, *settings), models["student"], "eval", kl=True)
        return [figures["reverse_kl"] for figures in scores.values()]

    monkeypatch.setattr(exact_kl, "load_in_process", load)
    assert nats(4096) == pytest.approx(nats(1), rel=1e-4)
    assert len(loaded) == 2


def test_the_users_reward_function_gives_the_score_and_its_failure_is_named(tmp_path, models):
    (tmp_path / "mine.py").write_text("def score(response, row): return 1 / row['n']")
    rows = write_rows(tmp_path / "dev.jsonl", [{"prompt": "1", "n": n} for n in (1, 2, 0)])
    overrides = [f"domains.a.task={tmp_path}/mine.py:score", f"domains.a.eval={rows}", "domains.b.eval=null"]
    figures = score_model(make_config(tmp_path, models, *overrides), models["student"], "eval")["a"]
    assert (figures["score"], figures["failed"]) == (0.75, 1)
    assert "dev.jsonl, line 3: " in figures["first_error"] and "ZeroDivisionError" in figures["first_error"]


@pytest.mark.slow
def test_a_model_answers_on_the_engine_of_its_role_if_that_can_be_started(tmp_path, models, capsys):
    """tests/sglang_lane has a server that works. This one exits, with the model that it was given as its last words."""
    (tmp_path / "server.py").write_text("import sys; sys.exit(sys.argv[sys.argv.index('--model-path') + 1][-7:])")
    sglang = f"engine={{type: sglang, command: [{sys.executable}, -S, {tmp_path}/server.py]}}"

    def score(name, *overrides, **options):
        config = make_config(tmp_path, models, "evaluation.max_prompts=1", *overrides)
        return score_model(config, models[name], "eval", **options)["a"]["prompts"]

    for name, role in [("student", "rollout"), ("left", "teachers.left")]:
        with pytest.raises(RunError, match=f"SGLang exited with status 1: .*{name}"):
            score(name, f"{role}.{sglang}")
    assert score("left", f"rollout.{sglang}") == score("student", f"rollout.{sglang}", kl=True) == 1
    assert "warning" not in capsys.readouterr().err
    assert score("student", "rollout.engine={type: sglang, command: [/no/such/python]}") == 1
    assert "rollout.engine.command: there is no SGLang to start here" in capsys.readouterr().err


def test_a_split_that_no_domain_has_is_an_error(tmp_path, models):
    with pytest.raises(InputError, match="no domain of the config has `test` rows"):
        score_model(make_config(tmp_path, models), models["student"], "test")


def test_recovery_is_the_share_of_the_teachers_lead():
    assert recovery(0.1, 0.4, 0.5) == pytest.approx(0.75)
    assert recovery(0.5, 0.4, 0.5) is recovery(0.1, 0.4, None) is None


def test_the_baseline_has_rollouts_engine_even_if_a_teacher_is_the_students_export(tmp_path, models):
    # Only float32 tells these two logits apart.
    earlier = RunFolder(tmp_path / "earlier")
    write_model(earlier.model, edit=fixed_logits({4: 50, 5: 50.01}, rest=-100))
    write_document(earlier.manifest, {})
    named = {**models, "student": str(earlier.root), "left": str(earlier.model)}

    def answers(*overrides):
        config = make_config(tmp_path, named, "evaluation.max_prompts=1", *overrides)
        beside_services(config, lambda config: score_base(plan_run(config).config))
        return [line["response"] for line in read_lines(RunFolder(config.output).samples / "base.jsonl")]

    assert answers("teachers.left.engine.dtype=bfloat16") == answers() != answers("rollout.engine.dtype=bfloat16")

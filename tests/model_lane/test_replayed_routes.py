"""Replay of routes on several ranks, in compiled layers, and through a whole run."""

from pathlib import Path

import pytest
import replay_worker
import torch
from replay_worker import CASES, step

from cuda_stand_ins import use_flash_attention
from engines.driving import generate
from launching import read_lines, write_config
from mopd.engines import Request
from mopd.models import fast_paths
from mopd.models.kernels import compiled
from mopd.samples.prompt import Prompt
from mopd_trainer.ranks import Ranks
from ranked import run_ranks
from replaying import REPLAY, own_routes, reporting_engine, write_mixture
from support import ids

ALONE = Ranks(torch.device("cpu"))
# A loss whose file also notes, in the trainer's process, what the experts receive in each update after the first.
WATCHING = """
import json, sys

def loss(config, logprobs, tokens):
    student = tokens.chosen(logprobs)
    return -(tokens.teacher - student).detach() * (student - tokens.sampler).exp()

if "mopd_trainer.server" in sys.modules and "pytest" not in sys.modules:
    sys.path.insert(0, {tests!r})
    from mopd_trainer.learning.learner import Learner
    from replaying import Received, sent

    def step(self, update, groups, plain=Learner.step):
        seen = vars(self).get("seen") or vars(self).setdefault("seen", Received(self.student.model))
        seen.first, seen.again = set(), set()
        result, samples = plain(self, update, groups), [sample.read() for group in groups for sample in group]
        noted = dict(sent=sorted(sent(samples)), first=sorted(seen.first), again=sorted(seen.again))
        with open({notes!r}, "a") as file:
            print(json.dumps(noted), file=file)
        return result

    Learner.step = step
"""


@pytest.fixture
def path(tmp_path, models):
    return write_config(tmp_path, {**models, "student": write_mixture(tmp_path / "student")})


def test_no_layout_of_the_ranks_changes_the_update_or_its_figures(tmp_path, path):
    run_ranks(replay_worker, 2, tmp_path, path)
    expected = {case: step(path, ALONE, *settings) for case, settings in CASES.items()}
    for rank in range(2):
        for (layout, case), (change, figures) in torch.load(tmp_path / f"rank-{rank}.pt").items():
            torch.testing.assert_close(change, expected[case][0], atol=1e-5, rtol=1e-4, msg=f"{layout}: {case}")
            assert figures == expected[case][1] and figures["route_mismatch"] > 0.9 and change.abs().max() > 1e-3


@pytest.fixture
def programs(monkeypatch, verdicts):
    """The graphs that are traced."""
    torch._dynamo.reset()
    traced, backend = [], torch._dynamo.lookup_backend("aot_eager")
    monkeypatch.setattr(compiled, "BACKEND", lambda graph, inputs: traced.append(graph) or backend(graph, inputs))
    return traced


def routing(programs):
    return [graph for graph in programs if "mlp_modules_gate" in graph.code]


def test_one_program_replays_in_every_layer_and_at_every_size(path, monkeypatch, programs):
    expected = step(path, ALONE, *CASES["recomputed"])
    use_flash_attention(monkeypatch)
    monkeypatch.setenv(fast_paths.SWITCHED_ON, compiled.NAME)
    change, figures = step(path, ALONE, *CASES["recomputed"])
    assert fast_paths.verdicts[compiled.NAME] == "used" and figures == expected[1]
    torch.testing.assert_close(change, expected[0], atol=1e-4, rtol=1e-4)
    assert len(routing(programs)) == 2  # The second is for the sample that has no routes.


def test_a_compiled_static_step_reports_its_routes(tmp_path, monkeypatch, programs):
    monkeypatch.setenv(fast_paths.SWITCHED_ON, "static_decoding,compiled_decoding")
    student = write_mixture(tmp_path / "student")
    requests = [Request(Prompt(ids(3 + i, i)), 20, seed=i, routes_from=0) for i in range(3)]
    for request, answer in zip(requests, generate(reporting_engine(student), requests), strict=True):
        assert (answer.routes == own_routes(student, [*request.prompt.ids, *answer.tokens[:-1]])).all()
    assert fast_paths.verdicts["compiled_decoding"] == "used" and len(routing(programs)) == 1


@pytest.mark.parametrize("setting", ["training.max_lag=2", "rollout.engine.dtype=bfloat16"])
def test_a_run_trains_on_the_samplers_experts_where_the_trainer_would_choose_others(tmp_path, path, train, setting):
    source = WATCHING.format(tests=str(Path(__file__).parents[1]), notes=str(tmp_path / "notes.jsonl"))
    (tmp_path / "watching.py").write_text(source)
    objective = f"objective={{type: custom, loss: '{tmp_path}/watching.py:loss'}}"
    train(path, REPLAY, objective, "training.activation_checkpointing=true", "training.max_lag=0", setting)
    rows, notes = read_lines(tmp_path / "run/metrics.jsonl"), read_lines(tmp_path / "notes.jsonl")
    assert (len(notes), len(rows)) == (2, 3)
    for noted in notes:
        assert noted["sent"] and noted["sent"] == noted["first"] == noted["again"]
    shares = [row["route_mismatch"] for row in rows]
    assert max(shares[1:]) > 0 and (shares[0] == 0 or "bfloat16" in setting)
    assert all(0.25 <= layer["balance"] <= 1 for row in rows for layer in row["expert_layers"].values())

"""The GPU lane's checks, on a CPU, with gloo and with stand-ins for CUDA's kernels."""

import pytest
import torch

from cuda_stand_ins import use_flash_attention, use_graphs
from gpu_lane import hybrid, turns
from mopd.models import fast_paths
from mopd.models.kernels import grouped, prepacked

pytestmark = pytest.mark.usefixtures("verdicts")


@pytest.fixture
def graphs(monkeypatch):
    monkeypatch.setenv(fast_paths.SWITCHED_ON, "static_decoding,cuda_graphs")
    monkeypatch.setattr(grouped, "_must_not_wait", lambda _rows, tokens: tokens <= grouped.FEW_TOKENS)
    use_flash_attention(monkeypatch)
    return use_graphs(monkeypatch)


@pytest.mark.parametrize(("dtype", "inner"), hybrid.PRODUCTS)
def test_grouped_products_replay_in_a_graph(graphs, dtype, inner):
    hybrid.check_recorded_products(torch.device("cpu"), dtype, inner, width=32, count=8)


@pytest.mark.parametrize("overrides", [[], [hybrid.ADAPTER]], ids=["full", "lora"])
def test_it_takes_every_fast_path_and_replays_its_routes(tmp_path, models, graphs, overrides):
    hybrid.check_fast_paths_with_replay(tmp_path, models, "cpu", *overrides)


def test_divided_experts_give_the_weights_of_one_rank(tmp_path, models, train):
    hybrid.check_divided_experts_give_one_ranks_weights(tmp_path, models, "cpu", train)


def test_divided_experts_replay_routes_in_bf16(tmp_path, models, train):
    hybrid.check_divided_experts_replay_routes(tmp_path, models, "cpu", train)


@pytest.fixture
def plain_weights(monkeypatch):
    """Only a CPU rearranges weights, and it does not release those."""
    monkeypatch.setenv(fast_paths.SWITCHED_OFF, prepacked.NAME)


def test_the_torch_engine_frees_its_memory(tmp_path, plain_weights):
    turns.check_torch_engine(tmp_path, "cpu")


def test_teachers_that_wait_hold_no_memory(tmp_path, models, plain_weights):
    turns.check_teachers(tmp_path, models, "cpu")


@pytest.mark.parametrize("overrides", [[], ["student.lora.rank=4"]], ids=["full", "lora"])
def test_the_trainer_frees_its_memory(tmp_path, models, overrides):
    turns.check_trainer(tmp_path, models, "cpu", *overrides)

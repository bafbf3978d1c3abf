"""What stands between a process and its first work on a GPU: the device, its size, the libraries, SGLang's warm-up."""

import asyncio
import resource
import sys
import types
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
import torch
import transformers
from aiohttp import web
from structlog.testing import capture_logs

from architectures import write_architecture
from mopd import hub
from mopd.base.errors import InputError, RunError
from mopd.base.system import GPUS_VARIABLE
from mopd.config import SglangEngineConfig, TimeoutsConfig
from mopd.engines import backend_of
from mopd.engines.sglang import nccl
from mopd.engines.sglang.server import SglangServer
from mopd.launch.pods import gpus
from mopd.models import devices
from mopd.models.model import pick_device
from mopd.prepare.checks.check import check
from mopd.prepare.checks.kernels import check_kernels
from mopd.prepare.memory.estimate import GIB
from mopd.prepare.topology import Topology
from support import free_port, make_config, write_adapter

ON_GPUS = [f"{key}.device=auto" for key in ("training", "rollout.engine", "teachers.left.engine")]


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def test_a_pod_that_cannot_use_its_gpu_names_the_cause_and_never_takes_the_cpu(tmp_path, models, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(devices, "driver_cuda", lambda: (12, 8))
    config = make_config(tmp_path, models, *ON_GPUS)
    with pytest.raises(InputError, match=r"rollout was given 2 GPUs: .* supports CUDA 12\.8"):
        gpus.check_gpus(config, "rollout", 2)
    [warning] = check(config).warnings  # On one machine `auto` may mean the CPU, though not in silence.
    assert "would use its CPU: the driver supports CUDA 12.8" in warning
    assert pick_device("auto").type == "cpu"
    monkeypatch.setenv(GPUS_VARIABLE, "1")
    with pytest.raises(InputError, match=r"supports CUDA 12\.8"):
        pick_device("auto")


def test_a_pod_refuses_gpus_that_are_too_small_for_its_own_role(tmp_path, models):
    transformers.LlamaConfig(num_hidden_layers=4).save_pretrained(tmp_path / "1b")  # 2 GiB in bf16, with no weights
    shared = ["teachers.left.gpus=[0]", "rollout.gpus=[0]", "teachers.left.engine={type: sglang, memory_share: 0.1}"]
    config = make_config(tmp_path, dict.fromkeys(models, str(tmp_path / "1b")), *ON_GPUS, *shared)
    with pytest.raises(InputError, match=r"training needs about .* this pod's have 12\.0"):
        gpus.check_memory(config, "training", 12 * GIB)
    with capture_logs() as events:
        gpus.check_memory(config, "teachers.left", 12 * GIB)
    assert ["over its memory_share" in event["warning"] for event in events] == [True]


def test_a_pod_whose_roles_take_turns_is_checked_for_all_of_them_and_for_its_host_memory(tmp_path, models, monkeypatch):
    transformers.LlamaConfig(num_hidden_layers=4).save_pretrained(tmp_path / "1b")  # 2 GiB in bf16, with no weights
    engine = "engine: {device: auto, prefetch: false}"
    teachers = [f"teachers.{name}={{model: {tmp_path / '1b'}, {engine}}}" for name in ("left", "right")]
    monkeypatch.setattr(gpus, "usable_memory", lambda: 3 * GIB)
    for placement, key in (("turns", "training"), ("teacher_turns", "teachers.left")):
        config = make_config(tmp_path, models, *ON_GPUS, *teachers, f"placement={placement}")
        with pytest.raises(InputError, match=r"of each GPU, and this pod's have 2\.5"):
            gpus.check_memory(config, key, 2.5 * GIB)
        with pytest.raises(InputError, match=r"need about 4\.\d GiB of host memory, and it may use 3\.0"):
            gpus.check_memory(config, key, 40 * GIB)
    gpus.check_memory(config, "training", 2.5 * GIB)


def test_a_pod_that_serves_two_adapters_is_checked_under_the_name_of_either(tmp_path, models):
    adapters = {name: write_adapter(tmp_path / name, models["left"], 0) for name in ("left", "right")}
    teachers = [f"teachers.{name}={{model: {models['left']}, adapter: {path}}}" for name, path in adapters.items()]
    with pytest.raises(InputError, match=r"teachers\.right needs about"):
        gpus.check_memory(make_config(tmp_path, models, *teachers), "teachers.right", GIB / 2)


def test_a_model_that_is_still_to_come_does_not_stop_the_pod(tmp_path, models):
    with capture_logs() as events:
        gpus.check_memory(make_config(tmp_path, models | {"student": str(tmp_path / "later")}, *ON_GPUS), "training", 1)
    assert ["not checked" in event["warning"] for event in events] == [True]


@pytest.mark.parametrize(
    ("limit", "capabilities", "warns"),
    [(2**23, "0", True), (2**23, "4000", False), (resource.RLIM_INFINITY, "0", False)],
)
def test_rdma_needs_a_node_without_a_limit_or_the_capability(tmp_path, monkeypatch, limit, capabilities, warns):
    (tmp_path / "status").write_text(f"CapEff:\t{capabilities:0>16}\nCapBnd:\t0000000000004000\n")
    monkeypatch.setattr(gpus, "STATUS", tmp_path / "status")
    monkeypatch.setattr(gpus, "RDMA_DEVICES", tmp_path / "infiniband")
    monkeypatch.setattr(resource, "getrlimit", lambda _: (limit, limit))
    assert gpus.locked_memory_warning() is None
    gpus.RDMA_DEVICES.mkdir()
    assert ("only 8 MiB" in str(gpus.locked_memory_warning())) == warns


def test_a_hybrid_model_on_a_gpu_is_warned_of_the_kernels_that_it_lacks(tmp_path, models, monkeypatch):
    hybrid = write_architecture(tmp_path / "hybrid", "qwen3_5_moe")
    config = make_config(tmp_path, models | {"student": hybrid, "right": hybrid}, *ON_GPUS)
    assert check_kernels(Topology.of(make_config(tmp_path, models | {"student": hybrid}))) == []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for package in ("fla", "causal_conv1d"):
        monkeypatch.setitem(sys.modules, package, None)
    [warning] = check_kernels(Topology.of(config))  # The left teacher is a Llama, and the right one is on the CPU.
    assert warning.startswith("student: without causal-conv1d and flash-linear-attention,")
    for package in ("fla", "causal_conv1d"):
        monkeypatch.setitem(sys.modules, package, types.ModuleType(package))
    assert check_kernels(Topology.of(config)) == []


def test_a_transformers_older_than_the_package_allows_is_refused(tmp_path, models, monkeypatch):
    assert f'"transformers>={hub.OLDEST_TRANSFORMERS},' in (Path(__file__).parents[2] / "pyproject.toml").read_text()
    monkeypatch.setattr(hub.transformers, "__version__", "5.17.0")
    with pytest.raises(InputError, match=r"transformers 5\.17\.0 is too old"):
        check(make_config(tmp_path, models))


@pytest.mark.parametrize(("theirs", "broadcasts"), [("2.29.7", True), ("2.30.7", False), ("", True)])
def test_an_sglang_with_another_nccl_cannot_join_a_broadcast(tmp_path, monkeypatch, theirs, broadcasts):
    (tmp_path / "nccl").write_text(f"{theirs}\n")
    monkeypatch.setenv(nccl.FILE_VARIABLE, str(tmp_path / "nccl"))
    monkeypatch.setattr(nccl, "_nccl_of", lambda _: "2.29.7")
    obstacle = backend_of(SglangEngineConfig()).broadcast_obstacle()
    assert obstacle is None if broadcasts else "2.29.7 here and 2.30.7 for SGLang" in obstacle


@asynccontextmanager
async def attached(answer, **timeouts):
    """A client of a server that is slow in the way that `answer` says."""
    runner, port = web.ServerRunner(web.Server(answer, handler_cancellation=True)), free_port()
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    server = SglangServer(SglangEngineConfig(url=f"http://127.0.0.1:{port}"), TimeoutsConfig(**timeouts))
    try:
        yield server
    finally:
        await server.close()
        await runner.cleanup()


@pytest.mark.parametrize("last", [200, 404])
def test_nothing_is_sent_to_sglang_until_its_warm_up_has_ended(last):
    pings = [last, 503]

    async def answer(request):
        return web.Response(status=pings.pop() if request.path == "/ping" else 200)

    async def main():
        async with attached(answer) as server:
            await server.start(None)

    asyncio.run(main())
    assert not pings


@pytest.mark.parametrize(("route", "setting"), [("/update_weights_from_disk", "startup"), ("/flush_cache", "engine")])
def test_reading_weights_from_the_volume_has_as_long_as_the_first_load(route, setting):
    async def main():
        async with attached(lambda _: asyncio.Event().wait(), engine=0.01, startup=0.02) as server:
            await server.control(route)

    with pytest.raises(RunError, match=rf"\(timeouts\.{setting}\) for {route}"):
        asyncio.run(main())

"""Rollout and the teachers as children of the trainer's pod, under `placement: turns`.

Kubernetes gives a GPU to one container, so all who share it run there. They are laid out and restarted as under
`mopd run`, and call each other on loopback. Only their HTTP ports, which follow the trainer's, are open to other pods.
"""

import asyncio
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import grpc

from mopd.base import turns
from mopd.base.errors import MopdError
from mopd.base.logs import log
from mopd.base.run_folder import RunFolder
from mopd.base.system import GPUS_VARIABLE
from mopd.config import RunConfig
from mopd.launch.local.layout import HOST, Service, lay_out
from mopd.launch.local.reporter import LOGGING
from mopd.launch.local.supervisor import Supervisor
from mopd.prepare.topology import Topology
from mopd.rpc.channels import connect, with_token
from mopd.rpc.serving import Ports
from mopd.v1.trainer_pb2 import GetStatusRequest
from mopd.v1.trainer_pb2_grpc import TrainerServiceStub

VISIBLE = "CUDA_VISIBLE_DEVICES"
SECONDS = 1


class Companions:
    def __init__(self, config: RunConfig, ports: Ports, scratch: Path) -> None:
        """`ports` are the trainer's. A teacher with an address has a pod of its own, as the buffer has."""
        self._logs, self._trainer = RunFolder(config.output).logs, f"{HOST}:{ports.grpc}"
        gpus = int(os.environ.get(GPUS_VARIABLE) or 0)
        whole = lay_out(Topology.of(config), self._logs, scratch, gpus, config.timeouts.shutdown)
        services = [service for service in whole.others if service.name != "buffer"]
        overrides = [text for text in whole.overrides if not text.startswith(("buffer.", "training."))]
        layout = self.layout = replace(
            whole,
            others=[_scraped(service, ports.host, ports.http + n) for n, service in enumerate(services, 1)],
            overrides=[*overrides, f"training.address={self._trainer}"],
        )
        layout.write_config(config)
        reporter = LOGGING._replace(warn=lambda cause: log.warning("restarting", cause=cause))
        self._supervisor = Supervisor(layout, {}, config.restarts, config.timeouts.watchdog, None, reporter)
        # The trainer's. The rest of the layout's is for a torchrun that the pod starts in another way.
        self.environment = _gpus_of(whole.trainer) | {turns.VARIABLE: whole.trainer.environment[turns.VARIABLE]}

    async def keep(self) -> MopdError:
        """Runs them until it is cancelled, or returns the failure that no restart will cure."""
        self._logs.mkdir(parents=True, exist_ok=True)
        async with connect(self._trainer) as channel:
            trainer, update = with_token(TrainerServiceStub(channel)), 0
            try:
                self._supervisor.start(with_trainer=False)
                while True:
                    with suppress(grpc.aio.AioRpcError):  # It is starting.
                        update = (await trainer.GetStatus(GetStatusRequest(), timeout=SECONDS)).update
                    self._supervisor.mend(update)
                    await asyncio.sleep(SECONDS)
            except MopdError as error:
                # The rest is the end of its log, for which a termination message has no room.
                return type(error)(f"{str(error).splitlines()[0][:2000]}; its log is in {self._logs}")
            finally:
                self._supervisor.close()


def _scraped(service: Service, host: str, port: int) -> Service:
    command = [*service.command, "--http-host", host, "--http-port", str(port)]
    return replace(service, command=command, environment=service.environment | _gpus_of(service))


def _gpus_of(service: Service) -> dict[str, str]:
    """One that has none of the pod's GPUs may use the CPU."""
    visible = service.environment.get(VISIBLE, "")
    return {VISIBLE: visible, GPUS_VARIABLE: str(visible.count(",") + 1) if visible else ""}

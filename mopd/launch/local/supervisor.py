"""Keeps a run's processes alive, as Kubernetes does: one that dies or freezes is started again, a few times."""

from collections import Counter

from mopd.base.errors import InputError, MopdError, RunError, SetbackError
from mopd.launch.local.layout import Layout, Service
from mopd.launch.local.nursery import Nursery
from mopd.launch.local.processes import Process
from mopd.launch.local.reporter import Reporter
from mopd.runs.watching import CHANGED


class Supervisor:
    def __init__(
        self,
        layout: Layout,
        environment: dict[str, str],
        restarts: int,
        patience: float,
        nursery: Nursery | None,
        reporter: Reporter,
    ) -> None:
        """A service may fail `restarts` times between two updates, and be silent for `patience` seconds."""
        self._layout, self._environment, self._nursery = layout, environment, nursery
        self._warn = reporter.warn
        self._limit, self._patience = restarts, patience
        self._processes: dict[str, Process] = {}
        self._restarts: Counter[str] = Counter()  # since the last new update
        self._furthest = self._went_back_from = 0

    @property
    def trainer(self) -> Process:
        return self._processes[self._layout.trainer.name]

    def start(self, with_trainer: bool = True) -> None:
        # The trainer comes last, so that when it fails because another service did, that service is blamed.
        for service in (*self._layout.others, *[self._layout.trainer] * with_trainer):
            self._start(service)

    def close(self) -> None:
        for process in self._processes.values():
            process.begin_killing()
        for process in self._processes.values():
            process.kill()

    def mend(self, update: int) -> None:
        """Restarts what has died, or raises the failure that ends the run. `update` is the trainer's last."""
        if update < self._went_back_from:  # The trainer is back at its earlier checkpoint, so each update is new again.
            self._furthest, self._went_back_from = update, 0
        if update > self._furthest:
            self._furthest = update
            self._restarts.clear()
        for name, process in list(self._processes.items()):
            process.examine()
            is_trainer = process.service is self._layout.trainer
            if process.status or (not is_trainer and process.status == 0):
                self._replace(name, process.failure())
            elif process.is_frozen():
                self._replace(name, process.failure("is stopped, and did not come back"))
            elif not is_trainer and process.is_silent(self._patience):  # Ranks watch themselves.
                self._replace(name, process.failure(f"answered no health check for {self._patience:g} s"))

    def _replace(self, name: str, failure: MopdError) -> None:
        process = self._processes[name]
        process.kill()
        headline, _, log = str(failure).partition("\n")
        # A service that reported its own failure would fail again, unless the cause was another service's restart.
        curable = not isinstance(failure, InputError) and (failure.retry or any(n != name for n in self._restarts))
        curable &= CHANGED not in headline  # The teacher has restarted for the same reason.
        if isinstance(failure, SetbackError):  # The trainer limits these itself, and warns when it is back.
            self._went_back_from = self._furthest
            self._start(process.service)
        elif curable and self._restarts[name] < self._limit:
            self._restarts[name] += 1
            self._warn(f"{headline}. Restarting it ({self._restarts[name]} of {self._limit}).")
            self._start(process.service)
        elif curable and name.startswith("rollout-") and sum(n.startswith("rollout-") for n in self._processes) > 1:
            self._warn(f"{headline}. The run goes on without it; see {process.service.output}.")
            del self._processes[name]
        elif curable and self._limit:
            raise RunError(f"{headline}, after {self._limit} restarts with no new update\n{log}")
        else:
            raise failure

    def _start(self, service: Service) -> None:
        self._processes[service.name] = Process(service, self._environment, self._nursery)

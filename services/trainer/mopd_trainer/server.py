"""Starts one rank of the trainer. Rank 0 serves its status."""

import asyncio
import threading
import time
from asyncio import run_coroutine_threadsafe
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from typing import Any

import psutil

from mopd.base import turns
from mopd.base.errors import CrashError, InputError, Interrupted, PeerLostError, RunError, SetbackError
from mopd.base.logs import log
from mopd.base.run_folder import TRAINER_LOCK, RunFolder, lock, read_document
from mopd.config import RunConfig
from mopd.config.resolved import ResolvedConfig, resolve
from mopd.data.image_store import share_through
from mopd.evaluation.verdict import recall
from mopd.prepare import merged_start
from mopd.prepare.checks.output import refuse_overwriting, refuse_starting_again
from mopd.prepare.finished import mend_export
from mopd.prepare.strategy import choosing
from mopd.rpc.process import LAST_WORDS, join_turns
from mopd.rpc.serving import Context, Host, Ports
from mopd.runs.clearing import remove_images, remove_payloads
from mopd.runs.decisions import stored_choices, stored_plan
from mopd.runs.dividing import count_updates
from mopd.runs.hardware import describe_hardware
from mopd.runs.identity import decide
from mopd.runs.manifest import write_manifest
from mopd.runs.mirror import Mirror
from mopd.v1.trainer_pb2 import GetStatusRequest, GetStatusResponse
from mopd.v1.trainer_pb2_grpc import add_TrainerServiceServicer_to_server
from mopd.weights.volume import remove_versions
from mopd_trainer import setbacks
from mopd_trainer.building import build_trainer
from mopd_trainer.loop import train
from mopd_trainer.ranks import Ranks, is_lost_peer
from mopd_trainer.records import gauges
from mopd_trainer.records.record import Record
from mopd_trainer.tenancy import wait_for_turn
from mopd_trainer.trainer import Trainer
from mopd_trainer.watchdog import Watchdog

_FOR_GOOD = AsyncExitStack()  # Never closed: the ports and the lock are held until the process exits.


class TrainerService:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    async def GetStatus(self, request: GetStatusRequest, context: Context) -> GetStatusResponse:
        record = self._trainer.record
        return GetStatusResponse(
            update=record.history.update,
            updates=record.last_update,
            phase=record.phase,
            metrics=record.headlines,
            teacher_kl=record.history.teacher_kl,
            warnings=list(record.history.warnings.values()),
            choices=record.history.choices,
        )


def serve(config: RunConfig, ports: Ports, stop: threading.Event, watchdog: Watchdog) -> None:
    timeouts = config.timeouts
    share_through(RunFolder(config.output).images)
    try:
        # The watchdog ends a hung rank before a collective gives up, and says more.
        ranks = Ranks.join(config.training.device, 2 * (timeouts.startup + timeouts.watchdog))
        Rank(config, ranks, stop, watchdog).run(ports)
    except RuntimeError as error:
        if is_lost_peer(error):
            raise PeerLostError(f"lost another rank: {str(error).splitlines()[0]}") from error
        raise


class Rank:
    def __init__(self, config: RunConfig, ranks: Ranks, stop: threading.Event, watchdog: Watchdog) -> None:
        self._config, self._ranks, self._stop, self._watchdog = config, ranks, stop, watchdog
        self._folder, self._mirror = RunFolder(config.output), Mirror(config)
        self._loop = asyncio.new_event_loop()  # Rank 0 serves and calls on it, while its main thread trains.
        asyncio.set_event_loop(self._loop)  # A gRPC channel binds to the loop of the thread that makes it.
        threading.Thread(target=self._loop.run_forever, name="background", daemon=True).start()
        self._record: Record | None = None
        self._updates, self._is_following = config.training.updates, False
        self._turn, ranks.on_meeting = join_turns(config, "trainer", ranks.rank), self._beat

    def run(self, ports: Ports) -> None:
        host = self._open(ports) if self._ranks.leads else None
        self._lead(self._claim_output)
        self._updates = self._ranks.gather(self._updates)[0]  # Rank 0 has turned any epochs into these.
        if not self._ranks.gather(self._folder.is_finished(self._updates, self._config.may_stop_early))[0]:
            self._train(host)
        else:
            self._lead(self._mend_export)
        self._lead(self._mirror.finish)
        if host:  # Last, since a replica that restarts until then must find the version that the buffer names.
            remove_versions(self._folder)
            remove_payloads(self._folder)
            remove_images(self._folder)

    def _beat(self) -> None:
        """Ranks that wait for rank 0's work show no progress on their turn, since that work may hang.

        Its own deadlines would then never come, because they stand still while another role waits.
        """
        self._watchdog.beat()
        if self._turn and not self._is_following:
            self._turn.beat()

    def _open(self, ports: Ports) -> Host:
        def status() -> dict[str, Any]:
            return {
                **(self._record.status() if self._record else {"phase": "startup"}),
                "ranks": self._watchdog.ranks(),
            }

        def observe() -> None:
            gauges.show_ranks(self._watchdog.ranks())
            if self._record:
                self._record.count_time()

        host = run_coroutine_threadsafe(_FOR_GOOD.enter_async_context(Host(ports).running()), self._loop).result()
        host.status, host.observe = status, observe
        return host

    def _claim_output(self) -> None:
        """One trainer at a time, and only for the run that is there. The one before may still be checkpointing."""
        config, folder = self._config, self._folder
        _FOR_GOOD.enter_context(lock(folder.root, TRAINER_LOCK, config.timeouts.shutdown))
        self._mirror.restore()
        refuse_overwriting(folder, config.models)
        if not (folder.saved_updates() or folder.model.exists()):
            refuse_starting_again(folder)
        if (decision := decide(config)).moves_to:  # The other services are already using the folder.
            raise InputError(
                f"output: {folder.root} holds another run ({decision.reasons}); "
                "start the run again with `mopd run` or the chart, which move that run aside"
            )
        self._updates = count_updates(config)
        write_manifest(config, describe_hardware(), self._updates)

    def _mend_export(self) -> None:
        LAST_WORDS["verdict"] = recall(self._folder)["text"]
        for warning in mend_export(self._config):
            log.warning("exported_again", cause=warning)

    def _resolve(self) -> ResolvedConfig:
        """Rank 0 measures and chooses. The others get its manifest, which their volume may not show yet."""
        trying = choosing.MOST_TRIALS * self._config.timeouts.evaluation
        self._lead(lambda: choosing.prepare(self._config), trying)
        manifest = self._ranks.gather(read_document(self._folder.manifest) if self._ranks.leads else None)[0]
        plan = replace(stored_plan(manifest), updates=self._updates)
        choices = replace(stored_choices(manifest), lowered_rate=setbacks.lowered_rate(manifest))
        student = merged_start.starting_student(resolve(self._config, plan, choices))
        return resolve(self._config, replace(plan, student=student), choices)

    def _train(self, host: Host | None) -> None:
        config = self._resolve()
        if self._turn:
            wait_for_turn(self._turn, self._ranks, self._stop)
        trainer = build_trainer(config, self._ranks, self._follow, self._stop, host, self._mirror, self._turn)
        record = self._record = trainer.record
        record.on_phase = self._watchdog.enter
        record.spend("startup", time.time() - psutil.Process().create_time())
        record.summarise("running")
        if host:
            serving = host.serve("TrainerService", add_TrainerServiceServicer_to_server, TrainerService(trainer))
            run_coroutine_threadsafe(serving, self._loop).result()
            self._mirror.start()  # It must know this incarnation's number before any other trainer could restore.
        try:
            train(trainer)
        except SetbackError:
            raise  # The run is not over.
        except Exception as error:
            if type(error) is RunError and (diverged := record.history.warnings.get("diverged")):
                error.args = (f"{error}. Before that, {diverged}",)
            with suppress(OSError, RunError):  # The disk or the mirror may be what failed.
                record.finish("interrupted" if isinstance(error, Interrupted) else "failed", str(error))
                if host:
                    self._mirror.finish(config.timeouts.shutdown / 2)
            raise
        if trainer.exchange:
            trainer.exchange.evaluator.keep_export()
        record.finish("completed")

    def _lead(self, work: Callable[[], None], more_seconds: float = 0) -> None:
        seconds = self._config.timeouts.mirror + self._config.timeouts.startup + more_seconds

        async def bounded() -> None:
            try:
                async with turns.timeout(seconds):
                    await asyncio.to_thread(work)
            except TimeoutError:
                raise CrashError(f"waited {seconds:g} s for {self._folder.root}, the data or the mirror") from None

        self._follow(bounded)

    def _follow(self, work: Callable[[], Coroutine[Any, Any, Any]]) -> Sequence[bytes]:
        self._is_following = True
        try:
            return self._ranks.follow(lambda: run_coroutine_threadsafe(work(), self._loop), self._stop)
        finally:
            self._is_following = False

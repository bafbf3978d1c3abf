"""One pod of the trainer's Indexed Job: the checks, then torchrun, and the real cause as its last line."""

import argparse
import asyncio
import os
import signal
import socket
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from mopd.base.errors import CrashError, InputError, Interrupted, MopdError, PeerLostError, SetbackError
from mopd.base.logs import log
from mopd.base.run_folder import RunFolder, read_document, to_json, write_document
from mopd.base.system import kill_family
from mopd.config import RunConfig
from mopd.config.plan import Plan
from mopd.config.resolved import resolve
from mopd.launch.pods import witness
from mopd.launch.pods.blame import blame
from mopd.launch.pods.chart_values import refuse_missing_pods
from mopd.launch.pods.gang import Gang
from mopd.launch.torchrun import SHUTDOWN_VARIABLE
from mopd.rpc.process import CAUSE_VARIABLE, LAST_WORDS, argument_parser, leave_word, run_service
from mopd.rpc.serving import Ports
from mopd.runs.mirror import Mirror

TORCHRUN_PORT = 29500
# A lost peer spends no retry, so pods that can never reach each other would otherwise start again without end.
FREE_LOSSES = 5
NOTHING_TRAINED = (
    "Nothing was trained, since the run's folder held a finished run when this pod started. To train, raise "
    "training.updates or choose another storage.folder. The stored result follows."
)
MESSAGE_BYTES = 3000  # Kubernetes cuts a termination message at 4 KiB, or less in a pod of many containers.


class Pod:
    def __init__(self, config: RunConfig, nodes: int, subdomain: str, arguments: list[str], ports: Ports) -> None:
        refuse_missing_pods(config)
        self._config, self._nodes, self._arguments = config, nodes, arguments
        self._folder = RunFolder(config.output)
        self._index = int(os.environ["JOB_COMPLETION_INDEX"])
        self._leader = f"{socket.gethostname().rpartition('-')[0]}-0.{subdomain}"
        self._processes = config.training.ranks // nodes
        self._causes = Path(tempfile.mkdtemp(prefix="mopd-")) / "causes"
        self._gang: Gang | None = None
        self._child: asyncio.subprocess.Process | None = None
        self._has_trained = False
        self._companions = None
        self._is_needed = asyncio.Event()  # The config has passed its checks, and there is training to do.
        if config.placement == "turns":
            from mopd.launch.pods.companions import Companions  # It brings the local launcher.

            self._companions = Companions(config, ports, self._causes.parent)
            self._arguments = [arguments[0], *self._companions.layout.overrides, *arguments[1:]]

    async def run(self, watcher: str | None) -> None:
        work, hopeless = asyncio.create_task(self._work()), asyncio.create_task(self._find_hopeless(watcher))
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, work.cancel)
        hopeless.add_done_callback(lambda _: work.cancel())
        try:
            await work
        except asyncio.CancelledError:
            told = Interrupted(f"trainer pod {self._index} was told to stop")
            stopped = hopeless.result() if hopeless.done() else told
            self._leave(stopped.exit_status, str(stopped))
            await self._stop_child()
            raise (stopped if stopped is told else self._record_cause(stopped)) from None
        except MopdError as error:
            explained = witness.explain(error, await witness.ask(watcher))
            raise (error if explained is error else self._record_cause(explained)) from None
        if self._index == 0:
            self._report_end()

    async def _find_hopeless(self, watcher: str | None) -> MopdError:
        """Returns a fault of another pod, or of a companion, that waiting will not cure."""
        finders = asyncio.create_task(witness.follow(watcher)), asyncio.create_task(self._keep_companions())
        return await next(asyncio.as_completed(finders))

    async def _keep_companions(self) -> MopdError:
        """They end with the event loop, and so outlast the trainer, which may need them for its checkpoint."""
        await self._is_needed.wait()
        assert self._companions
        error = await self._companions.keep()
        from mopd.launch.pods.check import retried_once_trained  # It brings Arrow.

        try:
            with retried_once_trained(self._config):
                raise error
        except MopdError as judged:
            return judged

    def _record_cause(self, error: MopdError) -> MopdError:
        """The ranks wrote the summary without knowing which pod was at fault."""
        with suppress(OSError):  # The volume may be full.
            if self._index == 0 and (summary := self._folder.read_summary()).get("status") not in (None, "completed"):
                write_document(self._folder.summary, {**summary, "status": "failed", "cause": str(error)})
        return error

    def _report_end(self) -> None:
        """In the log, and in the termination message, which is where `mopd status` finds it."""
        from mopd.evaluation.verdict import recall  # It brings Arrow, which this process has done without so far.

        summary, verdict = read_document(self._folder.summary), recall(self._folder)["text"]
        if not self._has_trained:
            verdict = f"{NOTHING_TRAINED} {verdict}"
        LAST_WORDS["verdict"] = verdict
        scores = {"eval": summary["eval"]} if self._has_trained else {}
        log.info(
            "finished", trained=self._has_trained, updates=summary["updates"], **scores, model=str(self._folder.model)
        )
        said: dict[str, Any] = {"verdict": verdict[:1200], "warnings": []}
        for warning in summary.get("warnings", {}).values():
            is_full = len(to_json([said, warning]).encode()) > MESSAGE_BYTES
            said["warnings"].append("There are more warnings in summary.json." if is_full else warning)
            if is_full:
                break
        leave_word("finished", **said)

    async def _work(self) -> None:
        # Without the addresses, so that the teachers' files are checked too.
        if self._index == 0 and await (await self._start("mopd.launch.pods.check", self._arguments[0])).wait():
            raise blame(self._read_causes(), 1, None)
        if self._config.training.epochs:
            from mopd.runs.dividing import count_updates  # It brings Arrow, which this process otherwise does without.

            updates = await asyncio.to_thread(count_updates, self._config)
            self._config = resolve(self._config, Plan(updates=updates))
        if self._index and self._config.on_change != "refuse" and self._is_finished():
            await self._wait_if_changed()
        losses: Counter[int] = Counter()  # by the last checkpoint
        while not self._is_finished():
            try:
                await self._attempt()
                return self._leave(0, "the run is finished")
            except MopdError as error:
                self._leave(error.exit_status, str(error))
                # A pod that is not the cause stays. It keeps its node, and the Job, whose pause before a new pod
                # doubles with each one that ends, replaces only the other.
                if not isinstance(error, PeerLostError | Interrupted | SetbackError):
                    raise
                checkpoint = max(self._folder.saved_updates(), default=0)
                losses[checkpoint] += isinstance(error, PeerLostError)
                if losses[checkpoint] > FREE_LOSSES:
                    raise CrashError(f"{error} (over {FREE_LOSSES} times with no new checkpoint)") from error
                log.warning("starting_again", cause=str(error))
        if self._index == 0:  # The attempt that wrote the summary may have ended before its last copy did.
            await asyncio.to_thread(Mirror(self._config).finish)

    async def _wait_if_changed(self) -> None:
        """A run that has changed looks finished until pod 0 has checked the config, and moved or reopened it."""
        from mopd.runs.identity import decide  # It brings Arrow too.

        deadline = time.monotonic() + (seconds := self._config.timeouts.startup)
        with suppress(InputError):  # Pod 0 reports it, or has just moved the folder.
            if (await asyncio.to_thread(decide, self._config)).changes:
                while self._is_finished():
                    if time.monotonic() > deadline:
                        raise CrashError(f"waited {seconds:g} s (timeouts.startup) for the checks of trainer pod 0")
                    await asyncio.sleep(0.5)

    async def _attempt(self) -> None:
        gang = self._gang = await self._meet()
        self._has_trained = True
        if self._companions:
            self._is_needed.set()
        torchrun = await self._start(
            *("mopd.launch.torchrun", f"--nnodes={self._nodes}", f"--node-rank={self._index}"),
            *(f"--nproc-per-node={self._processes}", f"--master-addr={gang.leader}", f"--master-port={TORCHRUN_PORT}"),
            *("-m", "mopd_trainer", *self._arguments),
        )
        ends: list[asyncio.Future[Any]] = [asyncio.create_task(torchrun.wait()), gang.departure]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        peer_first = torchrun.returncode is None
        await self._stop_child()
        if torchrun.returncode == 0 and self._index == 0:
            return
        # Rank 0 exports alone, and a pod that completed before it could not come back for another attempt. After a
        # failure pod 0 speaks first, so that one which all ranks share spends one retry.
        patience = None if torchrun.returncode == 0 else 5 if self._index else 1
        await asyncio.wait([gang.departure], timeout=patience)
        peer = gang.departure.result() if gang.departure.done() else None
        if not peer or peer["exit_status"]:
            raise blame(self._read_causes(), self._processes, peer, peer_first or torchrun.returncode == 0)

    async def _meet(self) -> Gang:
        log.info("waiting", cause=f"all {self._nodes} trainer pods")
        own, seconds = socket.gethostbyname(socket.gethostname()), self._config.timeouts.startup
        meeting = Gang.join(self._index, self._leader) if self._index else Gang.gather(self._nodes, own)
        task, deadline = asyncio.create_task(meeting), time.monotonic() + seconds
        try:
            while not (await asyncio.wait([task], timeout=2))[0]:
                if self._is_finished():
                    raise Interrupted("the last attempt finished the run after all")
                if time.monotonic() > deadline:
                    raise PeerLostError(f"waited {seconds:g} s (timeouts.startup) for the other trainer pods")
            return task.result()
        finally:
            task.cancel()

    def _is_finished(self) -> bool:
        return self._folder.is_finished(self._config.training.updates, self._config.may_stop_early)

    async def _start(self, module: str, *arguments: str) -> asyncio.subprocess.Process:
        self._causes.write_text("")
        threads = max(1, int(os.environ.get("OMP_NUM_THREADS", "1")) // self._processes)
        environment = {**os.environ, CAUSE_VARIABLE: str(self._causes), "OMP_NUM_THREADS": str(threads)}
        environment[SHUTDOWN_VARIABLE] = str(self._config.timeouts.shutdown)
        environment |= self._companions.environment if self._companions else {}
        self._child = await asyncio.create_subprocess_exec(sys.executable, "-m", module, *arguments, env=environment)
        return self._child

    async def _stop_child(self) -> None:
        """The ranks have `timeouts.shutdown` for a checkpoint. This ends within the pod's grace period."""
        if self._child and self._child.returncode is None:
            self._child.terminate()
            try:
                await asyncio.wait_for(self._child.wait(), self._config.timeouts.shutdown + 15)
            except TimeoutError:
                kill_family(self._child.pid)
                await self._child.wait()

    def _leave(self, status: int, cause: str) -> None:
        if self._gang:
            self._gang.leave(status, cause)
            self._gang = None

    def _read_causes(self) -> list[str]:
        return self._causes.read_text("utf-8").splitlines()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="The other arguments are the trainer's.", allow_abbrev=False)
    parser.add_argument("--nodes", type=int, required=True, help="the Job's pods")
    parser.add_argument("--subdomain", required=True, help="their headless Service")
    parser.add_argument("--watcher", help="the watcher's Service, if there is one")
    job, rest = parser.parse_known_args()
    run_service(
        "trainer",
        argument_parser("trainer").parse_args(rest),
        lambda config, ports: asyncio.run(Pod(config, job.nodes, job.subdomain, rest, ports).run(job.watcher)),
    )

"""`make bench-scale`: long responses and large batches through the real services, gRPC and Redis, with no GPU.

Only the arithmetic is simulated, by `simulated_gpus.py`. docs/results.md describes the method and has the figures.
"""

import argparse
import gc
import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil
import redis
import torch

import simulated_gpus
from mopd.base.run_folder import readable_lines, to_json, write_text
from mopd.base.system import free_ports
from mopd.config import Placement
from mopd.launch.doctor.random_models import write_model
from mopd.rpc.tokens import TOKEN_VARIABLE, run_token

RESULTS = Path(__file__).parents[1] / "build" / "scale.json"
MIB, LIMIT_MIB, PROMPT_TOKENS = 2**20, 2048, 256
# Beyond these, one process stands for several GPUs.
MOST_PROCESSES = {"trainer": 8, "rollout": 24, "teacher": 4}
SHAPE = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 8}
SHAPE |= {"num_key_value_heads": 1, "vocab_size": simulated_gpus.VOCABULARY, "max_position_embeddings": 32_768}


@dataclass(frozen=True)
class Scenario:
    trainer: int  # GPUs, as are the next two
    rollout: int
    teacher: int
    speed: float  # of the simulated clock; below 1, it is slowed
    updates: int = 8
    batch: int = 1024
    all_longest: bool = False
    kill: bool = False  # the trainer, in the middle of its second update
    lag: int = 2
    median: int = simulated_gpus.MEDIAN  # tokens of a response, as is the next
    longest: int = simulated_gpus.LONGEST
    teachers: str = "a"  # A letter names each, and its domain. `teacher` counts the GPUs of one process's replicas.
    placement: Placement = "apart"

    @property
    def processes(self) -> list[str]:
        """The teachers that share each."""
        return list(self.teachers) if self.placement == "apart" else [self.teachers]


# An 8B LoRA student and four 8B teachers. Every response is cut, so a sample has 1,024 tokens with its prompt.
FOUR_TEACHERS = Scenario(1, 1, 1, speed=1, updates=4, batch=128, lag=0, median=2**20, longest=768, teachers="abcd")
UNEVEN = replace(FOUR_TEACHERS, lag=2, updates=10, median=768)  # Samples are then finished one by one.

SCENARIOS = {
    "36 GPUs": Scenario(8, 24, 4, speed=1),
    "longest": Scenario(8, 24, 4, speed=4, updates=2, all_longest=True, kill=True),
    "16 GPUs": Scenario(4, 10, 2, speed=2, updates=6),
    "128 GPUs": Scenario(28, 86, 14, speed=1, updates=7),
    "1,024 GPUs": Scenario(228, 682, 114, speed=1, updates=7),
    "apart": FOUR_TEACHERS,
    "teacher_turns": replace(FOUR_TEACHERS, placement="teacher_turns"),
    "turns": replace(FOUR_TEACHERS, placement="turns"),
    "apart at lag 2": UNEVEN,
    "teacher_turns at lag 2": replace(UNEVEN, placement="teacher_turns"),
}


class Services:
    """One run's processes, and what each has used."""

    def __init__(self, scenario: Scenario, folder: Path, stack: ExitStack) -> None:
        self.scenario, self.output, self._stack = scenario, folder / "run", stack
        self._ports, self._config, self._starts = free_ports(), folder / "run.json", 0
        self._roles: dict[psutil.Process, str] = {}
        self.used: dict[tuple[str, int], dict[str, float]] = {}
        (self.output / "logs").mkdir(parents=True)
        store, buffer = next(self._ports), next(self._ports)
        teachers = {names: [next(self._ports) for _ in range(self.count("teacher"))] for names in scenario.processes}
        self._write_config(store, buffer, teachers)
        # It keeps a journal, as the chart's Redis does, and refuses writes beyond the limit.
        settings = ["--dir", str(folder), "--save", "", "--appendonly", "yes", "--maxmemory", f"{LIMIT_MIB}mb"]
        self._run("redis", ["redis-server", "--bind", "127.0.0.1", "--port", str(store), *settings])
        self.redis = redis.Redis("127.0.0.1", store)
        self._run("buffer", [sys.executable, "-m", "mopd_buffer", *self._arguments("buffer", buffer)])
        for names, ports in teachers.items():
            for port in ports:
                self._fork("teacher", [*self._arguments(f"teacher-{port}", port), *(f"--name={n}" for n in names)])
        for number in range(self.count("rollout")):
            self._fork("rollout", self._arguments(f"rollout-{number}", next(self._ports)))

    def count(self, role: str) -> int:
        return min(getattr(self.scenario, role), MOST_PROCESSES[role])

    def start_trainer(self) -> list[Any]:
        self._starts, ranks = self._starts + 1, self.count("trainer")
        meeting = {"MOPD_RENDEZVOUS": f"file://{self.output.parent}/meeting-{self._starts}", "WORLD_SIZE": str(ranks)}
        arguments = self._arguments("trainer", next(self._ports))
        return [self._fork("trainer", arguments, **meeting, RANK=str(rank)) for rank in range(ranks)]

    def observe(self) -> None:
        for process, role in self._roles.items():
            with suppress(psutil.Error, OSError, IndexError):
                peak = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]
                files, cpu = process.io_counters(), sum(process.cpu_times()[:2])
                figures = {"cpu": cpu, "peak": int(peak) / 1024, "read": files.read_chars, "written": files.write_chars}
                self.used[role, process.pid] = figures

    def events(self, service: str, name: str) -> list[dict[str, Any]]:
        logs = sorted(self.output.glob(f"logs/{service}.log"))
        return [event for log in logs for event in readable_lines(log) if event.get("event") == name]

    def _write_config(self, store: int, buffer: int, teachers: dict[str, list[int]]) -> None:
        scenario, folder = self.scenario, self.output.parent
        model = str(write_model(folder / "model", "qwen3", SHAPE, torch.float32))
        prompts = simulated_gpus.IDS.ravel()
        quota = scenario.batch // len(scenario.teachers)
        rows = [" ".join(map(str, prompts[row : row + PROMPT_TOKENS])) for row in range(scenario.updates * quota)]
        for name in scenario.teachers:
            write_text(folder / f"{name}.jsonl", "".join(to_json({"prompt": row}) for row in rows))
        addresses = {name: ",".join(f"127.0.0.1:{p}" for p in teachers[names]) for names in teachers for name in names}
        training = {"updates": scenario.updates, "max_lag": scenario.lag, "ranks": self.count("trainer")}
        tree = {
            "output": str(self.output),
            "student": {"model": model},
            "teachers": {name: {"model": model, "address": f"ipv4:{addresses[name]}"} for name in scenario.teachers},
            "domains": {name: {"train": f"{name}.jsonl", "samples_per_update": quota} for name in scenario.teachers},
            "placement": scenario.placement,
            "strategy": "manual",
            "log_level": "debug",  # The run is checked against each sample's lines.
            "objective": {"type": "candidate", "top_k": simulated_gpus.CANDIDATES},
            "sampling": {"max_tokens": scenario.longest},
            "training": {
                **training,
                "device": "cpu",
                "micro_batch_tokens": simulated_gpus.LONGEST,
                "checkpoint_every": int(scenario.kill),
            },
            "rollout": {"weights": "disk"},
            "buffer": {"address": f"127.0.0.1:{buffer}", "redis_url": f"redis://127.0.0.1:{store}"},
        }
        self._config.write_text(json.dumps(tree))

    def _arguments(self, name: str, port: int) -> list[str]:
        return [str(self._config), "--port", str(port), "--log-file", str(self.output / f"logs/{name}.log")]

    def _run(self, role: str, command: list[str]) -> None:
        process = self._stack.enter_context(psutil.Popen(command, stdout=subprocess.DEVNULL))
        self._roles[process] = role
        self._stack.callback(process.kill)

    def _fork(self, role: str, arguments: list[str], **environment: str) -> Any:
        gpus = getattr(self.scenario, role) / self.count(role)
        settings = (
            role,
            arguments,
            gpus,
            self.scenario.speed,
            self.scenario.all_longest,
            self.scenario.median,
            environment,
        )
        process = multiprocessing.get_context("forkserver").Process(target=simulated_gpus.serve, args=settings)
        process.start()
        self._roles[psutil.Process(process.pid)] = role
        self._stack.callback(process.kill)
        return process


def run(scenario: Scenario) -> dict[str, Any]:
    with ExitStack() as stack:
        services = Services(scenario, Path(stack.enter_context(tempfile.TemporaryDirectory())), stack)
        ranks, killed, sent = services.start_trainer(), False, _loopback_bytes()
        while any(rank.is_alive() for rank in ranks):
            services.observe()
            if fatal := services.events("*", "fatal") if any(rank.exitcode for rank in ranks) else []:
                raise SystemExit(f"{fatal[0]['service']} failed: {fatal[0]['cause']}")
            if scenario.kill and not killed and _passes(services, 2) > scenario.batch / len(ranks) / 2:
                for rank in ranks:
                    rank.kill()
                for rank in ranks:
                    rank.join()
                ranks, killed = services.start_trainer(), True
            time.sleep(2)
        if fatal := services.events("*", "fatal"):
            raise SystemExit(f"{fatal[0]['service']} failed: {fatal[0]['cause']}")
        assert killed == scenario.kill
        check_prompts(services)
        return {**asdict(scenario), **pace(services), **copies(services), **costs(services, _loopback_bytes() - sent)}


def check_prompts(services: Services) -> None:
    """Every row must have been trained exactly once, by the ledger and by the logs."""
    rows, summary = services.scenario.updates * services.scenario.batch, services.output / "summary.json"
    assert json.loads(summary.read_bytes())["ledger"] == {"issued": rows, "trained": rows, "pending": 0, "dropped": {}}
    row_of = {event["sample"]: event["row"] for event in services.events("rollout-*", "generated")}
    last = {tuple(e["sample"].split("-")[1:]): row_of[e["sample"]] for e in services.events("trainer-0", "trained")}
    assert len(set(last.values())) == len(last) == rows


def pace(services: Services) -> dict[str, Any]:
    """The times leave out the first and the last updates, in which the pipeline fills and drains."""
    scenario, rows = services.scenario, list(readable_lines(services.output / "metrics.jsonl"))
    trained = sum(map(_tokens, rows))
    generated = sum(event["tokens"] for event in services.events("rollout-*", "simulated_generation"))
    failures = [e for e in services.events("rollout-*", "teacher_attempt") if e["status"] != "OK"]
    figures = {"tokens": trained, "wasted": 1 - trained / generated, "failed_teacher_calls": len(failures)}
    figures |= {"store_failures": len(services.events("buffer", "store_failed"))}
    figures |= {"lost_leases": json.loads((services.output / "summary.json").read_bytes())["wasted"]}
    if not (steady := rows[max(1, scenario.lag) : len(rows) - scenario.lag]):
        return figures
    busy: dict[int, Counter[str]] = defaultdict(Counter)
    for event in services.events("trainer-*", "simulated_pass"):
        busy[event["update"]][event["service"]] += event["seconds"]
    seconds, training = sum(row["seconds"] for row in steady), sum(r["seconds_by_phase"]["train"] for r in steady)
    ranks = [list(busy[row["update"]].values()) for row in steady]
    tokens = sum(map(_tokens, steady))
    if not scenario.lag:  # The stages follow each other, and the rest goes to copies, waits and the services' own work.
        read = tokens + PROMPT_TOKENS * scenario.batch * len(steady)
        arithmetic = tokens / simulated_gpus.GENERATED / scenario.rollout
        arithmetic += read / simulated_gpus.SCORED / scenario.teacher / len(scenario.processes)
        arithmetic += read / simulated_gpus.TRAINED / scenario.trainer
        figures["beyond_arithmetic"] = 1 - arithmetic / (seconds * scenario.speed)
    return figures | {
        "trainer_idle": 1 - training / seconds,
        "slowest_rank": max(max(each) / fmean(each) for each in ranks),
        "update_over_ideal": training / sum(map(fmean, ranks)),  # The ranks also wait for each other at every pass.
        "seconds_an_update": seconds * scenario.speed / len(steady),
        "tokens_per_second": tokens / seconds / scenario.speed,
    }


def copies(services: Services) -> dict[str, Any]:
    """No teacher may have been copied to its GPU twice for one update."""
    counts = Counter((event["teacher"], event["update"]) for event in services.events("teacher-*", "teacher_copied"))
    assert max(counts.values(), default=0) <= 1, counts
    return {"teacher_copies_an_update": counts.total() / services.scenario.updates}


def costs(services: Services, loopback: int) -> dict[str, Any]:
    by_role: dict[str, list[dict[str, float]]] = defaultdict(list)
    for (role, _), figures in services.used.items():
        by_role[role].append(figures)
    updates, store = services.scenario.updates, services.redis.info()
    peaks = {role: max(figures["peak"] for figures in each) for role, each in by_role.items()}
    moved = {
        "loopback": loopback,
        "into_redis": store["total_net_input_bytes"],
        "written_by_rollout": sum(figures["written"] for figures in by_role["rollout"]),
        "read_by_trainer": sum(figures["read"] for figures in by_role["trainer"]),
    }
    return {
        "peak_service_mib": max(peaks.values()),
        "peak_mib": peaks,
        "cpu_seconds_an_update": {role: sum(f["cpu"] for f in each) / updates for role, each in by_role.items()},
        "mib_an_update": {route: size / MIB / updates for route, size in moved.items()},
    }


def _tokens(row: dict[str, Any]) -> int:
    return sum(row["tokens"].values())


def _passes(services: Services, update: int) -> int:
    return sum(event["update"] == update for event in services.events("trainer-1", "simulated_pass"))


def _loopback_bytes() -> int:
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent


def main() -> None:
    os.environ[TOKEN_VARIABLE] = run_token()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--speed", type=float, help="of the simulated clock, in place of each scenario's own")
    parser.add_argument("--batch", type=int, help="samples in an update, in place of 1,024")
    arguments = parser.parse_args()
    changes = {key: value for key in ("speed", "batch") if (value := getattr(arguments, key))}
    os.environ.update(OMP_NUM_THREADS="1", GRPC_VERBOSITY="NONE", GLOO_SOCKET_IFNAME="lo", TOKENIZERS_PARALLELISM="0")
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)  # for the fork server, which imports torch once for all
    multiprocessing.set_forkserver_preload(["mopd_trainer.server", "transformers.models.qwen3.modeling_qwen3", "scale"])
    results = json.loads(RESULTS.read_bytes())["scenarios"] if RESULTS.exists() else {}
    for name in arguments.scenarios:
        results[name] = run(replace(SCENARIOS[name], **changes))
        print(name, to_json(results[name], indent=2), flush=True)
        headlines = {key: results.get("36 GPUs", {}).get(key) for key in ("trainer_idle", "wasted")}
        peak = max(figures["peak_service_mib"] for figures in results.values())
        write_text(RESULTS, to_json({**headlines, "peak_service_mib": peak, "scenarios": results}, indent=2))


if __name__ == "__main__":
    main()
else:  # In the fork server. Each service's garbage collector would otherwise copy the pages that they share.
    gc.freeze()

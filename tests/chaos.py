"""`make chaos`: seeded faults in the real processes of real runs, each of which must then complete and add up."""

import argparse
import json
import random
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from launching import MOPD, is_alive, launched, mopd, read_json, read_lines, write_config
from mesh_lane.proxies import SIDES, two_hops
from mopd.base.order import PromptOrder
from mopd.base.run_folder import RunFolder
from redis_server import RedisServer
from support import EOS, fixed_logits, free_port, puzzle_rows, write_model, write_rows

QUOTAS = {"a": 8, "b": 4}
ROWS = 2000  # more than any run here trains on, so a row that comes twice is a fault
UPDATES_A_FAULT = 8
FAULTS_A_RUN = 20

SERVICES = ("buffer", "rollout", "teacher", "trainer")
FAULTS = [
    *((target, blow) for target in SERVICES for blow in ("kill", "terminate", "pause", "freeze")),
    ("torchrun", "kill"),
    *(("redis", blow) for blow in ("kill", "roll back", "empty", "pause")),
]
PROXIES = [f"{role}-{side}" for role in (*SERVICES, "redis") for side in SIDES]
PROXY_FAULTS = [(target, blow) for target in PROXIES for blow in ("kill", "pause")]


def strike(run, servers, target, blow, rng):
    """Returns whether the fault landed: its target may be between two lives."""
    if server := servers.get(target):  # Redis or a proxy, which the launcher does not restart
        process = psutil.Process(server.process.pid)
    else:
        log = rng.choice(sorted((run.output / "logs").glob(f"{target.replace('torchrun', 'trainer')}*.log")))
        pid = run.event(log.stem, "starting")["pid"]
        run.note_family()
        with suppress(psutil.NoSuchProcess):
            pid = psutil.Process(pid).ppid() if target == "torchrun" else pid
        # Only the run's own processes are struck. An orphaned rank's parent is not one of them.
        if (process := next((p for p in run.family if p.pid == pid and p.is_running() and is_alive(p)), None)) is None:
            return False
    with suppress(psutil.NoSuchProcess):
        if blow == "pause":  # Long enough, at times, for leases and calls to Redis to time out.
            process.suspend()
            time.sleep(rng.uniform(0.5, 7))
            with suppress(psutil.NoSuchProcess):  # The watchdog may have had it killed.
                process.resume()
        elif not server:
            numbers = {"kill": signal.SIGKILL, "terminate": signal.SIGTERM, "freeze": signal.SIGSTOP}
            process.send_signal(numbers[blow])
        elif blow == "empty":
            server.client.flushall()
        else:
            if target == "redis":
                (server.folder / "dump.rdb").unlink(missing_ok=True)
            if blow == "roll back":
                server.client.save()
            time.sleep(rng.uniform(0, 0.5))
            server.kill()
            time.sleep(rng.uniform(0, 2))
            server.start()
        return True
    return False


def start_proxies(stack, folder, replicas, redis):
    """Returns the proxies by name, the program whose services call each other through them, and Redis's URL."""
    ports = {role: [free_port() for _ in range(replicas if role == "rollout" else 1)] for role in SERVICES}
    ports["redis"] = [redis.port]
    hops = {role: stack.enter_context(two_hops(folder, role, *ports[role])) for role in ports}
    routes = json.dumps({role: (hops[role].address, ports[role]) for role in SERVICES})
    proxies = {f"{role}-{side}": getattr(hops[role], side) for role in hops for side in SIDES}
    program = [sys.executable, "-P", Path(__file__).parent / "mesh_lane/rerouted.py", routes]
    return proxies, program, f"redis://{hops['redis'].address}"


def survive(folder, models, faults, rng, *, ranks, replicas, max_lag, store, schedule, proxied=False):
    """Runs through the faults, checks the result, and returns those that landed."""
    config, updates, landed = write_config(folder, models), UPDATES_A_FAULT * (len(faults) + 2), []
    for seed, name in enumerate(QUOTAS):
        write_rows(folder / f"{name}-train.jsonl", puzzle_rows(ROWS, seed))
    with RedisServer(folder) as redis, ExitStack() as stack:
        proxies, program, url = start_proxies(stack, folder, replicas, redis) if proxied else ({}, MOPD, redis.url)
        overrides = [f"training.{key}={value}" for key, value in {"ranks": ranks, "max_lag": max_lag}.items()]
        overrides += [f"training.updates={updates}", "training.checkpoint_every=3", "training.eval_every=7"]
        overrides += [f"rollout.replicas={replicas}", f"rollout.schedule={schedule}", "domains.b.teacher=left"]
        overrides += ["buffer.lease_seconds=5", "timeouts.shutdown=5", "log_level=debug"]
        overrides += [f"training.overlap_evaluation={schedule == 'continuous'}"]
        overrides += ["timeouts.watchdog=10"] * any(blow in ("freeze", "pause") for _, blow in faults)
        overrides += [f"buffer.redis_url={url}"] * (store == "redis")
        overrides += ["rollout.weights=memory"] * proxied  # With weights on disk, nobody would call the trainer.
        # About half of the samples are then too large for the buffer, and wait on the volume.
        overrides += [f"buffer.max_mib={(max_lag + 1) * sum(QUOTAS.values()) * 1000 / 2**20}"]
        spilled = False
        with launched(config, *overrides, program=program) as run:
            for number, fault in enumerate(faults):
                if number == 0 or rng.random() < 0.8:  # The others come during the recovery from the one before.
                    run.wait_for_update(number * UPDATES_A_FAULT + rng.randint(1, UPDATES_A_FAULT // 2))
                time.sleep(rng.uniform(0, 0.1))
                spilled |= RunFolder(run.output).payloads.exists()
                while run.process.poll() is None and not strike(run, {"redis": redis, **proxies}, *fault, rng):
                    time.sleep(0.5)
                landed += [fault] * (run.process.poll() is None)
            status, errors = run.finish(300)
        unused = [name for name, proxy in proxies.items() if not proxy.connections()]
    assert status == 0, errors
    assert not unused, f"no call went through {unused}"
    assert spilled, "no sample waited on the volume, so that route was not tested"
    check(run.output, updates, max_lag)
    return landed


def events(output, pattern, name):
    return [e for log in output.glob(f"logs/{pattern}.log") for e in read_lines(log) if e["event"] == name]


def own_failures(output):
    """Why services gave up by themselves, as opposed to being killed or stopped."""
    return [f"{e['service']}: {e['cause']}" for e in events(output, "*", "fatal") if e["exit_status"] == 1]


def check(output, updates, max_lag):
    rows, summary = read_lines(output / "metrics.jsonl"), read_json(output / "summary.json")
    assert [row["update"] for row in rows] == list(range(1, updates + 1))
    for row in rows:
        assert row["samples"] == QUOTAS, row
        assert 0 <= row["max_lag"] <= max_lag, row
        assert row["max_lag"] > 0 or row["logprob_mismatch"] < 1e-5, row
    ledger, trained = summary["ledger"], updates * sum(QUOTAS.values())
    assert (summary["status"], ledger["trained"], ledger["pending"]) == ("completed", trained, 0), summary
    assert ledger["issued"] == trained + sum(ledger["dropped"].values()), ledger
    assert ledger["dropped"].keys() <= {"lease_expired"}, ledger
    assert (output / "model/model.safetensors").exists()

    # The ledger could be wrong about itself. The logs say which row each trained sample came from.
    row_of = {e["sample"]: e["row"] for e in sorted(events(output, "rollout-*", "generated"), key=lambda e: e["time"])}
    # An update that was made again replaces the one that was lost.
    last = {tuple(e["sample"].split("-")[1:]): e for e in events(output, "trainer-0", "trained")}
    for name, quota in QUOTAS.items():
        lines = Counter(int(row_of[e["sample"]].rpartition(" ")[2]) for e in last.values() if e["domain"] == name)
        order = PromptOrder(0, name, ROWS)
        due = {order.locate(i)[1] + 1 for i in range(updates * quota + sum(ledger["dropped"].values()))}
        assert (len(lines), set(lines.values())) == (updates * quota, {1}), f"{name}: a prompt was trained twice"
        assert lines.keys() <= due, f"{name}: a prompt was skipped"


def outlast_the_lease(folder):
    """Responses of 16,384 tokens, each of which takes many lease periods to generate."""
    silent = fixed_logits({EOS: -30})
    model = write_model(folder / "long", edit=silent, max_position_embeddings=20_000)
    config = write_config(folder, dict.fromkeys(["student", "left", "right"], model))
    settings = [f"domains.{name}.{change}" for name in QUOTAS for change in ("samples_per_update=1", "eval=null")]
    settings += ["sampling.max_tokens=16384", "buffer.lease_seconds=3", "training.updates=2", "training.max_lag=0"]
    mopd("run", config, *settings, "domains.b.teacher=left", seconds=1200)
    rows, summary = read_lines(folder / "run/metrics.jsonl"), read_json(folder / "run/summary.json")
    assert [row["tokens"] for row in rows] == [{"a": 16384, "b": 16384}] * 2
    assert (summary["wasted"], summary["ledger"]["dropped"]) == ({}, {})
    waited = rows[-1]["seconds_by_phase"]["wait"]
    assert waited > 3, "the responses did not outlast the lease, so this showed nothing"
    return waited


def say(text):
    print(f"{text}\n", end="", flush=True)  # One write, so that the lines of two seeds do not mix.


def campaign(root, models, seed, count):
    """Runs until `count` faults have landed, a third of them behind proxies. Returns each, with whether it was."""
    rng, landed, decks = random.Random(seed), [], {False: [], True: []}
    number = 3 * seed  # Seeds take turns through the shapes of a run.
    for proxied, due in ((True, count // 3), (False, count)):
        while len(landed) < due:
            store = "memory" if number % 5 == 2 and not proxied else "redis"
            shape = {"ranks": 1 + number % 2, "replicas": 1 + number // 2 % 2, "max_lag": (number + seed) % 3}
            shape |= {"schedule": rng.choice(["continuous", "batched"]), "store": store, "proxied": proxied}
            kinds, deck, faults = FAULTS + PROXY_FAULTS * proxied, decks[proxied], []
            absent = {"redis": store != "redis", "torchrun": shape["ranks"] == 1}
            while len(faults) < min(FAULTS_A_RUN, due - len(landed)):
                deck += [] if deck else rng.sample(kinds, len(kinds))  # Every kind comes before any comes again.
                if not absent.get((fault := deck.pop())[0]):
                    faults.append(fault)
            (folder := root / f"{seed}-{number}").mkdir()
            say(f"run {folder.name}: {shape}\n  " + ", ".join(f"{blow} {target}" for target, blow in faults))
            try:
                start, struck = time.monotonic(), survive(folder, models, faults, rng, **shape)
            except Exception:  # The other seeds go on, so the failure is shown now.
                say(f"run {folder.name} failed: {traceback.format_exc()}")
                raise
            say(f"run {folder.name} added up after {len(struck)} faults, in {time.monotonic() - start:.0f} s")
            landed += [(fault, proxied) for fault in struck]
            number += 1
    return landed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, nargs="+", help="only these, in place of 0 to 4 and the long responses")
    parser.add_argument("--faults", type=int, default=60, help="for each seed")
    parser.add_argument("--jobs", type=int, default=2, help="how many seeds run at once")
    arguments = parser.parse_args()
    root = Path(tempfile.mkdtemp(prefix="mopd-chaos-"))
    say(f"Runs and logs are in {root}")
    models = {name: write_model(root / name, seed=seed) for seed, name in enumerate(["student", "left", "right"])}
    with ThreadPoolExecutor(arguments.jobs) as pool:
        by_seed = pool.map(lambda seed: campaign(root, models, seed, arguments.faults), arguments.seed or range(5))
        faults, proxied = zip(*(fault for landed in by_seed for fault in landed), strict=True)
    say(f"{len(faults)} faults of {len(set(faults))} kinds, {sum(proxied)} behind proxies. Every run added up.")
    if not arguments.seed:
        (root / "outlast").mkdir()
        seconds = outlast_the_lease(root / "outlast")
        say(f"Responses of 16,384 tokens took {seconds:.0f} s on leases of 3 s; none expired.")


if __name__ == "__main__":
    main()

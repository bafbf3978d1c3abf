"""`make chaos`: seeded faults in the real processes of real runs, each of which must then complete and add up."""

import argparse
import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from launching import launched, mopd, read_json, read_lines, write_config
from mopd.base.order import PromptOrder
from mopd.base.run_folder import RunFolder
from redis_server import RedisServer
from support import EOS, fixed_logits, puzzle_rows, write_model, write_rows

QUOTAS = {"a": 8, "b": 4}
ROWS = 2000  # more than any run here trains on, so a row that comes twice is a fault
UPDATES_A_FAULT = 8

SERVICES = ("buffer", "rollout", "teacher", "trainer")
FAULTS = [
    *((target, blow) for target in SERVICES for blow in ("kill", "terminate", "pause", "freeze")),
    ("torchrun", "kill"),
    *(("redis", blow) for blow in ("kill", "roll back", "empty", "pause")),
]


def strike(run, redis, target, blow, rng):
    """Returns whether the fault landed: its target may be between two lives."""
    if target == "redis":
        process = psutil.Process(redis.process.pid)
    else:
        log = rng.choice(sorted((run.output / "logs").glob(f"{target.replace('torchrun', 'trainer')}*.log")))
        pid = run.event(log.stem, "starting")["pid"]
        run.note_family()
        if (process := next((p for p in run.family if p.pid == pid and p.is_running()), None)) is None:
            return False
    with suppress(psutil.NoSuchProcess):
        if blow == "pause":  # Long enough, at times, for leases and calls to Redis to time out.
            process.suspend()
            time.sleep(rng.uniform(0.5, 7))
            with suppress(psutil.NoSuchProcess):  # The watchdog may have had it killed.
                process.resume()
        elif target != "redis":
            numbers = {"kill": signal.SIGKILL, "terminate": signal.SIGTERM, "freeze": signal.SIGSTOP}
            (process.parent() if target == "torchrun" else process).send_signal(numbers[blow])
        elif blow == "empty":
            redis.client.flushall()
        else:
            (redis.folder / "dump.rdb").unlink(missing_ok=True)
            if blow == "roll back":
                redis.client.save()
            time.sleep(rng.uniform(0, 0.5))
            redis.kill()
            time.sleep(rng.uniform(0, 2))
            redis.start()
        return True
    return False


def survive(folder, models, faults, rng, *, ranks, replicas, max_lag, store, schedule):
    """Runs through the faults, checks the result, and returns those that landed."""
    config, updates, landed = write_config(folder, models), UPDATES_A_FAULT * (len(faults) + 2), []
    for seed, name in enumerate(QUOTAS):
        write_rows(folder / f"{name}-train.jsonl", puzzle_rows(ROWS, seed))
    with RedisServer(folder) as redis:
        overrides = [f"training.{key}={value}" for key, value in {"ranks": ranks, "max_lag": max_lag}.items()]
        overrides += [f"training.updates={updates}", "training.checkpoint_every=3", "training.eval_every=7"]
        overrides += [f"rollout.replicas={replicas}", f"rollout.schedule={schedule}", "domains.b.teacher=left"]
        overrides += ["buffer.lease_seconds=5", "timeouts.watchdog=10", "timeouts.shutdown=5"]
        overrides += [f"buffer.redis_url={redis.url}"] * (store == "redis")
        # About half of the samples are then too large for the buffer, and wait on the volume.
        overrides += [f"buffer.max_mib={(max_lag + 1) * sum(QUOTAS.values()) * 1000 / 2**20}"]
        spilled = False
        with launched(config, *overrides) as run:
            for number, fault in enumerate(faults):
                if number == 0 or rng.random() < 0.8:  # The others come during the recovery from the one before.
                    run.wait_for_update(number * UPDATES_A_FAULT + rng.randint(1, UPDATES_A_FAULT // 2))
                time.sleep(rng.uniform(0, 0.1))
                spilled |= RunFolder(run.output).payloads.exists()
                while run.process.poll() is None and not strike(run, redis, *fault, rng):
                    time.sleep(0.5)
                landed += [fault] * (run.process.poll() is None)
            status, errors = run.finish(300)
    assert status == 0, errors
    assert spilled, "no sample waited on the volume, so that route was not tested"
    check(run.output, updates, max_lag)
    return landed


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
    def events(pattern, name):
        return [e for log in output.glob(f"logs/{pattern}.log") for e in read_lines(log) if e["event"] == name]

    row_of = {e["sample"]: e["row"] for e in sorted(events("rollout-*", "generated"), key=lambda e: e["time"])}
    # An update that was made again replaces the one that was lost.
    last = {tuple(e["sample"].split("-")[1:]): e for e in events("trainer-0", "trained")}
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=60, help="at least this many")
    arguments = parser.parse_args()
    rng, landed, runs = random.Random(arguments.seed), [], 0
    root = Path(tempfile.mkdtemp(prefix="mopd-chaos-"))
    print(f"Runs and logs are in {root}")
    models = {name: write_model(root / name, seed=seed) for seed, name in enumerate(["student", "left", "right"])}
    deck = []
    while len(landed) < arguments.faults:
        deck = deck or rng.sample(FAULTS, len(FAULTS))  # Every kind comes before any comes again.
        faults, deck = deck[:11], deck[11:]
        shape = {"ranks": 1 + runs % 2, "replicas": 1 + runs // 2 % 2, "max_lag": runs % 3}
        shape["schedule"] = rng.choice(["continuous", "batched"])
        shape["store"] = "memory" if runs % 4 == 2 else "redis"
        faults = [fault for fault in faults if fault[0] != "redis" or shape["store"] == "redis"]
        (folder := root / str(runs)).mkdir()
        print(f"run {runs}: {shape}\n  " + ", ".join(f"{blow} {target}" for target, blow in faults), flush=True)
        landed += survive(folder, models, faults, rng, **shape)
        runs += 1
    print(f"{len(landed)} faults of {len(set(landed))} kinds in {runs} runs. Every run completed and added up.")
    (root / "outlast").mkdir()
    print(
        f"Responses of 16,384 tokens took {outlast_the_lease(root / 'outlast'):.0f} s on leases of 3 s; none expired."
    )


if __name__ == "__main__":
    main()

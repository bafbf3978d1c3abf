"""Gives `mopd check` input over and just under each stated limit, with its memory capped: make bench-limits

Oversized input must exit with status 2, naming the limit, within SECONDS of CPU time and PEAK_BYTES of memory. Input
just under a limit must pass. The exit status is 1 if any case does not.
"""

import argparse
import gzip
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow.parquet

from mopd.base import limits

CAP_BYTES, PEAK_BYTES, SECONDS = 4 * 10**9, 1.5 * 10**9, 10
# The new process reports its own peak: `getrusage` would count this one's too.
MEASURED = """
import atexit, re
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
from mopd.__main__ import main
main()
"""
LOOPS = "{% for a in range(99999) %}{% for b in range(N) %}{% endfor %}{% endfor %}"
DOUBLING = "{% set n = namespace(s='a') %}{% for i in range(60) %}{% set n.s = n.s ~ n.s %}{% endfor %}"


class Case(NamedTuple):
    name: str
    limit: int | None  # that the message must name; None if the input is under the limit
    file: str = "rows.jsonl"
    write: Callable[[Path], object] = lambda path: path.write_text('{"prompt": "1", "text": "2"}\n')
    prompt_template: str = ""  # what it does before it prints the prompt
    chat_template: str = ""
    arguments: str = "{}"  # the YAML of sampling.chat_template_args, which may hold anything


def compressed(start: str, piece: str, count: int, end: str = "") -> Callable[[Path], object]:
    """A gzip file may be many members one after another, so the piece is compressed only once."""

    def write(path: Path) -> None:
        first, middle, last = (gzip.compress(part.encode()) for part in (start, piece * (10**6 // len(piece)), end))
        path.write_bytes(first + middle * (count // 10**6) + last)

    return write


def table(characters: int) -> Callable[[Path], object]:
    def write(path: Path) -> None:
        if path.suffix == ".csv":
            path.write_text(f'prompt,notes\n1,"{"x" * characters}"\n')
        else:
            pyarrow.parquet.write_table(pyarrow.table({"prompt": ["1"], "notes": ["x" * characters]}), path)

    return write


def aliases(levels: int, width: int) -> str:
    lists = (f"l{n}: &l{n} [{', '.join([f'*l{n - 1}'] * width)}]" for n in range(1, levels + 1))
    return f"{{l0: &l0 x, {', '.join(lists)}}}"


def cases() -> Iterator[Case]:
    row, under, opening = limits.ROW_CHARACTERS, limits.ROW_CHARACTERS - 10**6, '{"prompt": "1", "notes": "'
    yield Case("A gzip of one 20 GB line", row, "a.jsonl.gz", compressed(opening, "x", 20 * 10**9))
    yield Case("The same, of four-byte characters", row, "a.jsonl.gz", compressed(opening, "🙂", 5 * 10**9))
    yield Case("The same, in a JSON array", row, "a.json.gz", compressed(f"[{opening}", "x", 20 * 10**9))
    yield Case("The same, as CSV", row, "a.csv.gz", compressed("prompt,notes\n1,", "x", 20 * 10**9))
    yield Case(
        "A 20 GB cell of many lines", row, "a.csv.gz", compressed('prompt,notes\n1,"', "x" * 99 + "\n", 20 * 10**9)
    )
    yield Case("A 200 MB cell in CSV", row, "a.csv", table(2 * 10**8))
    yield Case("A 200 MB cell in Parquet", row, "a.parquet", table(2 * 10**8))
    yield Case("A 99 MB line in a gzip", None, "a.jsonl.gz", compressed(opening, "x", under, '"}\n'))
    yield Case("A 99 MB row in a JSON array", None, "a.json.gz", compressed(f"[{opening}", "x", under, '"}]'))
    yield Case("A 99 MB cell in CSV", None, "a.csv", table(under))
    yield Case("A 99 MB cell in Parquet", None, "a.parquet", table(under))
    values, characters = limits.CONFIG_VALUES, limits.CONFIG_CHARACTERS
    yield Case("Nine levels of YAML aliases", values, arguments=aliases(9, 9))
    yield Case("A config of a million values", values, arguments=f"{{a: [{'1,' * 10**6}]}}")
    yield Case("A 100 MB config", characters, arguments=f"{{a: {'x' * 10**8}}}")
    yield Case("Aliases for 196,000 values", None, arguments=aliases(2, 442))
    yield Case("A config of 4.1 MB", None, arguments=f"{{a: {'x' * (characters - 10**4)}}}")
    seconds, made = limits.TEMPLATE_SECONDS, limits.TEMPLATE_CHARACTERS
    for key, name in (("prompt_template", "Prompt template"), ("chat_template", "Chat template")):
        for what, limit, source in (
            ("nested `range(99999)`", seconds, LOOPS.replace("N", "99999")),
            ("a text times `10**10`", made, "{{ TEXT * 10**10 }}"),
            ("a text doubled 60 times", made, DOUBLING),
            ("`9 ** (9 ** 9)`", limits.TEMPLATE_DIGITS, "{{ 9 ** (9 ** 9) }}"),
            ("a million turns of a loop", None, LOOPS.replace("N", "10")),
            ("a text of 33 million characters", None, "{% set long = TEXT * 33 * 10**6 %}"),
        ):
            given: dict[str, Any] = {key: source.replace("TEXT", "text" if key == "prompt_template" else "'2'")}
            yield Case(f"{name}: {what}", limit, **given)


def write_config(folder: Path, case: Case) -> Path:
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support import TEMPLATE, write_model

    model = {"model": write_model(folder / "model", template=case.chat_template + TEMPLATE)}
    case.write(folder / case.file)
    template = {"prompt_template": case.prompt_template + "{{ prompt }}"} if case.prompt_template else {}
    config = {
        "output": "run",
        "student": model,
        "teachers": {"a": model},
        "domains": {"a": {"train": case.file} | template},
    }
    lines = [f"{key}: {json.dumps(value)}" for key, value in config.items()]
    (folder / "run.yaml").write_text("\n".join([*lines, f"sampling: {{chat_template_args: {case.arguments}}}"]))
    return folder / "run.yaml"


def run(case: Case) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", MEASURED, "check", str(write_config(Path(folder), case))]
        before, started = os.times(), time.monotonic()
        done = subprocess.run(
            command,
            capture_output=True,
            text=True,
            timeout=600,
            check=False,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES)),
        )
    wall, cpu = time.monotonic() - started, sum(os.times()[2:4]) - sum(before[2:4])
    peak = 1024 * int(done.stdout.split()[-1]) if done.returncode >= 0 else CAP_BYTES
    if case.limit:
        is_named = f"limit of {case.limit:,} " in " ".join(done.stderr.split()) and "Traceback" not in done.stderr
        holds = done.returncode == 2 and is_named and cpu <= SECONDS and peak <= PEAK_BYTES
    else:
        holds = done.returncode == 0
    print(f"| {case.name} | {done.returncode} | {cpu:.1f} | {wall:.1f} | {peak / 10**6:,.0f} |", flush=True)
    if not holds:
        print(f"FAILED: {done.stderr[-500:]}", flush=True)
    return holds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="runs the cases whose names have this text")
    only = parser.parse_args().only
    print("| Input | Exit status | CPU seconds | Seconds | Peak MB |\n|---|---|---|---|---|")
    held = [run(case) for case in cases() if only in case.name]
    sys.exit(not (held and all(held)))


if __name__ == "__main__":
    main()

"""Each command's input, and the same job for TRL or plain transformers. The models are random, and need no download."""

import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from safetensors.torch import load_file, save_file

import mopd
import trl_jobs
from measuring import MOPD
from mopd.base.run_folder import RunFolder, read_lines, to_json, write_document, write_text
from mopd.config.config_file import load_config
from mopd.launch.doctor.random_models import STOP, write_model
from mopd.runs.plan import plan_run

Command = list[str | Path]

WIDTH, VOCABULARY, LAYERS = 512, 4096, 2
SIZES = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "vocab_size": VOCABULARY}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 64}
SAMPLES, LONGEST_PROMPT, USUAL_ANSWER, MAX_TOKENS = 16, 48, 12, 32
TRAIN_IN_PYTHON = "import sys, mopd; mopd.train(sys.argv[1], progress=False)"


@dataclass(frozen=True)
class Sides:
    """Each command ends with the same files written or the same score printed."""

    ours: Command
    theirs: Command | None = None


class Jobs:
    """The files of one job. Each method writes what its commands need, off the clock."""

    def __init__(self, folder: Path, trl_python: str, dtype: str) -> None:
        """`dtype` is the other side's."""
        self.folder, self._trl_python, self._dtype = folder, trl_python, dtype
        self._student, self._rows, self._out = folder / "student", folder / "rows.jsonl", folder / "theirs"

    def check(self, rows: int) -> Sides:
        return Sides([*MOPD, "check", self._write("sft", rows)])

    def evaluate(self, rows: int) -> Sides:
        config = self._write("grpo", rows, split="eval", evaluation={"temperature": 1})
        return Sides([*MOPD, "eval", config, "--model", self._student], self._answering("evaluate"))

    def generate(self, rows: int) -> Sides:
        config, out = self._write("grpo", rows), self.folder / "answers.jsonl"
        theirs = self._answering("generate", out=str(self._out))
        return Sides([*MOPD, "generate", config, "--model", self._student, "--out", out], theirs)

    def merge(self, layers: int) -> Sides:
        teachers = {name: {"model": _write_model(self.folder / name, layers)} for name in "ab"}
        config = self._write("topk_kl", layers=layers, teachers=teachers)
        ours: Command = [*MOPD, "merge", config, "--out", self.folder / "merged"]
        models = [teacher["model"] for teacher in teachers.values()]
        theirs = self._plain("merge", teachers=models, scale=0.5, out=str(self._out))
        return Sides([*ours, "student.merge={scale: 0.5, teachers: [a, b]}"], theirs)

    def export(self, layers: int) -> Sides:
        """Of a LoRA checkpoint. peft starts from the adapter that the run has exported."""
        run = RunFolder(mopd.train(self._write("sft", layers=layers), {"student.lora": {}}, progress=False).path)
        theirs = self._plain("export", adapter=str(run.adapter), out=str(self._out))
        return Sides([*MOPD, "export", run.root, self.folder / "exported"], theirs)

    def report(self, updates: int) -> Sides:
        """Of a real run, whose first update is repeated in its records. The jobs in one folder share that run."""
        if not (run := RunFolder(self.folder.with_name("reported"))).root.exists():
            mopd.train(self._write("grpo"), {"output": run.root}, progress=False)
        row = read_lines(run.metrics)[0]
        write_text(run.metrics, "".join(to_json(row | {"update": n + 1}) for n in range(updates)))
        write_document(run.summary, run.read_summary() | {"updates": updates})
        return Sides([*MOPD, "report", run.root])

    def run(self, updates: int, objective: str) -> Sides:
        """TRL 1.20 has no trainer for PPO."""
        config = self._write(objective, updates * SAMPLES, updates=updates)
        return Sides([*MOPD, "run", config], None if objective == "ppo" else self._trl(config))

    def distil_in_python(self, updates: int) -> Sides:
        teachers = {"a": {"model": _write_model(self.folder / "a", LAYERS)}}
        config = self._write("topk_kl", updates * SAMPLES, updates=updates, teachers=teachers)
        return Sides([sys.executable, "-c", TRAIN_IN_PYTHON, config], self._trl(config))

    def _answering(self, command: str, **more: Any) -> Command:
        return self._plain(command, dtype=self._dtype, rows=str(self._rows), max_tokens=MAX_TOKENS, **more)

    def _plain(self, command: str, **arguments: Any) -> Command:
        job = {"command": command, "model": str(self._student), **arguments}
        write_text(path := self.folder / "job.json", to_json(job))
        return [sys.executable, Path(__file__).with_name("plain_side.py"), path]

    def _trl(self, config: Path) -> Command:
        """An update's samples are short, so they make one micro-batch."""
        job = trl_jobs.describe(plan_run(load_config(config, [])).config, str(self._student))
        job |= {"settings": job["settings"] | {"dtype": self._dtype}, "save": str(self._out)}
        return trl_jobs.command(job, self.folder, self._trl_python)

    def _write(
        self,
        objective: str,
        rows: int = SAMPLES,
        layers: int = LAYERS,
        split: str = "train",
        updates: int = 1,
        **more: Any,
    ) -> Path:
        random = np.random.default_rng(0)

        def words(most: int) -> str:
            return " ".join(map(str, random.integers(2, VOCABULARY, random.integers(most // 4, most)).tolist()))

        lines = ({"prompt": words(LONGEST_PROMPT), "completion": " " + words(2 * USUAL_ANSWER)} for _ in range(rows))
        write_text(self._rows, "".join(map(to_json, lines)))
        task = f"{Path(__file__).with_name('arbitrary_reward.py')}:reward"
        tree = {
            "output": "run",
            "strategy": "manual",
            "student": {"model": _write_model(self._student, layers)},
            "objective": {"type": objective},
            "domains": {"a": {split: self._rows.name, "task": task, "samples_per_update": SAMPLES}},
            "sampling": {"max_tokens": MAX_TOKENS},
            "training": {"updates": updates},
        }
        write_text(path := self.folder / "run.yaml", yaml.safe_dump(tree | more))
        return path


def _write_model(folder: Path, layers: int) -> str:
    """A Qwen3 that stops after about one token in `USUAL_ANSWER`, so that its answers' lengths vary as real ones do."""
    tensors = load_file(
        path := write_model(folder, "qwen3", SIZES | {"num_hidden_layers": layers}) / "model.safetensors"
    )
    tensors["model.embed_tokens.weight"][:, 0] = WIDTH  # This outweighs the rest, so the head reads it as √WIDTH.
    tensors["lm_head.weight"][STOP, 0] = math.log(VOCABULARY / USUAL_ANSWER) / math.sqrt(WIDTH)
    path.unlink()  # The tensors may be mapped from it.
    save_file({name: tensor.bfloat16().float() for name, tensor in tensors.items()}, path, {"format": "pt"})
    return str(folder)

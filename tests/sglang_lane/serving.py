"""How the lane starts SGLang."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
COMMAND = [str(ROOT / ".tools/sglang/bin/python"), str(ROOT / "scripts/sglang_cpu/launch.py")]

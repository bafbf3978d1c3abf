"""The demo at full size, the tutorial that builds on it, and the README's first run. `make test-demo` runs this."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from launching import mopd, read_json, read_lines

README = Path(__file__).parents[2] / "README.md"
TUTORIAL = Path(__file__).parents[2] / "docs/tutorial.md"

pytestmark = pytest.mark.timeout(1500)


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """The tests share this folder, so that the demo trains its base model and teachers once."""
    return tmp_path_factory.mktemp("checkout")


def shell(commands, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    result = subprocess.run(
        ["bash", "-euc", commands], cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert result.returncode == 0, commands + result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    return result.stdout


def test_the_readmes_first_config_runs_as_it_stands_on_models_from_the_hub(tmp_path):
    config, commands = re.findall(r"```(?:yaml|sh)\n(.*?)```", README.read_text(), re.DOTALL)[:2]
    (tmp_path / "run.yaml").write_text(config)
    install, run = commands.splitlines()
    assert install.startswith("pip install . ")  # `make test-install` tests that.
    print(shell(run, tmp_path))
    summary = read_json(tmp_path / "runs/first/summary.json")
    assert (summary["status"], summary["verdict"]["outcome"]) == ("completed", "better")
    assert (tmp_path / "runs/first/model/model.safetensors").exists()


def test_the_tutorial_leads_to_a_student_with_both_skills(checkout):
    on_one_machine, _ = TUTORIAL.read_text().split("Train on Kubernetes\n")  # The cluster's lane runs the rest.
    install, demo, *steps = re.findall(r"```sh\n(.*?)```", on_one_machine, re.DOTALL)
    # `make test-demo` has done the first, and `shell` stands in for the second.
    assert install == "make setup\nsource .venv/bin/activate\n"
    check_demo(checkout / "runs/demo", shell(demo, checkout), "candidate", 0.90)

    _, checked, trained, scored = (shell(step, checkout) for step in steps)
    print(trained, scored)
    assert "make 2 from 20 12 6" in checked
    assert checked.endswith("is ready to run.\n")
    summary = read_json(checkout / "runs/tutorial/summary.json")
    assert (summary["status"], summary["warnings"]) == ("completed", {})
    assert (checkout / "runs/tutorial/report.html").exists()
    for domain, least in {"countdown": 60, "graph_color": 85}.items():
        assert summary["eval"][domain]["recovery"] >= 0.8
        assert float(re.search(rf"{domain}\W+200\W+([\d.]+)%", scored)[1]) >= least


@pytest.mark.parametrize("objective", ["reference_kl", "advantage"])
def test_the_student_gains_both_teachers_skills(checkout, objective):
    out = checkout / "runs/demo"
    built = {path: path.stat().st_mtime_ns for path in out.glob("stages/*/model/model.safetensors")}
    printed = mopd("demo", "--out", out, f"objective.type={objective}", seconds=1400).stdout
    assert {path: path.stat().st_mtime_ns for path in built} == built
    check_demo(out, printed, objective, 0.85)


def test_an_adapter_on_a_quantised_base_gains_the_skills_of_quantised_teachers(checkout):
    out = checkout / "runs/demo"
    quantized = ["student.quantize=nf4", "teachers.countdown.quantize=int8", "teachers.graph_color.quantize=nf4"]
    adapter = ["student.lora={}", "training.learning_rate=3e-3", "training.eval_every=0"]
    check_demo(out, mopd("demo", "--out", out, *quantized, *adapter, seconds=1400).stdout, "candidate", 0.90)


def check_demo(out, printed, objective, target):
    print(objective, printed[printed.index("Puzzles solved") :])
    results, rows = read_json(out / "results.json"), read_lines(out / "run/metrics.jsonl")
    scores = results["scores"]
    for domain, prompts in results["prompts"].items():
        assert prompts >= 300
        assert scores[f"{domain} teacher"][domain] >= scores["base"][domain] + 0.2
    assert results["mean_recovery"] >= target
    summary = read_json(out / "run/summary.json")
    assert (summary["objective"], summary["warnings"]) == (objective, {})
    assert [row["samples"] for row in rows] == [{"countdown": 64, "graph_color": 64}] * 40
    assert max(row["max_lag"] for row in rows) <= 2

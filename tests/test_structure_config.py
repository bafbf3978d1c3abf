"""Only a few functions make a config, and only the modules named here take the whole of one."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
WHOLE = re.compile(r"\b(Run|Resolved|Any)Config\b")

MAKE_ONE = {
    "mopd.cli.arguments:read_config",
    "mopd.config.config_file:load_config",
    "mopd.config.config_file:build_config",
    "mopd.config.from_python:validated",
    "mopd.demo.tictactoe:_configure",
    "mopd.config.keeping:_as_written",
    "mopd.launch.pods.chart_values:unpacked",
    "mopd.runs.manifest:read_run",
    "mopd.runs.manifest:stored_config",
    "mopd.config.resolved:resolve",
    "mopd_trainer.server:_resolve",  # It gathers the plan and the choices from rank 0, and calls `resolve`.
}
# These set one key of the user's config, before any plan is made from it.
COPY_ONE = {"mopd.demo.stages:run_last_stage", "mopd.launch.changes:check_next_run", "mopd.launch.local.run:_run"}

COMMANDS = {
    "mopd": "api",
    "mopd.demo": "puzzles stages tictactoe",
    "mopd.evaluation": "generating offline",
    "mopd.launch": "campaign changes",
    "mopd.launch.cluster": "plan shipping",
    "mopd.launch.doctor": "report trials",
    "mopd.launch.local": "launcher layout run",
    "mopd.launch.pods": "chart_values check companions gpus sglang_files trainer",
    "mopd.prepare": "finished merged_start",
    "mopd.prepare.checks": "check replies showing",
}
SERVICES = {
    "mopd.rpc": "process",
    "mopd_buffer": "__main__",
    "mopd_rollout": "__main__ phases server",
    "mopd_teacher": "__main__ loading server",
    "mopd_trainer": "__main__ building server trial",
    "mopd_trainer.learning": "building",
}
# Their subject is the config itself: they read, plan, choose, store or compare it.
ABOUT_THE_CONFIG = {
    "mopd.config": "campaign_file config_file from_python keeping resolved",
    "mopd.prepare": "topology",
    "mopd.prepare.strategy": "choosing rule",
    "mopd.reports.comparing": "runs",
    "mopd.runs": "decisions dividing fixes identity kept_domains label_limits manifest mirror plan trust",
    "mopd_trainer.records": "model_card",
}
# These are not entry points, but each reads most of the sections.
READ_MOST_OF_IT = {
    "mopd.evaluation": "baseline frozen held_out trials",
    "mopd.prepare": "merge_scales quantized_teachers",
    "mopd.prepare.memory": "demand",
    "mopd.prepare.strategy": "measuring",
}


def nodes():
    for package in (ROOT / "mopd", *ROOT.glob("services/*/mopd_*")):
        for path in package.rglob("*.py"):
            if "Config" in (source := path.read_text()):
                module = ".".join(path.relative_to(package.parent).with_suffix("").parts)
                yield from ((module, node) for node in ast.walk(ast.parse(source)))


def is_whole(annotation):
    return annotation is not None and bool(WHOLE.search(ast.unparse(annotation)))


def test_only_reading_or_resolving_makes_a_config():
    makers, copiers = set(), set()
    for module, node in nodes():
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            copies = [f"{argument.arg}.model_copy" for argument in node.args.args if is_whole(argument.annotation)]
            if is_whole(node.returns):
                makers.add(f"{module}:{node.name}")
            if copies and any(ast.unparse(call.func) in copies for call in ast.walk(node) if type(call) is ast.Call):
                copiers.add(f"{module}:{node.name}")
    assert (makers, copiers) == (MAKE_ONE, COPY_ONE)


def test_only_the_listed_modules_take_or_hold_a_whole_config():
    listed = {
        f"{package}.{name}"
        for group in (COMMANDS, SERVICES, ABOUT_THE_CONFIG, READ_MOST_OF_IT)
        for package, names in group.items()
        for name in names.split()
    }
    assert {module for module, node in nodes() if is_whole(getattr(node, "annotation", None))} == listed

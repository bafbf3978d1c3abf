import subprocess
import sys


def test_the_launcher_waits_for_no_model_library():
    program = "import sys, mopd.api, mopd.cli, mopd.launch.local.run; print({'torch', 'transformers'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


ASK_FOR_HELP = """
import contextlib, sys, typer
from mopd import cli
from mopd.__main__ import main

def paths(command, *path):
    yield path
    for name, part in getattr(command, "commands", {}).items():
        yield from paths(part, *path, name)

for path in paths(typer.main.get_command(cli.app)):
    sys.argv = ["mopd", *path, "--help"]
    with contextlib.suppress(SystemExit):
        main()
print(*sys.modules, file=sys.stderr)
"""


def test_help_waits_for_no_library_that_only_the_commands_need():
    done = subprocess.run([sys.executable, "-c", ASK_FOR_HELP], capture_output=True, text=True, check=True)
    assert "--gpu-memory" in done.stdout and "--mistakes" in done.stdout
    imported = done.stderr.split()
    assert not {"pydantic", "rich", "structlog", "yaml", "numpy", "grpc", "torch"} & set(imported)
    assert {name.split(".")[1] for name in imported if name.startswith("mopd.")} == {"__main__", "base", "cli"}

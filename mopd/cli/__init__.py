"""The `mopd` command, with a file for each group of subcommands.

A subcommand imports what it needs only when it runs, because torch takes seconds, and even rich, structlog and the
config's schema would be felt in `--help`.
"""

import os
import sys

import typer

from mopd.base.errors import Interrupted, MopdError
from mopd.base.secrecy import guard_output
from mopd.cli.cluster import fetch, status, submit
from mopd.cli.data_sets import puzzles, tictactoe, verify
from mopd.cli.demos import demo, play
from mopd.cli.models import evaluate, export, generate, merge
from mopd.cli.results import campaign, compare, report, samples, verify_run
from mopd.cli.training import check, doctor, run

# Unless a group's own `--help` has a value, typer imports pydantic to check it, which doubles the time of a command's.
GROUP = {"default_map": {"help": False}}

app = typer.Typer(
    help="Merge specialist language models into one student by multi-teacher on-policy distillation.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings=GROUP,
)
data = typer.Typer(help="Write or verify the data of the built-in tasks.", no_args_is_help=True, context_settings=GROUP)
app.add_typer(data, name="data")

# `--help` lists the commands in this order.
app.command()(demo)
app.command()(play)
app.command()(run)
app.command()(campaign)
app.command()(compare)
app.command()(report)
app.command()(samples)
app.command("verify")(verify_run)
app.command()(check)
app.command()(doctor)
app.command("eval")(evaluate)
app.command()(generate)
app.command()(export)
app.command()(merge)
app.command()(submit)
app.command()(status)
app.command()(fetch)
data.command()(puzzles)
data.command()(tictactoe)
data.command()(verify)
for command in (*app.registered_commands, *data.registered_commands):
    command.short_help = command.callback.__doc__  # Or the list would cut each to one line.


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    if sys.argv[-1] != "--help":
        from mopd.base.logs import silence_events
        from mopd.base.system import collect_seldom

        collect_seldom()
        silence_events()
    guard_output()
    try:
        app()
    except MopdError as error:
        from mopd.base import terminal

        if isinstance(error, Interrupted):
            terminal.err.print(str(error), style="yellow")
        else:
            terminal.err.print(f"error: {error}", style="red")
        sys.exit(error.exit_status)

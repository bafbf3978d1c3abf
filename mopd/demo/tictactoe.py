"""`mopd demo tictactoe`: a random model learns the format from a weak player, and then the game by playing it."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from mopd.base import terminal
from mopd.base.errors import InputError
from mopd.base.ownership import write_own
from mopd.base.run_folder import RunFolder, atomic_folder, lock, to_json
from mopd.config import RunConfig
from mopd.config.config_file import build_config, dump_config
from mopd.demo import tictactoe_recipe as recipe
from mopd.demo import tiny_model
from mopd.demo.stages import claim_folder, run_last_stage, run_stages
from mopd.environments import games
from mopd.environments.board import EMPTY
from mopd.environments.tictactoe import OPPONENTS, compact_rows
from mopd.evaluation.offline import score_model
from mopd.launch.local.sharing import shared_nursery
from mopd.prepare.checks.output import refuse_overwriting
from mopd.reports import display

COLUMNS = ("win", "draw", "loss", "format", "invalid")


def run_demo(out: Path, overrides: Sequence[str]) -> None:
    """Whatever an earlier call finished in `out` is reused."""
    config = _configure(out, overrides)
    claim_folder(out, "run.yaml", "distil.yaml", "results.json")
    refuse_overwriting(RunFolder(config.output), config.models)
    with lock(out), shared_nursery(config.timeouts.startup):
        _write_inputs(out)
        run_stages(out, {"weak player (sft)": recipe.sft()})
        run_last_stage(out, config, f"player ({config.objective.type})")
        write_own(out / "distil.yaml", dump_config(build_config(recipe.distillation(), [], "distil", out), out))
        final = RunFolder(config.output).model
        models = {"base": out / recipe.BASE_MODEL, "sft": out / recipe.SFT_MODEL, config.objective.type: final}
        results = {stage: _test(config, model) for stage, model in models.items()}
        write_own(out / "results.json", to_json(results, indent=2))
    rows = [
        [stage, opponent, *map(display.percent, figures.values())]
        for stage, opponents in results.items()
        for opponent, figures in opponents.items()
    ]
    count = min(games.HELD_OUT_GAMES, (config.evaluation.max_prompts or 10**9) // len(OPPONENTS))
    terminal.print_table(f"{count} greedy test games against each opponent", ["stage", "opponent", *COLUMNS], rows)
    terminal.out.print(f"Play it: mopd play {final}\nDistil it into the SFT model: mopd run {out / 'distil.yaml'}")


def _configure(out: Path, overrides: Sequence[str]) -> RunConfig:
    """Builds the config. Each objective has its own recipe, so it first finds which one the overrides choose."""
    probe = {**recipe.reinforcement(recipe.DEFAULT_OBJECTIVE), "objective": {"type": recipe.DEFAULT_OBJECTIVE}}
    objective = build_config(probe, overrides, "the demo's config", out).objective.type
    if objective not in ("ppo", "grpo"):
        raise InputError(f"objective.type: this demo trains with ppo or grpo, not {objective}")
    return build_config(recipe.reinforcement(objective), overrides, "the demo's config", out)


def _write_inputs(out: Path) -> None:
    if not (data := out / "data").exists():
        with atomic_folder(data) as scratch:
            games.write(scratch, recipe.GAMES, recipe.MISTAKES, recipe.EPSILONS, compact=True)
    elif not (data / "tictactoe-sft.jsonl").exists():
        raise InputError(f"{data} is not this demo's; choose another --out")
    if not (model := out / recipe.BASE_MODEL).exists():
        boards = map("".join, itertools.product(*(f"{cell}XO" for cell in EMPTY)))
        rows = sorted({row for board in boards for row in compact_rows(board)})
        replies = [word for cell in range(9) for word in games.reply(EMPTY, cell, compact=True).split()]
        with atomic_folder(model) as scratch:
            tiny_model.write(scratch, ["invalid", *replies, *rows], seed=0, layers=2)


def _test(config: RunConfig, model: Path) -> dict[str, dict[str, float | None]]:
    metrics = score_model(config, str(model), "test")["tictactoe"]["metrics"]
    return {opponent: {name: metrics.get(f"{opponent}.{name}") for name in COLUMNS} for opponent in OPPONENTS}

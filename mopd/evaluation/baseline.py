"""Scores `student.model` in a trial, for a run whose version 0 is another model or was scored by other rules."""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from mopd.base import turns
from mopd.base.errors import MopdError
from mopd.base.logs import log
from mopd.base.run_folder import RunFolder, read_document, to_json, write_text
from mopd.config.resolved import ResolvedConfig
from mopd.evaluation.asking import Evaluation, evaluate
from mopd.evaluation.frozen import FrozenModels
from mopd.evaluation.held_out import held_out_sets, scored_domains
from mopd.evaluation.rambling import evaluate_untrained
from mopd.evaluation.trials import Trial, Trials, keeps_its_merge
from mopd.rpc.channels import together
from mopd.rpc.clients.teacher import TeacherClient
from mopd.runs.manifest import add_to_manifest
from mopd.runs.stored_models import described_student
from mopd.text.tokenizer import Tokenizer


def score_base(config: ResolvedConfig) -> dict[str, Any]:
    """Returns each domain's figures, and writes the answers to the run's `samples/`."""
    if not (scored := scored_domains(config.domains)):
        return {}
    if keeps_its_merge(config):
        log.warning("base_not_scored", cause="rollout's server holds the merge for good, so that is the baseline")
        return {}
    sets = held_out_sets(config, "eval", scored)
    known = FrozenModels(config).base()
    has_template = bool(Tokenizer(described_student(config.student), config.sampling).chat_template)

    async def answer(trial: Trial) -> list[Evaluation]:
        ask = known.around(trial.ask)
        return await together(
            evaluate(ask, part.asking, part.rows) if has_template else evaluate_untrained(ask, part)
            for part in sets.values()
        )

    evaluations = dict(zip(sets, Trials.of(config).measure(None, answer), strict=True))
    examples = (example for name, found in evaluations.items() for example in found.examples(name))
    write_text(RunFolder(config.output).samples / "base.jsonl", "".join(map(to_json, examples)))
    return {name: found.figures() | found.statistics() for name, found in evaluations.items()}


@contextmanager
def scoring_merged_teachers(config: ResolvedConfig) -> Iterator[None]:
    """They answer the held-out rows while the block tries merges, and the run then finds their answers known."""

    async def answer() -> None:
        frozen, routes = FrozenModels(config), config.teaching.routes
        names = [name for name in scored_domains(config.domains) if routes.get(name) in config.merged_teachers]
        clients = {name: TeacherClient(config.contacts[routes[name]]) for name in names}
        async with turns.timeout(config.timeouts.evaluation):
            if kept := {name: client for name, client in clients.items() if await frozen.keeps(client)}:
                await frozen.score_teachers(kept, held_out_sets(config, "eval", kept))

    def work() -> None:
        with suppress(MopdError, TimeoutError):  # The run asks again, and reports the failure.
            asyncio.run(answer())

    (thread := threading.Thread(target=work, name="teachers", daemon=True)).start()
    yield
    thread.join()


def renew(config: ResolvedConfig) -> None:
    """The manifest's `scoring` rises when earlier scores no longer hold, as when a reward function has changed."""
    manifest = read_document((folder := RunFolder(config.output)).manifest)
    if (scoring := manifest.get("scoring", 0)) != manifest.get("baseline", {}).get("scoring", 0):
        add_to_manifest(folder, baseline={"scoring": scoring, "domains": score_base(config)})

"""Builds the trainer, and hands each of its parts the sections of the config that it reads."""

import json
import math
import threading
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from mopd.base.run_folder import RunFolder, read_document
from mopd.base.turns import Turn
from mopd.config.division import ROWS, name_divisions
from mopd.config.resolved import ResolvedConfig
from mopd.config.start import START, Start
from mopd.data import rows_by_domain
from mopd.episodes.replies import held_out_replies
from mopd.evaluation.frozen import FrozenModels
from mopd.evaluation.held_out import HeldOut, held_out_sets, scored_domains
from mopd.evaluation.held_out_kl import HeldOutKl
from mopd.rpc.clients.buffer import BufferClient
from mopd.rpc.clients.rollout import RolloutClient
from mopd.rpc.serving import Host
from mopd.runs.clearing import remove_payloads
from mopd.runs.manifest import public_settings
from mopd.runs.mirror import Mirror
from mopd.runs.tracking import Trackers
from mopd.runs.watching import ModelWatch
from mopd.scorers import Scorers
from mopd.text.tokenizer import Tokenizer
from mopd.v1.buffer_pb2 import DomainPlan, OpenRequest, Weights
from mopd.weights.route import Source, make_sender
from mopd.weights.volume import Volume
from mopd_trainer import setbacks, sft_rows
from mopd_trainer.checkpoints import Checkpoints
from mopd_trainer.exchange.batches import Batches
from mopd_trainer.exchange.exchange import Exchange
from mopd_trainer.exchange.publisher import Publisher, next_incarnation
from mopd_trainer.learning.building import build_learner
from mopd_trainer.ranks import Ranks
from mopd_trainer.records.evaluator import Evaluator
from mopd_trainer.records.history import History
from mopd_trainer.records.model_card import model_card
from mopd_trainer.records.record import Record
from mopd_trainer.saver import Saver
from mopd_trainer.tenancy import Tenancy
from mopd_trainer.trainer import Follow, Trainer


def build_trainer(
    config: ResolvedConfig,
    ranks: Ranks,
    follow: Follow,
    stop: threading.Event,
    host: Host | None,
    mirror: Mirror,
    turn: Turn | None = None,
) -> Trainer:
    """Only rank 0 has a `host`. Any `turn` must be held."""
    folder, training = RunFolder(config.output), config.training
    models = ModelWatch(config.output) if ranks.leads else None
    learner = build_learner(config, ranks, stop)
    checkpoints, tokenizer = Checkpoints(folder, training.keep_checkpoints, learner), learner.student.tokenizer
    record = _open_record(config, checkpoints.restore(), ranks.leads)
    going_back = setbacks.Setbacks(folder, training.learning_rate, config.is_auto) if ranks.leads else None
    for number, setback in enumerate(going_back.past if going_back else (), 1):
        record.warn(f"setback_{number}", setbacks.describe(setback))
    context, sft = config.sampling.context, None
    if not config.generates:
        sft = sft_rows.SftRows(config.trained_domains, config.divisions, config.seed, context, tokenizer)
    held_out = held_out_sets(config) if sft or ranks.leads else {}
    replies = [
        sample
        for name, part in (held_out if sft else {}).items()
        for sample in held_out_replies(tokenizer, name, part.rows, context)
    ]
    exchange = None
    if host and models and config.needs_rollout:
        source = Source(learner.student, ranks.device, host, config.rollout, config.timeouts)
        settings = {**config.choices.settings, ROWS: name_divisions(config.divisions)}
        if config.student.merge:
            settings[START] = asdict(Start(Path(config.student.model).name))
        exchange = Exchange(
            *begin_incarnation(config, record, source, settings),
            _evaluator(config, held_out, record.history, tokenizer, models.check),
        )
    saver = Saver(
        folder=folder,
        learner=learner,
        checkpoints=checkpoints,
        record=record,
        mirror=mirror,
        export_dtype=training.export_dtype,
        trusts_remote_code=config.student.trust_remote_code,
        shutdown_seconds=config.timeouts.shutdown,
        model_card=partial(model_card, config),
        setbacks=going_back,
    )
    return Trainer(
        training=training,
        folder=folder,
        ranks=ranks,
        follow=follow,
        learner=learner,
        saver=saver,
        tenancy=Tenancy(turn, learner, checkpoints, record, stop),
        record=record,
        sft=sft,
        replies=replies,
        evaluates=config.evaluates,
        may_stop=config.may_stop_early and config.evaluates,
        keeps_rollouts=config.tracking.keep_rollouts,
        models=models,
        exchange=exchange,
    )


def _open_record(config: ResolvedConfig, history: History, writes: bool) -> Record:
    folder, choices, is_merged = RunFolder(config.output), config.choices, bool(config.student.merge)
    trackers = Trackers(folder, config.tracking, public_settings(config), history.update) if writes else None
    record = Record(
        folder, history, config.training, config.phase, trackers, is_auto=config.is_auto, is_merged=is_merged
    )
    history.choices = list(choices.reasons)
    for number, fix in enumerate(choices.fixes, 1):
        record.warn(f"fix_{number}", fix)
    if (baseline := choices.baseline) and baseline["scoring"] != history.scoring:
        history.score_again(baseline["scoring"], baseline["domains"], bool(scored_domains(config.domains)))
    if writes and is_merged:
        history.merge = read_document(folder.manifest)["merge"]
    if writes and any(teacher.quantize for teacher in config.teaching.active.values()):
        history.quantized = read_document(folder.manifest)["quantized"]
    return record


def _evaluator(
    config: ResolvedConfig,
    sets: Mapping[str, HeldOut],
    history: History,
    tokenizer: Tokenizer,
    check_models: Callable[[], None],
) -> Evaluator:
    scorers, teaching = Scorers(tokenizer, config.episode_rules, config.contacts), config.teaching
    teachers = {domain: scorers.client(name) for domain, name in teaching.routes.items() if domain in sets}
    distances = {
        domain: HeldOutKl(tokenizer, scorers.for_evaluation(teaching, domain), own, teaching.scores_top_k(own.name))
        for domain, own in teachers.items()
        if teaching.distils
    }
    folder, rollout = RunFolder(config.output), RolloutClient(config.rollout.address, config.timeouts)
    frozen, rambles = FrozenModels(config), not (config.student.merge or tokenizer.chat_template)
    in_turn = len(teachers) if config.teachers_take_turns else 0
    return Evaluator(
        sets, rollout, teachers, distances, history, folder, config.timeouts, check_models, frozen, rambles, in_turn
    )


def begin_incarnation(
    config: ResolvedConfig, record: Record, source: Source, settings: Mapping[str, Any]
) -> tuple[Publisher, Batches]:
    """`settings` are those that mopd chose, which the replicas get through the buffer."""
    folder, history = RunFolder(config.output), record.history
    buffer = BufferClient(config.buffer.address, config.timeouts)
    group_size = config.objective.needs.group_size
    domains = [
        DomainPlan(name=name, rows=len(rows), quota=config.domains[name].samples_per_update // group_size)
        for name, rows in rows_by_domain(config.trained_domains if config.generates else {}, config.divisions).items()
    ]
    incarnation = next_incarnation(folder.incarnation, history)
    opening = OpenRequest(
        run_id=history.incarnation["run_id"],
        weights=Weights(incarnation=incarnation),
        domains=domains,
        updates=config.training.updates,
        # Roles that take turns would gain no time from samples that are stale.
        max_lag=0 if config.placement == "turns" else config.training.max_lag,
        seed=config.seed,
        settings=json.dumps(settings) if settings else "",
        payload_bytes=math.ceil(config.buffer.max_mib * 2**20),
    )
    remove_payloads(folder)
    volume = Volume(folder, incarnation, source.student.adapter, history.published)
    publisher = Publisher(buffer, make_sender(config.rollout.weight_route, source, volume), opening, folder, history)
    return publisher, Batches(buffer, publisher, record, config.training, config.timeouts)

"""Everything that can be known to be wrong before a service starts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from mopd.base.errors import InputError, RunError, blaming
from mopd.base.run_folder import RunFolder
from mopd.base.system import release_memory
from mopd.config import Placement, RunConfig, StudentConfig, TeacherConfig
from mopd.config.resolved import resolve
from mopd.engines import backend_of
from mopd.episodes.toolbox import toolbox
from mopd.hub import check_weights, skeleton
from mopd.models.architecture import Architecture
from mopd.models.lora import add_adapter, fetch_adapter, unusual
from mopd.models.mixtures.expert_division import check_division
from mopd.models.mixtures.replay_checks import check_replay
from mopd.models.packed.packing import check_split
from mopd.models.stored.mergeable import Merge, check_mergeable
from mopd.models.stored.weight_files import holds_weights
from mopd.models.vision import check_family
from mopd.prepare.checks.data import Survey, survey_data
from mopd.prepare.checks.disk import check_disk, image_bytes
from mopd.prepare.checks.images import check_engine, check_shown_to, check_student, largest_image, reads
from mopd.prepare.checks.kernels import check_kernels
from mopd.prepare.checks.lengths import Readers, check_lengths
from mopd.prepare.checks.machine import check_machine
from mopd.prepare.checks.output import check_output, check_resuming
from mopd.prepare.checks.own_loss import check_own_loss
from mopd.prepare.checks.placement import Hardware, describe_buffer, plan_memory
from mopd.prepare.checks.quantized import check_quantized
from mopd.prepare.checks.replies import check_replies
from mopd.prepare.checks.servers import BRIEF_SECONDS, check_server, describe_teacher, probe_teacher, refuse_writers
from mopd.prepare.checks.teacher_prompts import TeacherPrompts
from mopd.prepare.checks.teachers import check_teacher, check_turns, opens_weights
from mopd.prepare.checks.templated import Frames
from mopd.prepare.memory.demand import Demand
from mopd.prepare.merged_start import UNTRIED, check_choice, untried_scale
from mopd.prepare.strategy.choosing import choose_unmeasured
from mopd.prepare.strategy.rule import open_keys
from mopd.prepare.topology import Topology
from mopd.runs.identity import decide
from mopd.runs.kept_domains import check_kept, describe_kept, naming_forget
from mopd.runs.mirror import Mirror
from mopd.runs.plan import plan_run
from mopd.runs.provenance import sources
from mopd.runs.reach import ReachRule, stored_reach
from mopd.runs.stored_models import described_plan
from mopd.runs.tracking import check_trackers
from mopd.text.compatibility import compare_teacher, compare_tokens, reads_own_template
from mopd.text.tokenizer import Tokenizer


@dataclass
class Findings:
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    placement: Placement = "apart"
    may_lack_memory: bool = False
    lacks_weights: bool = False


def check(
    given: RunConfig,
    hardware: Hardware | None = None,
    machine: bool = True,
    patient: bool = False,
    for_pods: bool = False,
) -> Findings:
    """Raises InputError for the first fault that would stop or spoil the run: here, or on the given hardware.

    Without `machine`, devices, programs, Redis and memory are left out, as they belong to other hosts. If `patient`,
    a server that the config attaches to may take `timeouts.startup` to come up. With `for_pods`, the chart will run it.
    """
    if not given.trained_domains:
        raise InputError("domains: none has `train` rows; add them, or only score a model with `mopd eval`")
    refuse_writers(given.teaching.active)
    folder, epochs = RunFolder(given.output), given.training.epochs
    of_kept = [] if folder.has_begun() else check_kept(given)
    with naming_forget(given.domains):
        config = (plan := plan_run(given)).config
        frames = Frames(config.student, config.teaching, config.sampling)
        surveys, warnings = survey_data(plan.rows, config.phase, config.episode_rules, frames)
    release_memory()
    findings = Findings(warnings=[*(fix.describe() for fix in plan.fixes), *of_kept, *plan.warnings, *warnings])
    findings.notes += describe_kept(config)
    if epochs:
        findings.notes.append(f"training.epochs: {epochs:g} is {config.training.updates:,} updates")
    check_output(folder, config.models)
    decision, is_finished = decide(config), folder.is_finished(config.training.updates, config.may_stop_early)
    if decision.changes or not is_finished:
        check_resuming(
            folder, decision, config.training.updates, bool(config.mirror), findings.notes, findings.warnings
        )
    if not folder.has_begun():
        choices = choose_unmeasured(plan)
        findings.notes += [choice.describe() for choice in [*plan.choices, *choices]]
        config = resolve(config, config.plan, config.choices.adding(choices))
        if config.teaching.distils and (unset := open_keys(config)):
            findings.notes.append(f"strategy: when the run starts, mopd will choose {', '.join(unset)}")
    if config.training.teacher_warmup >= config.training.updates:
        findings.warnings.append("training.teacher_warmup covers every update, so the run never goes on-policy.")
    if config.objective.needs.domain_weights == "none":
        findings.warnings += [
            f"domains.{name}.share has no effect without objective.domain_weights; set that, or samples_per_update."
            for name, domain in config.new_domains.items()
            if domain.share != 1
        ]
    _check_mirror(Mirror(config), folder, findings)
    config = resolve(config, described_plan(config.plan, config.student, config.used_teachers), config.choices)
    check_trackers(config.tracking)
    topology, only_plans = Topology.of(config), machine and hardware is not None
    findings.placement = topology.placement
    if only_plans and (absent := _without_weights(config.models)):
        findings.warnings.append(f"The run will need the weights of {', '.join(absent)}, which are not there yet.")
        findings.lacks_weights = True
    if machine and hardware is None:
        findings.warnings += check_machine(topology, config.buffer.redis_url)
    with blaming("student"):
        student = Tokenizer(config.student, config.sampling)
        if opens_weights(config.student.model, only_plans):
            check_weights(config.student)
        rollout = backend_of(config.rollout.engine)
        if config.needs_rollout:
            rollout.check_model(config.student)
        if config.student.lora:
            rollout.check_targets(config.student.lora.targets or ())
            with torch.device("meta"):
                module = skeleton(config.student, torch.float32)
                adapter = add_adapter(module, config.student.lora, config.student, stored_reach(folder))
            if config.needs_rollout and not (engine := config.rollout.engine.capabilities).applies_any_adapter:
                if adapter.target_parameters:
                    raise InputError(
                        f"lora.targets names routed experts, whose adapters mopd does not send to {engine.name}; "
                        "name only the attention's layers, or use the torch engine"
                    )
                sft_domains = {} if config.generates else config.trained_domains
                ReachRule(folder, student, engine, sft_domains, config.divisions).check(config.student)
    if hardware is None and not is_finished:  # A trainer's pod has the run's volume.
        images = image_bytes(surveys, config.training.updates, config.evaluation.max_prompts)
        findings.warnings += check_disk(folder, topology, config.evaluates, Demand.of(config, 0).waiting_bytes, images)
    findings.warnings += check_quantized(config.student, config.teaching.active, machine and hardware is None)
    check_own_loss(config.phase, len(student.known))
    if config.training.sequence_ranks > 1:
        check_split(Architecture(skeleton(config.student, torch.float32)), config.training.sequence_ranks)
    if config.training.expert_ranks > 1:
        check_division(Architecture(skeleton(config.student, torch.float32)), config.training.expert_ranks)
    if config.training.replay_routes:
        check_replay(Architecture(skeleton(config.student, torch.float32)))
    if unknown := [i for i in config.sampling.stop_token_ids if i not in student.tokens]:
        raise InputError(f"sampling.stop_token_ids: the student has no token {unknown[0]}")
    for use in (survey.use for survey in surveys):
        if config.generates or (not use.is_trained and config.needs_rollout):
            toolbox(use.rules, use.name, student)
    findings.warnings += check_replies(config, surveys, student)
    if config.student.merge:
        check_choice(config.student.merge, config.domains, config.phase)
        _check_merge(Merge(config.student, config.merged_teachers, config.sampling, config.output), only_plans)
        if untried_scale(config, for_pods and config.placement != "turns"):
            findings.warnings.append(f"student.merge.scale: {UNTRIED}. The teachers are averaged.")
        if config.student.merge.scale == "auto" and not config.generates:
            _check_scale_is_judged(surveys)
    teaching, ours = config.teaching, student.describe()
    contacts = {name: config.contacts[name] for name in teaching.active}
    contexts, readers = {}, dict[str, Readers]()
    for survey in surveys:
        check_student(survey.images, student.sees_images)
    if image := largest_image(survey.images for survey in surveys):
        with blaming("student"):
            check_family(config.student)
        if config.needs_rollout:
            check_engine("rollout", config.rollout.engine, config.student)
    shown = {name: largest_image(s.images for s in surveys if reads(name, s.use)) for name in contacts}
    if config.training.train_tower and not config.has_images:
        raise InputError("training.train_tower: no row has an image, so nothing would reach a tower; remove it")
    for name, contact in contacts.items():
        taught = [survey for survey in surveys if survey.use.teacher == name]
        teacher, tokenizer = check_teacher(contact, config.sampling, taught, only_plans)
        for survey in surveys:
            check_shown_to(name, survey.use, survey.images, ours, teacher)
        if shown[name] and contact.teacher.model:
            check_engine(f"teachers.{name}", contact.teacher.engine, contact.teacher.source)
        findings.warnings += compare_teacher(teaching, config.sampling, name, ours, teacher)
        prompts = TeacherPrompts(contact, student, tokenizer)
        if is_own := reads_own_template(teaching, name, ours, teacher):
            check_turns(prompts, taught)
        contexts[name] = teacher.context
        readers[name] = Readers(student, prompts if is_own else None, tokenizer, prompts)
    if hardware is None and (machine or torch.cuda.is_available()):  # A trainer's pod has the other workers' image.
        findings.warnings += check_kernels(topology)
    if machine and hardware is None and not is_finished:
        patience = config.timeouts.startup if patient else min(config.timeouts.reconnect, BRIEF_SECONDS)
        if config.needs_rollout:
            check_server("rollout", config.rollout.engine, config.timeouts, patience)
        for name, contact in contacts.items():
            if contact.teacher.address:
                if contact.teacher.model:  # One with no `model` has been described by now.
                    with blaming(f"teachers.{name}.address"):
                        compare_tokens(name, ours, describe_teacher(contact, patience))
            elif contact.teacher.has_weights:
                check_server(f"teachers.{name}", contact.teacher.engine, config.timeouts, patience)
            else:
                probed = contact, config.phase, config.sampling, patience
                contexts[name] = probe_teacher(*probed, findings.notes, shown[name])
    longest = 0
    for survey in surveys:
        route = survey.use.teacher or ""
        scorers = (route, teaching.references.get(route, ""))
        context = min(filter(None, (student.context, config.sampling.context, *map(contexts.get, scorers))))
        reading = readers.get(route, Readers(student, None, None))
        longest = max(longest, check_lengths(survey, reading, context, findings.notes, findings.warnings))
    if machine:
        eval_rows = {name: len(rows) for (name, split), rows in plan.rows.items() if split == "eval"}
        findings.notes += describe_buffer(demand := Demand.of(config, longest, image, eval_rows), config.buffer.max_mib)
    if machine and (hardware := hardware or Hardware.here()):
        chooses, refuses = config.placement == "auto" and not for_pods, config.check_memory and not is_finished
        memory = plan_memory(topology, chooses, hardware, demand, refuses)
        findings.notes += memory.notes
        findings.warnings += memory.warnings
        findings.placement, findings.may_lack_memory = memory.placement, bool(memory.warnings)
    return findings


def _check_mirror(mirror: Mirror, folder: RunFolder, findings: Findings) -> None:
    try:
        mirror.check()
    except RunError as error:
        if not folder.saved_updates():
            raise InputError(f"{error}; check the URL and its credentials") from error
        findings.warnings.append(f"{error}.")  # A run that can resume does not wait for its mirror.


def _without_weights(models: Mapping[str, StudentConfig | TeacherConfig]) -> list[str]:
    """The keys of the folders that mopd would load, and that have only a config."""
    loaded = {
        key: model
        for key, model in models.items()
        if isinstance(model, StudentConfig) or not (model.address or model.engine.capabilities.url)
    }
    folders = (source for source in sources(loaded) if source.kind != "tokenizer" and Path(source.name).is_dir())
    return [source.key for source in folders if not holds_weights(source.name)]


def _check_merge(merge: Merge, only_plans: bool) -> None:
    check_mergeable(merge)
    for name, teacher in merge.teachers.items():
        with blaming(f"teachers.{name}"):
            if opens_weights(teacher.source.model, only_plans):
                check_weights(teacher.source)
            if teacher.adapter and opens_weights(teacher.adapter, only_plans):
                unusual(str(fetch_adapter(teacher)))  # It reads the adapter's files.


def _check_scale_is_judged(surveys: Sequence[Survey]) -> None:
    """For a run whose student generates nothing, and so is not compared with a teacher."""
    held_out = (survey for survey in surveys if survey.use.split == "eval")
    if not any(survey.use.domain.task or any(row.reply for row in survey.rows) for survey in held_out):
        raise InputError("student.merge.scale: the `eval` rows have no task and no reply to choose by; set a number")

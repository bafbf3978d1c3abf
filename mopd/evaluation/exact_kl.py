"""`mopd eval --kl`: the reverse KL from a teacher over the whole vocabulary, with both models in this process."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from mopd.base.errors import InputError
from mopd.config import SamplingConfig
from mopd.config.teaching import Teaching
from mopd.engines import Served, load_in_process
from mopd.evaluation.asking import Evaluation
from mopd.evaluation.held_out import HeldOut
from mopd.models import stops
from mopd.models.batch import Pair
from mopd.models.model import CausalModel
from mopd.runs.stored_models import described_teachers, source_and_adapter, whole_model
from mopd.samples.prompt import make_prompt
from mopd.samples.sample import INT
from mopd.samples.wire import unpack
from mopd.text.compatibility import compare_tokens, reads_own_template
from mopd.text.tokenizer import Tokenizer


def teacher_tokenizer(teaching: Teaching, sampling: SamplingConfig, domain: str, student: Tokenizer) -> Tokenizer:
    name = teaching.routes.get(domain)
    if name is None or teaching.teachers[name].model is None:
        raise InputError(f"--kl needs the weights of a teacher for the domain {domain}, and the config names none")
    if teaching.teachers[name].vocabulary == "own":
        raise InputError(f"--kl is the exact KL over one vocabulary, and teacher {name} has `vocabulary: own`")
    if not teaching.teachers[name].has_weights:
        raise InputError(f"--kl needs the teacher's weights, and those of teachers.{name} are at its server")
    teacher = Tokenizer.for_teacher(described_teachers(teaching.routed)[name], sampling)
    compare_tokens(name, student.describe(), teacher.describe())
    return teacher


def reverse_kls(
    teaching: Teaching,
    name: str,
    domains: Mapping[str, tuple[HeldOut, Evaluation]],
    student: CausalModel,
    ours: Tokenizer,
    theirs: Tokenizer,
    budget: int,
) -> dict[str, float]:
    """By domain, the token mean of KL(student || the teacher `name`) at the positions of the sampled answers.

    The teacher reads each prompt as it does in training. A pass has at most `budget` tokens.
    """
    source, adapter = source_and_adapter(teaching.teachers[name])
    adapters = {"teacher": adapter} if adapter else {}
    with whole_model(source.model, source.trust_remote_code) as folder:
        served = Served(source.model_copy(update={"model": folder}), theirs, adapters=adapters)
        engine = load_in_process(teaching.teachers[name].engine, served)
    engine.select("".join(adapters))
    reader = theirs if reads_own_template(teaching, name, ours.describe(), theirs.describe()) else ours
    teacher, found = engine.model, {}
    for domain, (held_out, sampled) in domains.items():
        asked, hinted = _pairs(held_out, sampled, ours, ours), _pairs(held_out.for_teacher(), sampled, reader, theirs)
        total = 0.0
        for batch in _batches(student, asked, budget):
            our_states = _states(student, [asked[row] for row in batch], budget)
            their_states = _states(teacher, [hinted[row] for row in batch], budget)
            total += _summed_kl(student, our_states, teacher, their_states, ours.stop_action)
        found[domain] = total / sum(len(pair.response) for pair in asked)
    return found


def _pairs(held_out: HeldOut, sampled: Evaluation, reader: Tokenizer, of_images: Tokenizer) -> list[Pair]:
    """A model reads a row with images through its own processor."""
    pairs = []
    for row, answer in zip(held_out.rows, sampled.answers, strict=True):
        with row.blamed():
            prompt = make_prompt(row.prompt, of_images if row.has_images else reader)
        pairs.append(Pair(prompt, unpack(answer.tokens, INT)))
    return pairs


def _batches(model: CausalModel, pairs: Sequence[Pair], budget: int) -> list[list[int]]:
    return model.micro_batches(
        range(len(pairs)), lambda row: pairs[row].prompt.followed_by(pairs[row].response), budget
    )


@torch.inference_mode()
def _states(model: CausalModel, pairs: Sequence[Pair], budget: int) -> Tensor:
    """[response tokens, H], in the pairs' order. Two models may have to group the same pairs differently."""
    found: dict[int, Tensor] = {}
    for batch in _batches(model, pairs, budget):
        states = model.states(model.batch([pairs[row] for row in batch]))
        found.update(zip(batch, states.split([len(pairs[row].response) for row in batch]), strict=True))
    return torch.cat([found[row] for row in range(len(pairs))])


@torch.inference_mode()
def _summed_kl(
    student: CausalModel, our_states: Tensor, teacher: CausalModel, their_states: Tensor, stop_action: tuple[int, ...]
) -> float:
    total = 0.0
    for chunk in student.chunks(len(our_states)):
        p = student.logprobs(our_states[chunk])
        q = teacher.logprobs(their_states[chunk])[:, : student.vocabulary].to(student.device)
        p, q = stops.pooled(p, stop_action), stops.pooled(q, stop_action)
        total += float((p.exp() * (p - q)).sum())
    return total

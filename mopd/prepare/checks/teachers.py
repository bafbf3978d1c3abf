"""Whether a teacher can be loaded, and can read what its domains will give it."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from mopd.base.errors import InputError, blaming
from mopd.config import SamplingConfig, TeacherConfig
from mopd.config.teaching import Contact
from mopd.engines import backend_of
from mopd.episodes.toolbox import toolbox
from mopd.hub import check_weights
from mopd.models.lora import fetch_adapter, read_adapter_config, refuse_activated
from mopd.models.stored.weight_files import holds_weights
from mopd.prepare.checks.data import Survey
from mopd.prepare.checks.servers import BRIEF_SECONDS, describe_teacher
from mopd.prepare.checks.teacher_prompts import TOOLS_TURN, USERS_TURN, TeacherPrompts
from mopd.text.tokenizer import Tokenizer, TooLongError
from mopd.v1.teacher_pb2 import DescribeResponse


def check_teacher(
    contact: Contact, sampling: SamplingConfig, taught: Sequence[Survey], only_plans: bool
) -> tuple[DescribeResponse, Tokenizer | None]:
    """`taught` has the splits of its domains. A teacher that is only an address has no tokenizer here."""
    teacher = contact.teacher
    with blaming(f"teachers.{contact.name}"):
        if teacher.model is None:
            return describe_teacher(contact, min(contact.timeouts.reconnect, BRIEF_SECONDS)), None
        tokenizer = Tokenizer.for_teacher(teacher, sampling)
        if not teacher.address:
            _check_files(teacher, only_plans)
        for survey in taught:
            if survey.use.teacher_answers:
                toolbox(survey.use.rules, survey.use.name, tokenizer)
                for row in survey.at_risk:
                    with row.blamed(), suppress(TooLongError):
                        tokenizer.encode_prompt(row.prompt)
        return tokenizer.describe(), tokenizer


def check_turns(theirs: TeacherPrompts, taught: Sequence[Survey]) -> None:
    for survey in taught:
        for said in [USERS_TURN] * survey.has_episodes + [TOOLS_TURN] * bool(survey.use.domain.tools):
            try:
                theirs.try_turn(said)
            except ValueError as error:
                raise InputError(f"domains.{survey.use.name}: its episodes have several turns, and {error}") from error


def opens_weights(name: str, only_plans: bool) -> bool:
    """A plan for another machine fetches no weights, and checks only those that are here."""
    return not only_plans or holds_weights(name)


def _check_files(teacher: TeacherConfig, only_plans: bool) -> None:
    """A server that is already running has its own copy of the model, and may have its own of the adapter."""
    backend, is_running = backend_of(teacher.engine), bool(teacher.engine.capabilities.url)
    if not is_running:
        if opens_weights(teacher.source.model, only_plans):
            check_weights(teacher.source)
        backend.check_model(teacher.source)
    if teacher.adapter and (not is_running or Path(teacher.adapter).is_dir()):
        if not is_running:
            backend.check_targets(read_adapter_config(teacher.adapter, teacher.adapter_revision).target_modules)
        if opens_weights(teacher.adapter, only_plans):
            location = str(fetch_adapter(teacher))
            refuse_activated(location, read_adapter_config(location))
            backend.check_adapter(teacher.adapter, location)

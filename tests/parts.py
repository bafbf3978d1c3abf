"""Parts of mopd, each given the sections of a test's config that the services give it."""

from mopd.base.run_folder import RunFolder
from mopd.config import DomainConfig
from mopd.data import rows_by_domain, stored_rows
from mopd.evaluation.health import Health
from mopd.prepare.checks.data import survey_data
from mopd.prepare.checks.distance import describe_distances
from mopd.prepare.checks.servers import probe_teacher
from mopd.runs.dividing import divide_rows
from mopd_trainer.checkpoints import Checkpoints
from mopd_trainer.records.record import Record
from mopd_trainer.sft_rows import SftRows


def health_of(config):
    return Health(config.training, config.phase, config.is_auto, bool(config.student.merge))


def distances_of(config, kl):
    return describe_distances(kl, config.training, config.phase, config.is_auto)


def survey_of(config):
    surveys, warnings = survey_data(divide_rows(config).rows, config.phase, config.episode_rules)
    return {(survey.use.name, survey.use.split): survey for survey in surveys}, warnings


def probe(config, name, notes):
    return probe_teacher(config.contacts[name], config.phase, config.sampling, 5, notes, None)


def record_of(config, history, trackers=None):
    how = {"is_auto": config.is_auto, "is_merged": bool(config.student.merge)}
    return Record(RunFolder(config.output), history, config.training, config.phase, trackers, **how)


def sft_rows_of(config, tokenizer):
    return SftRows(config.trained_domains, {}, config.seed, config.sampling.context, tokenizer)


def domain_rows(config, name, split="train"):
    return rows_by_domain({name: config.domains[name]}, getattr(config, "divisions", {}), split)[name]


def checkpoints_of(config, learner):
    return Checkpoints(RunFolder(config.output), config.training.keep_checkpoints, learner)


def save_now(checkpoints, history):
    checkpoints.save(history)
    checkpoints.settle()


def read_rows(source):
    return stored_rows({"a": DomainConfig(train=source)}, "train")["a"]

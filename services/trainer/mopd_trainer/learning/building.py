"""Builds the student and its learner, and hands each the parts of the config that it reads."""

import threading

from mopd.base.run_folder import RunFolder
from mopd.config.resolved import ResolvedConfig
from mopd.runs.reach import ReachRule
from mopd.text.tokenizer import Tokenizer
from mopd_trainer.learning.learner import Learner
from mopd_trainer.learning.mesh import Mesh
from mopd_trainer.learning.student import Student
from mopd_trainer.ranks import Ranks


def build_learner(config: ResolvedConfig, ranks: Ranks, stop: threading.Event) -> Learner:
    training, tokenizer = config.training, Tokenizer(config.student, config.sampling)
    engine = config.rollout.engine.capabilities if config.needs_rollout else None
    sft_domains = {} if config.generates else config.trained_domains
    student = Student(
        config.student,
        tokenizer,
        training,
        config.rollout,
        config.phase.needs,
        Mesh(ranks, training),
        config.seed,
        ReachRule(RunFolder(config.output), tokenizer, engine, sft_domains, config.divisions).choose,
        config.has_images,
    )
    phases = [config.warmup_phase, config.phase] if training.teacher_warmup else [config.phase]
    shares = {name: domain.share for name, domain in config.domains.items()}
    return Learner(student, training, phases, shares, config.sampling.temperature, config.seed, stop)

"""Chooses token limits that fit the domains' labels, and checks those that the user gave."""

from itertools import islice

from mopd.base.errors import InputError, blaming
from mopd.base.locations import split_task
from mopd.config.choices import Choice
from mopd.config.resolved import ResolvedConfig
from mopd.config.servers import task_name
from mopd.runs.dividing import Rows
from mopd.runs.stored_models import described_student
from mopd.text.label_lengths import limit_for, longest_label, shortest_label
from mopd.text.tokenizer import Tokenizer

TEXT_LABELS = ("exact", "choice", "math")  # The other built-in tasks' labels describe a puzzle.
SAMPLED_LABELS = 200


def fit_limits(config: ResolvedConfig, rows: Rows, has_begun: bool) -> tuple[dict[str, int], list[Choice], list[str]]:
    """Returns the tokens of the longest label of each domain whose limit is open, the limits, and warnings."""
    labels, limits, warnings = {}, [], []
    if names := [name for name in config.domains if _needs_labels(config, name)]:
        student = described_student(config.student)
        with blaming("student"):
            tokenizer = Tokenizer(student, config.sampling)
    for name in names:
        splits = (s for domain, s in rows if domain == name and (s != "train" or config.generates or config.is_auto))
        has_replies = not config.generates or name in config.replied_domains
        longest = max((longest_label(tokenizer, rows[name, s], has_replies) for s in splits), default=0)
        if config.is_open(key := f"domains.{name}.max_tokens"):
            labels[name] = longest
            if config.max_tokens(name) <= longest and config.max_tokens(name) < tokenizer.context:
                limit = min(limit_for(longest), tokenizer.context)
                limits.append(Choice({key: limit}, f"The domain's longest label has {longest:,} tokens."))
        if name not in labels or config.evaluation.max_tokens:
            warnings += _check_given_limit(config, name, rows, tokenizer, longest, has_begun)
    return labels, limits, warnings


def _needs_labels(config: ResolvedConfig, name: str) -> bool:
    """Finding the longest label takes a pass over the rows, so it is done only to choose or to check a limit."""
    task = task_name(name, config.domains[name].task)
    is_graded = task in TEXT_LABELS or bool(split_task(task)) or name in config.replied_domains
    return task == "exact" or (is_graded and config.is_open(f"domains.{name}.max_tokens"))


def _check_given_limit(
    config: ResolvedConfig, name: str, rows: Rows, tokenizer: Tokenizer, longest: int, has_begun: bool
) -> list[str]:
    """Under `exact`, a row whose label does not fit the limit scores 0 whatever the model has learnt."""
    scored = next((rows[name, split] for split in ("eval", "test") if (name, split) in rows), None)
    key, limit = "evaluation.max_tokens", config.evaluation.max_tokens
    if scored is None or not limit:
        key, limit = f"domains.{name}" if config.domains[name].max_tokens else "sampling", config.max_tokens(name)
        key += ".max_tokens"
    if config.domains[name].task != "exact" or longest <= limit or not (scored or config.generates):
        return []
    tried = list(islice(scored or rows[name, "train"], SAMPLED_LABELS))
    if not (cut := [row for row in tried if shortest_label(tokenizer, row) > limit]):
        return []
    fault = (
        f"{key}: {len(cut)} of {len(tried)} labels of {name} are longer than {limit} tokens, so no answer to those "
        f"rows can be right ({cut[0].where}); raise it to {limit_for(longest)}, or leave it out"
    )
    if 2 * len(cut) > len(tried) and not has_begun:
        raise InputError(fault)
    return [f"{fault}."]

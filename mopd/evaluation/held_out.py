"""The rows on which a run's models are scored. Every model gets the same rows, so that their scores can be paired."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal

from mopd.base.order import PromptOrder
from mopd.config import DomainConfig, HintConfig
from mopd.config.resolved import ResolvedConfig
from mopd.data import Row, rows_by_domain
from mopd.data.hints import for_teacher
from mopd.evaluation.asking import Asking

Split = Literal["eval", "test"]


@dataclass(frozen=True)
class HeldOut:
    """One domain's rows to score, and how to ask them."""

    rows: list[Row]
    asking: Asking
    hint: HintConfig | None
    overlong: int  # the rows that `sampling.overlong` has dropped
    seen: Mapping[str, int]  # for "teacher" and "student", how many of the rows it has trained on
    is_kept: bool = False  # from the student's earlier run

    def for_teacher(self) -> "HeldOut":
        return replace(self, rows=[for_teacher(row, self.hint) for row in self.rows])

    def draw(self, count: int) -> list[int]:
        """The numbers of up to so many rows. A file may be sorted, so they are from all of it, whatever the seed."""
        return sorted(PromptOrder(0, self.asking.domain, len(self.rows)).first(min(count, len(self.rows))))


def held_out_sets(
    config: ResolvedConfig, split: Split = "eval", only: Collection[str] | None = None
) -> dict[str, HeldOut]:
    """Up to `evaluation.max_prompts` rows of each domain that has this split, or of `only` some of those domains."""
    domains = {name: d for name, d in config.domains.items() if d.has(split) and (only is None or name in only)}
    settings, found = config.evaluation, {}
    for name, stored in rows_by_domain(domains, config.divisions, split).items():
        domain, most = domains[name], settings.max_prompts
        candidates = map(Row.on_disk, _fairly_ordered(stored, domain, split, most))
        if config.sampling.overlong == "error":
            rows, overlong = list(islice(candidates, most)), 0
        else:
            from mopd.evaluation.lengths import Room, fitting  # It brings torch, which a report does without.

            teacher = config.teaching.routes.get(name)
            room = Room.load(config.student, {teacher: config.teachers[teacher]} if teacher else {}, config.sampling)
            rows, overlong = fitting(name, domain, candidates, most, room)
        numbers = config.divisions[name].seen if split == "eval" and name in config.divisions else {}
        places = {row.where for row in rows}
        seen = {who: sum(stored[n].where in places for n in own if n < len(stored)) for who, own in numbers.items()}
        limit = settings.max_tokens or config.max_tokens(name)
        asking = Asking(name, settings, limit, config.seed, domain.task, bool(domain.tools))
        found[name] = HeldOut(rows, asking, domain.hint, overlong, seen, domain.kept)
    return found


def scored_domains(domains: Mapping[str, DomainConfig]) -> list[str]:
    return [name for name, domain in domains.items() if domain.task and domain.has("eval")]


def _fairly_ordered(stored: Sequence[Row], domain: DomainConfig, split: Split, most: int | None) -> Iterable[Row]:
    if not (most and most < len(stored) and getattr(domain, split)):  # `holdout` has shuffled its own rows.
        return stored
    order = PromptOrder(domain.holdout_seed, split, len(stored))
    return (stored[order.locate(place)[1]] for place in range(len(stored)))

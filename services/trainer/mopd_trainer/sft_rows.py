"""SFT's batches. Every rank reads the same rows in the same order, so nothing is sent."""

from collections import Counter
from collections.abc import Mapping

from google.protobuf.json_format import ParseDict

from mopd.base.errors import InputError
from mopd.base.logs import log
from mopd.base.order import PromptOrder
from mopd.config import DomainConfig
from mopd.config.division import Division
from mopd.data import rows_by_domain
from mopd.episodes.replies import reply_sample
from mopd.samples.sample import Group, Sample
from mopd.text.tokenizer import Tokenizer
from mopd.v1.buffer_pb2 import DomainProgress, Progress
from mopd_trainer.records.history import History

KEPT_SAMPLES = 2**16


class SftRows:
    def __init__(
        self,
        domains: Mapping[str, DomainConfig],
        divisions: Mapping[str, Division],
        seed: int,
        context: int | None,
        tokenizer: Tokenizer,
    ) -> None:
        self._domains, self._tokenizer = domains, tokenizer
        self._context = min(tokenizer.context, context or tokenizer.context)
        self._rows = rows_by_domain(domains, divisions)
        self._orders = {name: PromptOrder(seed, name, len(rows)) for name, rows in self._rows.items()}
        self._kept: dict[tuple[str, int], Sample] = {}

    def take(self, history: History) -> tuple[list[Group], Progress]:
        progress = ParseDict(history.progress, Progress())
        return [[s] for name in self._rows for s in self._fill(name, progress.domains[name])], progress

    def _fill(self, domain: str, progress: DomainProgress) -> list[Sample]:
        samples: list[Sample] = []
        settings, last_good = self._domains[domain], progress.floor
        while len(samples) < settings.samples_per_update:
            index = self._orders[domain].locate(progress.floor)[1]
            progress.floor += 1
            try:
                sample = self._sample(domain, index)
            except InputError as error:
                reason, cause = "bad_row", str(error)
            else:
                if sample.length <= self._context:
                    samples.append(sample)
                    progress.trained, last_good = progress.trained + 1, progress.floor
                    continue
                reason, cause = (
                    "too_long",
                    f"{sample.id}: {sample.length} tokens do not fit a context of {self._context}",
                )
            progress.dropped[reason] += 1
            log.warning("dropped", domain=domain, reason=reason, cause=cause)
            if progress.floor - last_good >= 2 * len(self._rows[domain]):  # That spans a whole epoch.
                raise InputError(f"no row of domains.{domain}.train can be trained on; the last was {cause}")
        return samples

    def _sample(self, domain: str, index: int) -> Sample:
        """A sample with images is made again in each epoch, since it may hold their bytes."""
        if (sample := self._kept.get((domain, index))) is None:
            sample = reply_sample(self._tokenizer, domain, self._rows[domain][index])
            if not sample.prompt.images and len(self._kept) < KEPT_SAMPLES:
                self._kept[domain, index] = sample
        return sample


def ledger(progress: Progress) -> dict[str, object]:
    domains = progress.domains.values()
    dropped = sum((Counter(dict(domain.dropped)) for domain in domains), Counter[str]())
    issued, trained = sum(domain.floor for domain in domains), sum(domain.trained for domain in domains)
    return {"issued": issued, "trained": trained, "pending": 0, "dropped": dict(dropped)}

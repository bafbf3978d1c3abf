"""The replies that rows give, as samples: what SFT trains on, and what its held-out loss is measured on."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from mopd.base.arrays import Array
from mopd.base.errors import InputError
from mopd.data import Row
from mopd.data.images import images_of
from mopd.samples.prompt import Prompt
from mopd.samples.sample import Sample
from mopd.text.tokenizer import Tokenizer


def reply_sample(tokenizer: Tokenizer, domain: str, row: Row) -> Sample:
    with row.blamed():
        ids, mask = tokenizer.encode_conversation(messages := row.conversation)
    last = max(i for i, message in enumerate(messages) if message["role"] == "assistant" and message.get("weight", 1))
    start = max(1, int(mask.argmax()))
    return Sample(row.where, domain, Prompt(ids[:start], images=images_of(messages[:last])), ids[start:], mask[start:])


def held_out_replies(tokenizer: Tokenizer, domain: str, rows: Iterable[Row], context: int | None) -> list[Sample]:
    """Samples for the held-out loss. Rows that have no reply, or do not fit the context, are left out."""
    samples = []
    for row in rows:
        with suppress(InputError):
            samples.append(reply_sample(tokenizer, domain, row))
    return [sample for sample in samples if sample.length <= min(tokenizer.context, context or tokenizer.context)]


def mean_loss(samples: Sequence[Sample], logprobs: Iterable[Array]) -> float:
    """The held-out loss, from a model's log-probabilities of each sample's response."""
    total = -sum(float(own[sample.mask].sum()) for sample, own in zip(samples, logprobs, strict=True))
    return total / sum(sample.active_tokens for sample in samples)

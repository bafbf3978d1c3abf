"""The replies that rows give, as samples: what SFT trains on, and what its held-out loss is measured on."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np

from mopd.base.arrays import Array
from mopd.base.errors import InputError
from mopd.data import Messages, Row
from mopd.data.images import images_of
from mopd.data.row import as_messages
from mopd.samples.prompt import Prompt
from mopd.samples.sample import Sample
from mopd.text.tokenizer import Tokenizer


def reply_sample(tokenizer: Tokenizer, domain: str, row: Row) -> Sample:
    with row.blamed():
        ids, mask = tokenizer.encode_conversation(messages := row.conversation)
    last = max(i for i, message in enumerate(messages) if message["role"] == "assistant" and message.get("weight", 1))
    start = max(1, int(mask.argmax()))
    return Sample(row.where, domain, Prompt(ids[:start], images=images_of(messages[:last])), ids[start:], mask[start:])


def answered(row: Row) -> Messages:
    """The row's conversation. Raises InputError unless that is its prompt and one reply."""
    cure = "`training.warmup_answers: data` needs one; set the domain's `fields.completion` or `completion_template`"
    if row.reply is None:
        raise InputError(f"{row.where}: the row has no reply (it has: {row.present}), and {cure}")
    messages = row.conversation
    if len(messages) > len(as_messages(row.prompt)) + 1 or not messages[-1].get("weight", 1):
        raise InputError(f"{row.where}: the row does not end in a single reply to train on, and {cure}")
    return messages


def last_reply(tokenizer: Tokenizer, row: Row, prompt: Array) -> Array:
    """The tokens with which SFT would have the student answer this prompt of the row."""
    with row.blamed():
        ids, mask = tokenizer.encode_conversation(answered(row))
    if np.array_equal(ids[: len(prompt)], prompt):
        return ids[len(prompt) :]
    return ids[np.flatnonzero(~mask)[-1] + 1 :]  # The template writes a prompt otherwise once it has a reply.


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

"""Arrays and prompts in the calls to an engine's service, and a sample as those calls show it to their clients."""

import json
from collections.abc import Sequence
from itertools import groupby

import numpy as np
from numpy.typing import ArrayLike

from mopd.base import limits
from mopd.base.arrays import Array
from mopd.data.image_store import refer, resolve
from mopd.samples.prompt import Prompt
from mopd.samples.sample import ARRAYS, INT, Sample
from mopd.v1 import generation_pb2
from mopd.v1.generation_pb2 import Answer, Questions
from mopd.v1.teacher_pb2 import EncodedPrompt

# The fields of `Answer` that hold a sample's arrays, and those arrays' names.
_ANSWERED = {"tokens": "response", "mask": "mask", "logprobs": "logprobs", "versions": "versions"}
_CANDIDATES = ("candidates", "candidate_logprobs")  # These have a row for each token, under the same names.


def pack(values: ArrayLike | None, dtype: str) -> bytes:
    return b"" if values is None else np.asarray(values, dtype).tobytes()


def unpack(data: bytes, dtype: str, rows: int | None = None) -> Array:
    """A flat array, or one of `rows` rows. Raises ValueError if the bytes do not divide so."""
    values = np.frombuffer(data, dtype).copy()
    return values if rows is None else values.reshape(rows, values.size // max(rows, 1))


def pack_prompt(prompt: Prompt) -> EncodedPrompt:
    return EncodedPrompt(ids=pack(prompt.ids, INT), key=prompt.key, images=map(refer, prompt.images))


def unpack_prompt(message: EncodedPrompt) -> Prompt:
    return sent_prompt(message.ids, message.images, message.key)


def as_question(prompt: Prompt) -> generation_pb2.Prompt:
    return generation_pb2.Prompt(tokens=pack(prompt.ids, INT), images=map(refer, prompt.images))


def some_questions(questions: Questions, part: range) -> Questions:
    """Each prompt keeps its seed."""
    own = Questions()
    own.CopyFrom(questions)
    del own.prompts[part.stop :], own.prompts[: part.start]
    own.seed += part.start
    return own


def sent_prompt(ids: bytes, images: Sequence[str], key: bytes = b"") -> Prompt:
    """With images, the key is made anew, so that no caller can have two different ones share a prefix."""
    if len(images) > limits.IMAGES:
        raise ValueError(f"a prompt has at most {limits.IMAGES} images")
    return Prompt(unpack(ids, INT), b"" if images else key, tuple(map(resolve, images)))


def as_answer(sample: Sample) -> Answer:
    """The caller adds the texts, for which it needs a tokenizer."""
    answer = Answer(truncated=sample.truncated, reward=sample.reward, metrics=sample.metrics)
    answer.turns = json.dumps(sample.turns) if sample.turns else ""
    for shown, name in _ANSWERED.items():
        setattr(answer, shown, pack(getattr(sample, name), ARRAYS[name].dtype))
    for name in _CANDIDATES:
        setattr(answer, name, pack(getattr(sample, name), ARRAYS[name].dtype))
    return answer


def answered_sample(answer: Answer, prompt: Prompt) -> Sample:
    """The tokens behind an answer, with what a scorer needs to score them."""
    sample = Sample("", "", prompt, unpack(answer.tokens, INT), np.zeros(0, bool), truncated=answer.truncated)
    given = {name: getattr(answer, shown) for shown, name in _ANSWERED.items()}
    sample.attach({name: unpack(data, ARRAYS[name].dtype) for name, data in given.items() if data})
    for name in _CANDIDATES if answer.candidates else ():
        sample.attach({name: unpack(getattr(answer, name), ARRAYS[name].dtype, len(sample.response))})
    turns = groupby(json.loads(answer.turns or "[]"), lambda message: message["role"] == "assistant")
    sample.said = [list(messages) for is_reply, messages in turns if not is_reply]
    return sample

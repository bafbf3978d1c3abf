"""Whether two answers are mathematically equal, by math-verify. Only a worker process imports this.

math-verify's own time limits are off. They are alarms, which cannot stop all arithmetic, so the worker is killed.
"""

import functools
import logging
import re
from decimal import Decimal
from typing import Any

from latex2sympy2_extended import NormalizationConfig, normalize_latex
from math_verify import LatexExtractionConfig, parse, verify

from mopd.tasks import answers, labels, notation, precision

# The final answer is at the end, and the parser's time grows with the text.
TAIL_CHARS = 8000
_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*(\S.*)")
_WORD = re.compile(r"(?<![\\A-Za-z{])(?:[A-Za-z]{3,}|[A-Za-z]{2} \w|[A-Za-z]+: )")
_AMOUNT = re.compile(r"\$?-?[\d,.]*\d [a-z]+\.?")
_NUMBER = re.compile(r"\\?\$?\s*(-?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?(?:[eE][-+]?\d{1,3})?)\.?")
_JOINER = re.compile(r"(?<=[\s,])(?:and|or)(?=\s)")
_POWER_OF_TEN = re.compile(r"(?<![\w.])\d+(?:\.\d+)?[eE][-+]?\d{1,3}(?!\w|\.\d)")
_EULER = re.compile(r"(?<![\\A-Za-z.])e(?![A-Za-z.])")
_BOX = re.compile(r"\\(?:boxed|fbox|framebox)\s*\{")
_EMPTY_BOX = re.compile(rf"{_BOX.pattern}\s*\}}")
# The few-shot prompts of Minerva teach this last sentence, and it overrules any box before it.
_CLOSING = re.compile(r"(?i:final answer is)(?=:?\s*[-$\\\d]).{1,200}?[$)\]\d]\.?\s*I hope")
_LAST_BOXES = NormalizationConfig(basic_latex=False, units=False, malformed_operators=False, nits=False, boxed="last")

logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that its time limits are off.
parse(r"$\frac{1}{2}$", parsing_timeout=None)  # The first call builds the parser, which no answer should wait for.
precision.install()


def score(response: str, row: dict[str, Any]) -> float:
    given = _answer(response)
    accepted = (form for text in labels.texts(row["label"], "math") for form in _meant(_answer(text)))
    return float(bool(given) and any(_equal(label, given) for label in accepted))


def _meant(label: str) -> list[str]:
    """A label that a program computed, such as 0.30000000000000004, also stands for the decimal without that error."""
    if re.fullmatch(r"-?\d{1,9}\.\d+", label) and repr(number := float(label)) == label:
        short = f"{number:.14g}"
        return [label, short] if len(short) <= len(label) - 6 else [label]
    return [label]


def _equal(label: str, given: str) -> bool:
    (label, is_label_boxed), (given, is_boxed) = _unboxed(label), _unboxed(given)
    numbers = [Decimal(found[1].replace(",", "")) for text in (label, given) if (found := _NUMBER.fullmatch(text))]
    if len(numbers) == 2:
        return numbers[0] == numbers[1]
    if (verdict := notation.verdict(label, given, is_boxed)) is not None:
        return verdict
    if not (reference := _parse(label, is_label_boxed)):  # An answer such as a name is not mathematics.
        return label.casefold() == re.sub(r"\\text\{([^{}]*)\}", r"\1", given).casefold()
    return bool(verify(list(reference), list(_parse(given, is_boxed)), timeout_seconds=None))


def _unboxed(text: str) -> tuple[str, bool]:
    """What the last box holds, as a list with any boxes just before it, and whether there is one."""
    if "\\right." in text:  # The brace before a function's cases is never closed.
        text = text.replace("\\left\\{", "\\left\\lbrace ")
    *before, after = _BOX.split(text := _EMPTY_BOX.sub("", text))
    if before and (closing := _CLOSING.search(after)):
        return closing[0], False
    if not before or after.count("{") >= after.count("}"):
        return text, False
    return normalize_latex(_BOX.sub(r"\\boxed{", text), _LAST_BOXES).removeprefix("\\approx").strip(), True


def _answer(text: str) -> str:
    """The part that holds the final answer, without Markdown's emphasis around it."""
    return re.sub(r"(?s)^([*_`]+)(.*)\1\.?$", r"\2", _final_part(answers.final(text) or "")[-TAIL_CHARS:]).strip()


@functools.lru_cache(maxsize=1024)
def _parse(text: str, is_boxed: bool) -> tuple[Any, ...]:
    if number := _NUMBER.fullmatch(text):
        text = format(Decimal(number[1].replace(",", "")), "f")
    if text.isalpha() and _WORD.search(text):
        text = f"\\text{{{text}}}"
    if not _EULER.search(_POWER_OF_TEN.sub("", text)):  # In e^2-2e+1, no power of ten is meant.
        text = _POWER_OF_TEN.sub(lambda found: format(Decimal(found[0]), "f"), text)
    if is_boxed:  # If it cannot be read whole, no number in it is taken for the answer.
        return tuple(parse(f"\\boxed{{{text}}}", [LatexExtractionConfig()], parsing_timeout=None))
    # math-verify reads LaTeX only between delimiters, and would take the 2 out of a bare 2\sqrt{3} or 2^10.
    if not _WORD.search(_JOINER.sub(",", text)) and not re.search(r"(?<!\\)\$|\\boxed|\\[(\[]|\n|\*\*|`", text):
        text = f"${text.removesuffix('.')}$"
    return tuple(parse(text, parsing_timeout=None))


def _final_part(text: str) -> str:
    """What follows GSM8K's ####, unless that is a Markdown heading or a boxed answer comes after it."""
    for line in reversed(list(_HASHES.finditer(text))):
        is_heading = _WORD.search(line[1]) and line.end() < len(text) and not _AMOUNT.fullmatch(line[1].strip())
        if not is_heading and "\\boxed" not in text[line.end() :]:
            return line[1].strip()
    return text

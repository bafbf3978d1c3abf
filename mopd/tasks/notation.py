"""Answers that are not one expression: times, ratios, dates and phrases. As arithmetic, 4:30 would equal 2:15."""

import re
from decimal import Decimal
from fractions import Fraction

# A longer label may be a worked solution, in which not every number is the answer.
SHORT = 80
_NUMBER = r"\d+(?:\.\d+)?"
_COLONS = rf"{_NUMBER}(?::{_NUMBER})+"
_TIME = r"(?<![\d:.])(\d{1,2}(?::[0-5]\d){1,2}(?:\.\d+)?)(?![\d:])(?:([ap])\.?m(?![a-z]))?"
_FRACTION = r"^(?:\\[dt]?frac\{(\d+)\}\{(\d+)\}|(\d+)/(\d+))$"
_DATE = r"\d{4}-\d\d-\d\d|\d{1,2}([-/])\d{1,2}\1\d{4}"
# Two or more numbers with their units, such as "2 hours 30 minutes". With a verb, it is a sentence that ends in one.
_AMOUNTS = rf"(?:{_NUMBER} ?(?!is\b|are\b)[a-z]{{2,}}(?:,? and |,? |\.?$)){{2,}}"
_VERB = r"\b(?:equals|makes|gives|leaves)\b"
_SCALE = r"thousand|million|billion|trillion"
_FONT = r"\\(?:text(?:bf|it|rm)?|math(?:rm|bf|it)|mbox)\s*\{([^{}]*)\}"


def verdict(label: str, given: str, is_boxed: bool) -> bool | None:
    """Whether the answer is right, or None if only mathematics can tell. Text that is not boxed may be prose."""
    label, given = _plain(label), _plain(given)
    ours, theirs = _squeezed(label), _squeezed(given)
    if ours in (theirs, re.sub(_FRACTION, r"\1\3:\2\4", theirs)):  # A label such as 5:12 may be a ratio and no time.
        return True
    if (is_boxed or len(label) <= SHORT) and _one_number_differs(label, given):
        return False
    ours, theirs = ours.lower(), theirs.lower()
    scales = [re.findall(_SCALE, text)[-1:] for text in (ours, theirs)]
    if is_boxed and all(scales) and scales[0] != scales[1]:
        return False

    def last(found: list[str], count: int) -> list[str]:
        return found if is_boxed else found[-count:]

    if (times := _times(label)) and not re.search(r"\d", re.sub(_TIME, "", _clock_text(label))):
        said = last(_times(given), len(times))
        return len(said) == len(times) and all(map(_same_time, times, said))
    if re.fullmatch(_COLONS, ours) and ours.count(":") > 1:
        return [_shares(ratio) for ratio in last(re.findall(_COLONS, _clock_text(given)), 1)] == [_shares(ours)]
    if re.fullmatch(_DATE, ours) or (re.fullmatch(_AMOUNTS, label.lower()) and not re.search(_VERB, label)):
        numbers = re.findall(_NUMBER, label)
        return list(map(Decimal, last(re.findall(_NUMBER, given), len(numbers)))) == list(map(Decimal, numbers))
    return None


def _plain(text: str) -> str:
    """Without LaTeX's delimiters, fonts and spacing."""
    text = re.sub(r"\\?\$|(?<!\\)\\[!()\[\]]", "", re.sub(_FONT, r" \1 ", text))
    return " ".join(re.sub(r"(?<!\\)\\[,;: ]|~", " ", text).split())


def _squeezed(text: str) -> str:
    """Without spaces, apart from those between two digits."""
    return re.sub(r"(?<!\d) | (?!\d)", "", text).removesuffix(".")


def _one_number_differs(label: str, given: str) -> bool:
    """Math-Verify passes over what it cannot read, such as a number's base, or how often a list repeats an item."""
    ours, theirs = (re.split(f"({_NUMBER})", _squeezed(text)) for text in (label, given))
    if ours[::2] != theirs[::2] or "=" in label.partition("=")[2]:  # A chain of equations is judged by its end.
        return False
    return sum(Decimal(a) != Decimal(b) for a, b in zip(ours[1::2], theirs[1::2], strict=True)) == 1


def _clock_text(text: str) -> str:
    return re.sub(r"(?<=\d) ?: ?(?=\d)| (?=[ap]\.?m\b)", lambda found: found[0].strip(), text.lower())


def _times(text: str) -> list[str]:
    """Each time of day, as in `4:30`, `4:30 a` or `4:30 p`."""
    return [f"{time.removeprefix('0')} {half}".strip() for time, half in re.findall(_TIME, _clock_text(text))]


def _same_time(one: str, other: str) -> bool:
    """Either may leave out a.m. or p.m."""
    return one == other or one == other.partition(" ")[0] or other == one.partition(" ")[0]


def _shares(ratio: str) -> list[Fraction]:
    terms = list(map(Fraction, ratio.split(":")))
    return [term / (sum(terms) or 1) for term in terms]

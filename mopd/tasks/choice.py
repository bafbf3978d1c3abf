"""Multiple choice: the answer is one option's letter."""

import re
from collections.abc import Callable

from mopd.tasks import answers, labels

# A choice is stated at one end of a response, so the middle of a long one is not searched.
END_CHARS = 2000
_OPEN = r"(?:[\s*_`$(\[{\"']|\\(?:text|textbf|mathrm|mathbf)\{){0,8}"
_CLOSE = r"[*_`$)\]}\"']{0,8}"
# A and I are also words, and a small letter may be one, so these need punctuation or the line's end after them.
_ENDS = r"[*_`$)\]}\"'.,:;!]|[ \t]*(?:\n|$)"
# A letter that a formula goes on from, as in F = ma or E_k, is a variable. A tag or an arrow is no formula.
_NO_FORMULA = r"(?! {0,3}(?:=(?!>)|[\^>]|<(?![/|]|[a-z_]{1,30} ?/?>)|\\(?:cdot|times|approx|propto))|_(?:\{|[^\W_]))"
_LETTER = (
    rf"{_OPEN}([B-HJ-Z](?![^\W_]|['-])|A(?= (?:because\b|since\b|as\b|is\b|[A-Z0-9]))|[A-Za-z](?={_ENDS})(?!['.]\w))"
    + _NO_FORMULA
)
_ANSWER = r"(?i:(?<![^\W_])(?:answer|(?:correct|best|right|final) (?:option|choice)))"
_IS = (
    r"[*_]{0,2}(?i:\s{0,3}(?:is|would be|must be)\b:?|\s{0,3}[:=]| [-\u2013\u2014] )"
    rf"(?i:{_OPEN}(?:option|choice))?"
)
_STATED = re.compile(_ANSWER + _IS + _LETTER)
# These count only if nothing else is stated. "Choice:" may begin one that is ruled out, and "C = 12" may be a formula.
_HEADED = re.compile(r"(?im:^[\s*_#]{0,5}(?:option|choice))" + _IS + _LETTER)
_VALUED = re.compile(rf"{_ANSWER}{_IS}{_OPEN}([A-J])(?= {{0,3}}= {{0,3}}[-$]?\d)")
# A box holds a choice if the letter is alone in it, or is followed by its option's text.
_BOXED = re.compile(
    rf"\\boxed\{{(?i:{_OPEN}(?:option|choice))?{_OPEN}([A-Za-j])"
    r"(?=(?:[\s*$]|\\[,;! ]){0,3}[)\]}.:,]|[ \\]{1,3}(?:text\{ ?)?[A-Za-z]{2}|\\? [(\d]| - [A-Za-z]{3})" + _NO_FORMULA
)
_OPENING = re.compile(rf"(?i:option |choice )?{_LETTER}")
_ALONE = re.compile(rf"{_OPEN}([A-Za-z]){_CLOSE}\.?")
_OR = rf"{_CLOSE}\s{{0,3}}(?:,|/|&|or\b|and\b){_OPEN}(?:\\boxed\{{{_OPEN})?"
_ANOTHER = re.compile(rf"{_OR}([B-HJ-Z]\b|[AI](?={_ENDS})){_NO_FORMULA}")
_LISTED = re.compile(r"^\W{0,3}([A-Za-z])[.):]", re.MULTILINE)


def grader(label: object) -> Callable[[str], float]:
    accepted = {_letter(text) for text in labels.texts(label, "choice")}
    return lambda response: float(chosen(response) in accepted)


def chosen(response: str) -> str | None:
    """The letter that is last stated as the answer, or else the one that opens or ends the response.

    A response that names two, as in "A or B", or that only lists the options, has chosen none.
    """
    if not (text := answers.final(response)):
        return None
    text = text if len(text) <= 2 * END_CHARS else f"{text[:END_CHARS]}\n{text[-END_CHARS:]}"
    own = text.partition("\nQuestion:")[0]
    plain = [*_STATED.finditer(own), *_BOXED.finditer(own)]
    if stated := sorted(plain or [*_HEADED.finditer(own), *_VALUED.finditer(own)], key=re.Match.end):
        found = stated[-1]
    elif first := _ALONE.fullmatch(text.partition("\n")[0].strip()):  # A base model goes on to another question.
        return first[1].upper()
    elif (opening := _OPENING.match(text)) and len(set(_LISTED.findall(text))) < 2:
        found = opening
    else:
        last = _ALONE.fullmatch(text.rpartition("\n")[2])
        return last[1].upper() if last else None
    # The other letter may come after this one, or this one may be the other letter of the statement before.
    others = ((one, _ANOTHER.match(text, one.end())) for one in stated[-2:] or [found])
    is_hedged = any(other and other.end() >= found.end() and other[1] != one[1].upper() for one, other in others)
    return None if is_hedged else found[1].upper()


def _letter(label: str) -> str:
    if letter := chosen(label):
        return letter
    if label.strip().isdecimal():  # Data sets differ in whether they count from 0 or from 1.
        raise ValueError(
            f"a choice label is a letter, and {label.strip()} could count from 0 or from 1; "
            """make it one with `completion_template: "{{ 'ABCD'[FIELD | int] }}"`"""
        )
    raise ValueError(f"a choice label is an option's letter, such as B, not {label[:60]!r}")

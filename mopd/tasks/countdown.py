"""Countdown: reach a target with + - * / and each given number exactly once.

The generator makes the same draws as Reasoning Gym's, so a seed gives the same puzzle.
"""

import ast
import operator
import random
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from mopd.tasks import answers, labels
from mopd.tasks.labels import Label

DOMAIN = "countdown"
MAX_ANSWER_CHARS = 256

_ATTEMPTS = 100
# The reference campaign's sets hold no puzzle that was built with these operators.
_SKIPPED_OPERATORS = ("+/-", "-/-")
_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
}
_SYMBOLS: dict[type[ast.operator], str] = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/"}


def generate(rng: random.Random, count: int = 4, largest: int = 20, targets: range = range(10, 101)) -> Label | None:
    """A solvable puzzle of `count` numbers in 1..`largest`, or None if this draw is to be skipped."""
    count = rng.randint(count, count)  # Advances the generator as Reasoning Gym does.
    for _ in range(_ATTEMPTS):
        numbers = [rng.randint(1, largest) for _ in range(count)]
        target, operators = _fold(rng, numbers)
        if target in targets:
            rng.shuffle(numbers)
            return None if operators in _SKIPPED_OPERATORS else {"domain": DOMAIN, "numbers": numbers, "target": target}
    return None


def _fold(rng: random.Random, numbers: list[int]) -> tuple[int, str]:
    """Combine the numbers from the left with random operators. A division overwrites its number with a divisor."""
    value, operators = Fraction(numbers[0]), ""
    for place in range(1, len(numbers)):
        symbol = rng.choice("+-*/")
        if symbol == "/":
            remaining = numbers[place:]
            rng.shuffle(remaining)
            divisors = [number for number in remaining if value % number == 0]
            if divisors:
                numbers[place] = divisors[0]
            else:
                symbol = "-"
        value = _ARITHMETIC[symbol](value, numbers[place])
        operators += symbol
    return int(value), operators


def question(label: Label) -> str:
    numbers = ", ".join(map(str, label["numbers"]))
    return (
        f"Make {label['target']} from the numbers {numbers}. Use each exactly once, with only + - * / and brackets. "
        "Answer with the expression alone."
    )


def grader(label: object) -> Callable[[str], float]:
    puzzle = labels.parse(label, DOMAIN)
    numbers, target = puzzle.get("numbers"), puzzle.get("target")
    if not labels.is_int_list(numbers) or not numbers or min(numbers) < 0:
        raise ValueError("a countdown label needs 'numbers': a list of one or more integers, none negative")
    if not labels.is_int(target):
        raise ValueError("a countdown label needs 'target': an integer")
    return lambda response: float(_solves(answers.final(response), numbers, target))


def _solves(answer: str | None, numbers: list[int], target: int) -> bool:
    # With no letter, dot or quote, the parser can find nothing but decimal integers, brackets and operators.
    if answer is None or len(answer) > MAX_ANSWER_CHARS or not re.fullmatch(r"[0-9+\-*/()\s]+", answer, re.ASCII):
        return False
    try:
        value = _value(ast.parse(" ".join(answer.split()), mode="eval").body)
    except (SyntaxError, ZeroDivisionError, RecursionError, MemoryError):
        return False
    return value == target and sorted(map(int, re.findall(r"[0-9]+", answer))) == sorted(numbers)


def _value(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(value=int(number)):
            return Fraction(number)
        case ast.BinOp(left, op, right) if type(op) in _SYMBOLS:
            return _ARITHMETIC[_SYMBOLS[type(op)]](_value(left), _value(right))
    raise SyntaxError("only integers and the four binary operators are allowed")

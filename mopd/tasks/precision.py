"""Makes Math-Verify compare numbers at their own scale. It rounds to six places, so all small numbers would be equal.

Every comparison of two values, also within a set, a matrix or an equation, goes through the one function replaced here.
"""

from typing import Any

import sympy
from math_verify import grader
from sympy.core.evalf import PrecisionExhausted

# How far a decimal may be from the exact value that it rounds, as a share of that value.
ROUNDING = 1e-4

_rounds_alike = grader.sympy_numeric_eq


def install() -> None:
    grader.sympy_numeric_eq = _same_value


def _same_value(a: Any, b: Any, *settings: int) -> bool:
    if not (_is_scalar(a) and _is_scalar(b)):
        return bool(_rounds_alike(a, b, *settings))
    x, y = _exact(a), _exact(b)
    if a.has(sympy.UnevaluatedExpr) != b.has(sympy.UnevaluatedExpr) and x in (100 * y, y / 100):
        return bool(_rounds_alike(a, b, *settings))  # One is a percentage, and it takes 9% for 9.
    if not (x.is_number and y.is_number):
        return bool((x - y).expand() == 0) or (_rounds_alike(a, b, *settings) and _is_near_somewhere(x, y))
    try:
        gap = abs((x - y).evalf(strict=True))
    except PrecisionExhausted:  # No number of digits tells them apart.
        return True
    if gap == 0:
        return True
    if a.has(sympy.Float) == b.has(sympy.Float):
        return False
    exact = y if a.has(sympy.Float) else x
    return bool(not _is_decimal(exact) and _rounds_alike(a, b, *settings) and gap <= ROUNDING * abs(exact.evalf()))


def _is_scalar(value: Any) -> bool:
    return isinstance(value, sympy.Expr) and not value.is_Matrix and not value.has(sympy.oo, -sympy.oo, sympy.zoo)


def _exact(value: Any) -> Any:
    """With each decimal as the fraction that it spells."""
    fractions = {number: sympy.Rational(str(number)) for number in value.atoms(sympy.Float)}
    return grader.safe_sympy_doit(value.xreplace(fractions))


def _is_decimal(value: Any) -> bool:
    """Whether it can be written out in full, so that no decimal is needed to stand for it."""
    return bool(value.is_Rational) and pow(10, value.q.bit_length(), value.q) == 0


def _is_near_somewhere(x: Any, y: Any) -> bool:
    """Tells formulas with small coefficients apart, by their values at one arbitrary point."""
    point = {name: sympy.Rational(7 + n, 11) for n, name in enumerate(sympy.ordered(x.free_symbols | y.free_symbols))}
    x, y = x.evalf(subs=point), y.evalf(subs=point)
    return x.is_number and y.is_number and bool(abs(x - y) <= ROUNDING * abs(x))

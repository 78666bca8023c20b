"""Comparing formulas with SymPy. This runs in the workers of `pool.py`.

Formulas arrive respelled. They are read by math-verify's parser, but not through `math_verify.parse`, which drops
letters that look like units, ignores case, and falls back on a part of what it cannot read.
"""

import faulthandler
import logging
import os
import re
import resource
import signal
import sys
import warnings
from contextlib import suppress
from typing import Any

import psutil
import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy
from math_verify import verify

MEMORY_BYTES = 4 << 30  # that a job may take
DIGITS = 60  # to which constants are evaluated

_FOR_THE_PARSER = [
    (r"(?<![\d.}])(\d+) ?\\frac\{(\d+)\}\{(\d+)\}", r"(\1+\\frac{\2}{\3})"),  # a mixed number
    (r"(?<![\d.])(\d+) (\d+)/(\d+)", r"(\1+\\frac{\2}{\3})"),
    (r"(?<![\d.])(\d*\.?\d+)[eE]([-+]?\d+)", r"(\1*10^{\2})"),
    (r"(\d*)\.(\d+)", lambda x: rf"(\frac{{{int(x[1] + x[2])}}}{{{10 ** len(x[2])}}})"),  # exact, unlike a float
    (r"\\gamma(?! ?\()", r"g_{999}"),  # the parser knows it only as a function, so it gets an unused name
    (r"\\int.*|\\[A-Za-z]+|(d) ?(?=[A-Za-z])", lambda x: "d*" if x[1] else x[0]),  # or dx would be a differential
    (r"(?<=[\d)]) ?(?=\(|\\frac)|(?<=\)) ?(?=\d)", "*"),  # the parser would add 2(3) up to 5
]
_MISREAD = re.compile(r"\d \d|['«]|\^\{T\}")  # the parser adds "2 3" up, and drops a prime or a transpose


def read(text: str) -> Any:
    """A SymPy object. It raises if any part of the text cannot be read."""
    for name, connective in ((r" \lor ", sympy.Or), (r" \land ", sympy.And)):
        if name in text:
            return connective(*map(read, text.split(name)))
    for pattern, replacement in _FOR_THE_PARSER:
        text = re.sub(pattern, replacement, text)  # type: ignore[call-overload]
    if _MISREAD.search(text):
        raise ValueError(text)
    config = ConversionConfig(lowercase_symbols=False, interpret_as_mixed_fractions=False)
    formula = latex2sympy(text, is_real=True, normalization_config=None, conversion_config=config)
    return formula.xreplace({sympy.Symbol("i", real=True): sympy.I})


def equal(gold: Any, given: Any, tolerance: float) -> bool:
    if gold.has(sympy.zoo, sympy.nan):
        return False
    if gold == given:
        return True
    if isinstance(gold, sympy.MatrixBase) or isinstance(given, sympy.MatrixBase):
        return bool(verify(gold, given, timeout_seconds=None))
    if isinstance(gold, sympy.Expr) and isinstance(given, sympy.Expr):
        return _same_value(gold.doit(), given.doit(), tolerance)
    if isinstance(gold, sympy.Expr) or isinstance(given, sympy.Expr):
        return False
    if gold.is_Relational and given.is_Relational and _same_relation(gold, given):
        return True
    if len(gold.free_symbols | given.free_symbols) > 1 or gold.is_Equality or given.is_Equality:
        connectives = (sympy.And, sympy.Or)
        return type(gold) is type(given) and isinstance(gold, connectives) and gold.simplify() == given.simplify()
    ours, theirs = (each if isinstance(each, sympy.Set) else each.doit().as_set() for each in (given, gold))
    return bool(ours == theirs or ours.symmetric_difference(theirs).is_empty)


def _same_value(gold: Any, given: Any, tolerance: float) -> bool:
    """math-verify rounds, which makes all small numbers equal. Here a difference is relative to the gold."""
    if gold == given:
        return not gold.has(sympy.zoo, sympy.nan)
    difference = gold - given
    if difference.is_Rational and not tolerance:
        return bool(difference == 0)
    if difference.is_number and not difference.has(sympy.oo, -sympy.oo, sympy.zoo, sympy.nan):
        size = abs(difference.evalf(DIGITS))
        if size <= tolerance:
            return True
        if size > max(abs(gold.evalf(DIGITS)) if gold.is_number else 0, 1) * 10.0 ** (10 - DIGITS):
            return False
    polynomial = difference.as_poly(*difference.free_symbols) if difference.free_symbols else None
    if polynomial is not None and polynomial.domain.is_Numerical:  # exact, and many times faster than the rest
        return bool(polynomial.is_zero)
    return bool(difference.expand() == 0 or difference.simplify() == 0 or difference.equals(0))


def _same_relation(gold: Any, given: Any) -> bool:
    """Whether one is the other with terms moved across, and both sides multiplied by a number."""
    is_symmetric = gold.rel_op in ("==", "!=")
    for candidate in (given, given.reversed):
        if candidate.rel_op == gold.rel_op:
            ratio = ((gold.lhs - gold.rhs).doit() / (candidate.lhs - candidate.rhs).doit()).simplify()
            if ratio.is_number and ratio.is_finite and (ratio.is_positive or (is_symmetric and ratio != 0)):
                return True
    return False


def answer(gold: str, given: str | None, tolerance: float, seconds: float) -> bool:
    """Whether the two are equal, or without a given formula whether the gold can be read."""
    # The pool kills a job that runs over. If its process has itself been killed, this does.
    faulthandler.dump_traceback_later(2 * seconds + 5, exit=True, file=sys.stdout)
    try:
        formula = read(gold)
        return given is None or equal(formula, read(given), tolerance)
    except Exception:  # the parser raises plain Exceptions, and SymPy raises many kinds on what a model may write
        return False
    finally:
        faulthandler.cancel_dump_traceback_later()


def prepare() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a handler would have to wait for C code
    sys.stdout = open(os.devnull, "w")  # noqa: PTH123, SIM115
    warnings.simplefilter("ignore")
    # The parser's slow first use is not a job's fault, and a broken installation must fail here and not as a 0.
    if not equal(read(r"\frac{x^{2} - 1}{x - 1}"), read("1 + x"), 0):
        raise RuntimeError("SymPy failed a simple comparison.")
    logging.disable()
    with suppress(ValueError, OSError):  # not every system has this limit
        limit = psutil.Process().memory_info().vms + MEMORY_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))

"""Change a gold's number, unit, variable or order, and the verdict changes. Respell it, and the verdict does not."""

from fractions import Fraction
from string import ascii_lowercase

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from rlkit import verify_math

SEEDED = settings(derandomize=True, database=None, max_examples=200, deadline=None)
WITH_A_WORKER = settings(SEEDED, max_examples=60)

UNITS = [
    ["cm", "centimetres", r"\text{ cm}"],
    ["km", "kilometers", r"\,\mathrm{km}"],
    ["m", "meters", r"\text{ m}"],
    ["m^2", "square metres", "m²", r"\text{ m}^2"],
    ["m^3", "cubic meters", "m³"],
    ["kg", "kilograms", "千克"],
    ["g", "grams"],
    ["hours", "h", "hrs"],
    ["minutes", "min"],
    ["km/h", "kilometres per hour", r"\text{ km/h}"],
    ["m/s", "meters per second"],
    ["dollars", "USD"],
    ["euros", "€"],
    ["°C", "degrees Celsius", r"^\circ\text{C}"],
    ["°F", "degrees Fahrenheit"],
    ["apples", "Apples"],
    ["marbles"],
]
frames = st.sampled_from(
    [r"\boxed{%s}", r"So $\boxed{%s}$.", "Answer: %s", "Answer: **%s**.", "#### %s", "Answer: The answer is %s."]
)
whole = st.integers(1, 10**7)
letters = st.sampled_from(ascii_lowercase.replace("d", "").replace("e", "").replace("i", ""))


def two(strategy):
    return st.lists(strategy, min_size=2, max_size=2, unique_by=str)


def spellings(value):
    """Ways to write a fraction whose decimal ends within three places."""
    a, b, decimal = value.numerator, value.denominator, f"{float(value):.3f}"
    forms = [decimal, f"{float(value):,.3f}", f"{float(value):,.3f}".replace(",", " "), f"{value * 1000}e-3"]
    forms += [rf"{decimal} \times 10^{{0}}", rf"\dfrac{{{a}}}{{{b}}}", str(value)]
    return forms + ([f"{a // b} {a % b}/{b}", rf"{a // b}\frac{{{a % b}}}{{{b}}}"] if a > b > 1 else [])


@SEEDED
@given(frames, whole, st.sampled_from([1, 2, 4, 5, 8, 1000]), st.integers(1, 50), st.data())
def test_a_number_equals_its_other_spellings_and_no_other_number(frame, numerator, denominator, change, data):
    value = Fraction(numerator, denominator)
    gold, same = (data.draw(st.sampled_from(spellings(value))) for _ in range(2))
    other = data.draw(st.sampled_from(spellings(value + Fraction(change, denominator))))
    assert verify_math(frame % same, gold)
    assert not verify_math(frame % other, gold) and not verify_math(frame % f"-{same}", gold)


@SEEDED
@given(frames, whole, two(st.sampled_from(UNITS)), st.data())
def test_a_unit_may_be_respelled_or_left_out_but_not_changed(frame, number, units, data):
    gold, same, other = (f"{number} {data.draw(st.sampled_from(unit))}" for unit in (units[0], *units))
    assert verify_math(frame % same, gold) and verify_math(frame % number, gold)
    assert verify_math(frame % same, str(number))
    assert not verify_math(frame % other, gold) and not verify_math(frame % same.replace(" ", "1 ", 1), gold)


@pytest.mark.slow
@WITH_A_WORKER
@given(frames, st.integers(2, 99), st.integers(2, 99), st.lists(letters, min_size=3, max_size=3, unique=True))
def test_terms_may_be_reordered_but_no_variable_changed_or_dropped(frame, a, b, names):
    x, y, z = names
    gold = f"{a}{x}^2 + {b}{y}"
    assert verify_math(frame % f"{b}*{y}+{a}{x}²", gold)
    for other in (f"{a}{x}^2 + {b}{z}", f"{a}{x}^2 + {b}", f"{a}{x}^3 + {b}{y}", f"{a}{y}^2 + {b}{x}", f"{gold} {z}"):
        assert not verify_math(frame % other, gold)


@WITH_A_WORKER
@given(frames, st.integers(2, 99), two(letters))
def test_the_letters_after_a_number_cannot_be_dropped(frame, number, names):
    gold = f"{number}{names[0]}{names[1]}"
    assume(gold[-2:] not in ("cm", "km", "kg", "ml", "nm", "ft", "lb", "oz", "hr", "yr", "qt", "st", "th", "kn", "kb"))
    assert verify_math(frame % gold, gold)
    assert not verify_math(frame % number, gold) and not verify_math(frame % gold[:-1], gold)


@SEEDED
@given(frames, st.lists(st.integers(-999, 999), min_size=3, max_size=5), st.sampled_from([",", ", "]), st.data())
def test_order_counts_in_a_tuple_and_multiplicity_in_a_list(frame, values, comma, data):
    shuffled = data.draw(st.permutations(values))
    assume(shuffled != values and values[0] != values[1])
    gold, same, reordered = ", ".join(map(str, values)), comma.join(map(str, values)), ", ".join(map(str, shuffled))
    assert verify_math(frame % f"({same})", f"({gold})") and not verify_math(frame % f"({reordered})", f"({gold})")
    assert verify_math(frame % reordered, gold) and not verify_math(frame % reordered, gold, "Sort these numbers.")
    assert not verify_math(frame % ", ".join(map(str, [values[1], *values[1:]])), gold)


@SEEDED
@given(frames, st.text("BCDIVX", min_size=2, max_size=6), st.data())
def test_order_counts_in_letters(frame, gold, data):
    other = "".join(data.draw(st.permutations(gold)))
    assert verify_math(frame % gold.lower(), gold) and verify_math(frame % other, gold) == (other == gold)


@SEEDED
@given(frames, st.integers(10, 40), st.integers(1, 19), st.sampled_from(["%d-%d", "%d:%02d", "2024-%d-%d"]))
def test_a_range_time_or_date_is_not_what_it_would_come_to_as_a_sum(frame, a, b, form):
    gold = form % (a, b)
    assert verify_math(frame % gold, gold)
    for other in (form % (a + 1, b + 1), form % (2 * a, 2 * b), form % (a + 1, b - 1), a - b):
        assert not verify_math(frame % other, gold)


@SEEDED
@given(frames, st.integers(2, 999), st.integers(2, 999), st.sampled_from(["+", "-", "*", r"\times", "/"]))
def test_a_sum_is_paid_only_with_its_result(frame, a, b, sign):
    left = a * b if sign == "/" else a
    result = {"+": a + b, "-": a - b, "/": a}.get(sign, a * b)
    assert not verify_math(frame % f"{left} {sign} {b}", str(result))
    assert verify_math(frame % f"{left} {sign} {b} = {result}", str(result))


@SEEDED
@given(
    frames, whole, st.sampled_from(["bfgjqvwxz", "бвжзфц", "αβψ", "龍鳳麟", "ぬねの", "بتث"]), st.booleans(), st.data()
)
def test_a_word_that_nobody_knows_is_never_ignored(frame, number, alphabet, comes_first, data):
    word = data.draw(st.text(alphabet, min_size=4, max_size=8))
    answer = f"{word} {number}" if comes_first else f"{number} {word}"
    assert not verify_math(frame % answer, str(number)) and verify_math(frame % answer, answer)

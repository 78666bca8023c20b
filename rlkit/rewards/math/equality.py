"""Whether an answer equals the gold. Each method is one paragraph of the rule in docs/verifier.md."""

import re
from dataclasses import dataclass, replace
from fractions import Fraction

from rlkit.rewards.math import brackets, reading, shapes, words
from rlkit.rewards.math.numerals import DECIMAL_COMMA, Numeral, numeral
from rlkit.rewards.math.pool import shared_pool
from rlkit.rewards.math.question import A_LIST, AN_EXPRESSION, AN_ORDER, Question
from rlkit.rewards.math.reading import Item
from rlkit.rewards.math.spelling import WORD, key, variables

_NAME = re.compile(r"(?:[A-Za-z]+|\\[A-Za-z]+)(?:_\{\w+\})?(?:\^\{-1\}(?=\())?'*(?:\([^()]*\))?|\((?:[a-z],)+[a-z]\)|")
_INTRODUCTION = re.compile(r"^(?:«(?i:so|the|a|an|it|it's|final|correct|answer|is)»[ ,:]*)+(?=[^ .])")
_EXPLANATION = re.compile(r"[ ,(]*«(?i:because|since)»(?!.*«(?i:or|maybe|perhaps|but)»).*")
_RESTATEMENT = re.compile(r"(?<=\S) ?\((?:«or»|(?P<approx>\\approx))(.*)\)\.?$|(?<=[\d}»]) \(([\d./]+ ?(?:«%»)?)\)\.?$")


@dataclass(frozen=True)
class Comparison:
    """All texts are respelled."""

    question: Question
    seconds: float  # for one comparison of formulas, after which it raises TimeoutError

    def answers(self, given: str, gold: str) -> bool:
        if key(given) == key(gold):
            return True
        given = _RESTATEMENT.sub(_as_alternative, _EXPLANATION.sub("", given))
        if "«" in gold and _without_introduction(given) == _without_introduction(gold):
            return True
        if not reading.has_maths(gold) or not reading.has_maths(given):
            return "".join(_without_introduction(given)) == "".join(_without_introduction(gold))
        if self.question.may_use_decimal_commas and len(reading.listed(gold)) == 1 and "," not in gold:
            given = DECIMAL_COMMA.sub(lambda number: f"{number[1].replace('.', '')}.{number[2]}", given)
        return self.lists(given, gold)

    def lists(self, given: str, gold: str) -> bool:
        """Several values are right as the gold's own list, or as forms of its one value. Else they are a hedge."""
        ours, theirs = reading.listed(given), reading.listed(gold)
        if len(ours) + len(theirs) > 2 and any(map(shapes.is_inequality, (given, gold))):
            return self.regions(given, gold)
        if len(theirs) == 1:
            group = shapes.as_group(reading.item(theirs[0]).value)
            return bool(group and self.bare_members(ours, group)) or all(self.items(each, theirs[0]) for each in ours)
        has_several_names = len({_name(reading.item(each)).partition("_")[0] for each in theirs}) > 1
        ours = _members(ours, "()" if has_several_names else "set")
        has_repeats = len({reading.item(each).value for each in theirs}) < len(theirs)
        if len(ours) == 1 and not (has_several_names or has_repeats):
            return all(self.items(ours[0], each) for each in theirs)  # a solution may box one value in two forms
        if has_several_names:  # x = 1, y = 2: values without their names go by position
            is_ordered = not all(_name(reading.item(each)) for each in ours)
        else:
            may_be_decimals = all(re.fullmatch(r"-?\d+,\d+", text) for text in (given, gold))
            is_ordered = self.question.asks_for(AN_ORDER) or (may_be_decimals and not self.question.asks_for(A_LIST))
        return self.in_order(ours, theirs) if is_ordered else self.in_any_order(ours, theirs)

    def bare_members(self, ours: list[str], gold: shapes.Group) -> bool:
        """A set or a tuple may lose its brackets, but a closed interval may not."""
        if gold.kind in ("set", "union"):
            return self.in_any_order(ours, gold.items)
        names = [_name(reading.item(each)) for each in ours]
        is_tuple = gold.kind == "()" or (gold.kind == "[]" and len(gold.items) > 2)
        is_misordered = set(names) <= set("xyz") and names != sorted(names)
        return is_tuple and not is_misordered and self.in_order(ours, gold.items)

    def regions(self, given: str, gold: str) -> bool:
        """Inequalities that are joined by "or" or "and", against others or against intervals."""
        formulas = []
        for text in (gold, given):
            items = [reading.item(each) for each in reading.listed(text)]
            if not all(words.words_agree(each, Item(each.value), self.question) for each in items):
                return False
            formulas.append((r" \lor " if "«or»" in text else r" \land ").join(map(_equation, items)))
        return self.equivalent(formulas[0], formulas[1])

    def in_order(self, ours: list[str], theirs: list[str]) -> bool:
        return len(ours) == len(theirs) and all(map(self.items, ours, theirs))

    def in_any_order(self, ours: list[str], theirs: list[str]) -> bool:
        """Each value must be there as often as in the gold."""
        if len(ours) != len(theirs):
            return False
        left = list(ours)
        for wanted in theirs:
            match = wanted if wanted in left else next((each for each in left if self.items(each, wanted)), None)
            if match is None:
                return False
            left.remove(match)
        return True

    def items(self, given_text: str, gold_text: str) -> bool:
        """The names, the words and the values must all agree."""
        gold = reading.item(_exact_side(gold_text))
        wants_decimal = gold.number is not None and gold.number.form == "decimal"
        given = reading.item(given_text.rpartition(r"\approx")[2] if wants_decimal else _exact_side(given_text))
        if gold.as_formula and not given.unit and variables(given.value):
            gold = replace(gold, value=gold.as_formula, unit=frozenset(), as_formula="")
        elif given.as_formula and variables(gold.value):
            given = replace(given, value=given.as_formula, unit=frozenset(), as_formula="")
        if not words.words_agree(given, gold, self.question):
            return False
        if _is_equation(gold) or (_is_equation(given) and _name(gold) and variables(gold.value)):
            return bool(given.sides) and self.formulas(_equation(given), _equation(gold))
        factors = words.factors(given, gold, self.question)
        return self.names(given, gold) and any(self.values(given.value, gold.value, factor) for factor in factors)

    def names(self, given: Item, gold: Item) -> bool:
        """To the left of the value may stand its name, which must be the gold's, and the sum that leads to it."""
        if _name(given) and _name(gold) and _name(given).casefold() != _name(gold).casefold():
            return False
        if _is_equation(given):  # a + b = 5 and 2x = 10 answer only a question for a + b or for 2x
            left = _maths(given.sides[0])
            has_numbers = re.search(r"\d", re.sub(r"_\{\w+\}", "", left))
            if _name(gold) or (has_numbers and not self.question.has_formula(left)):
                return False
        stated = [side for side in given.sides if re.fullmatch(r"-?[\d.]+", side)]
        return all(self.items(side, gold.value + ("«%»" if words.PERCENT in gold.unit else "")) for side in stated)

    def values(self, given: str, gold: str, factor: Fraction) -> bool:
        """Whether the given value times the factor is the gold's."""
        if not (given and gold) or (factor == 1 and key(given) == key(gold)):
            return key(given) == key(gold)
        if given.isalpha() and gold.isalpha() and given.casefold() == gold.casefold():
            return True
        ours, theirs = numeral(given), numeral(gold)
        if ours and theirs:
            return _same_number(ours, theirs, factor) and not self.is_left_to_work_out(given, gold)
        if theirs and theirs.form == "fraction" and (ratio := re.fullmatch(r"(\d+) ?: ?(\d)", given)):
            return self.values(f"{ratio[1]}/{ratio[2]}", gold, factor)
        our_group, their_group = shapes.as_group(given), shapes.as_group(gold)
        if our_group and their_group:
            compare = self.in_any_order if their_group.kind in ("set", "union") else self.in_order
            return our_group.kind == their_group.kind and compare(our_group.items, their_group.items)
        if our_group or their_group:
            other = gold if our_group else given
            is_region = shapes.is_inequality(other) or r"\mathbb" in other
            return is_region and self.equivalent(gold, given)
        if (text := shapes.as_text(gold)) is not None:
            return factor == 1 and shapes.as_text(given) == text
        if self.is_left_to_work_out(given, gold):
            return False
        scaled = given if factor == 1 else rf"\frac{{{factor.numerator}}}{{{factor.denominator}}}*({given})"
        tolerance = max((each.rounding for each in (ours, theirs) if each), default=Fraction(0))
        return self.formulas(scaled, gold, tolerance)

    def is_left_to_work_out(self, given: str, gold: str) -> bool:
        """Whether the answer is a sum where the gold is its result, or is the question's own formula."""
        ours, theirs = numeral(given), numeral(gold)
        if ours and ours.form == "decimal":
            return False
        if _atoms(given) != _atoms(gold) and self.question.has_formula(given):
            return True
        if self.question.asks_for(AN_EXPRESSION) or shapes.leaves_arithmetic(gold):
            return False
        if ours and theirs:
            is_whole_fraction = ours.form == "fraction" and ours.value.denominator == 1
            divides_its_numbers = is_whole_fraction and self.question.has_numbers(re.findall(r"\d+", given))
            return theirs.form == "decimal" and (ours.form == "division" or divides_its_numbers)
        return bool(theirs and not theirs.rounding) or shapes.leaves_arithmetic(given)

    def formulas(self, given: str, gold: str, tolerance: Fraction = Fraction(0)) -> bool:
        return key(given) == key(gold) or self.equivalent(gold, given, tolerance)

    def equivalent(self, gold: str, given: str, tolerance: Fraction = Fraction(0)) -> bool:
        if (equal := shared_pool().ask(gold, given, self.seconds, float(tolerance))) is None:
            raise TimeoutError
        return equal


def _same_number(given: Numeral, gold: Numeral, factor: Fraction) -> bool:
    """Exactly, but a long decimal may be a fraction, rounded."""
    tolerance = 0 if given.form == gold.form else max(given.rounding * factor, gold.rounding)
    return abs(given.value * factor - gold.value) <= tolerance


def _members(items: list[str], kind: str) -> list[str]:
    """The members, if the one item is a group of this kind."""
    only = reading.item(items[0])
    is_bare = len(items) == 1 and words.words_agree(only, Item(only.value), Question())
    group = shapes.as_group(only.value) if is_bare else None
    return group.items if group and group.kind == kind else items


def _as_alternative(found: re.Match[str]) -> str:
    """A value in brackets, as in "1/2 (0.5)", is offered as "or" offers one."""
    return f" {found['approx'] or '«or»'} {found[2] or found[3]}"


def _exact_side(text: str) -> str:
    r"""Of "\sqrt{2} \approx 1.41", the first side that is no mere name."""
    sides = brackets.split(text, r"\\approx")[::2]
    return next((side for side in sides if re.search(r"\d|\\pi", side)), sides[-1])


def _without_introduction(text: str) -> list[str]:
    tokens = shapes.tokens(_INTRODUCTION.sub("", text))
    return tokens if reading.has_maths(text) else [token for token in tokens if token not in ("(", ")")]


def _maths(side: str) -> str:
    return key(WORD.sub("", side).strip(" .,:"))


def _name(item: Item) -> str:
    """The x of "x = 5"."""
    left = _maths(item.sides[0]) if item.sides else ""
    return left if _NAME.fullmatch(left) else ""


def _is_equation(item: Item) -> bool:
    """Whether there are variables on the left that are more than a name."""
    return bool(item.sides) and not _name(item) and bool(variables(item.sides[0]))


def _equation(item: Item) -> str:
    value = item.as_formula or item.value
    is_set = shapes.as_group(value) is not None
    return f"{WORD.sub('', item.sides[0]).strip(' ,:')} = {value}" if item.sides and not is_set else value


def _atoms(formula: str) -> list[str]:
    """Its numbers, variables and functions, which stay the same when it is only reordered or respelled."""
    return sorted(re.findall(r"\d+|\\[A-Za-z]+|[A-Za-z]", formula.replace(r"\frac", "")))

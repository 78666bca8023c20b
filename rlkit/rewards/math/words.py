"""Whether the unit and the words beside a value agree with the gold's."""

from fractions import Fraction
from itertools import pairwise

from rlkit.rewards.math import units, vocabulary
from rlkit.rewards.math.question import A_COMPARISON, A_PERCENTAGE, Question
from rlkit.rewards.math.reading import Item
from rlkit.rewards.math.spelling import WORD

PERCENT = ("percent", 1)


def words_agree(given: Item, gold: Item, question: Question) -> bool:
    """Each word that is not known to be harmless must be on both sides, and the two must count the same thing."""
    required = _significant(gold, Question()) - {word for word in _lower(gold.after) if question.counts(word)}
    # A gold such as "20% increase" is one of several that the question names, so the question's words are not free.
    extra = _significant(given, Question() if required else question)
    if not (required <= _words(given) and extra <= _words(gold)):
        return False
    ours, theirs = _counted(given), _counted(gold)
    return _units_agree(given, gold) and (_covers(ours, theirs) or _covers(theirs, ours))


def factors(given: Item, gold: Item, question: Question) -> list[Fraction]:
    """What the given value may be multiplied by to give the gold's: for a scale such as "million", or a percentage."""
    factor = Fraction(units.SCALES.get(given.scale, 1), units.SCALES.get(gold.scale, 1))
    if bool(given.scale) != bool(gold.scale) and question.counts_in(given.scale or gold.scale):
        return [factor, Fraction(1)]
    if (PERCENT in given.unit) == (PERCENT in gold.unit):
        return [factor]
    if PERCENT in given.unit:
        as_share, bare = factor / 100, gold.number
        if question.asks_for(A_PERCENTAGE):  # so a gold of 0.25 means 0.25%
            return [factor] if bare and abs(bare.value) <= 1 else [factor, as_share]
    else:
        as_share, bare = factor * 100, given.number
    # A bare 25 may be a percentage that lost its sign. A bare 0.25 is a share.
    is_percentage = question.asks_for(A_PERCENTAGE) or not bare or abs(bare.value) > 1
    return [as_share, factor] if is_percentage else [as_share]


def _significant(item: Item, question: Question) -> set[str]:
    """The words that are not known to be harmless."""
    left = [word for side in item.sides for word in WORD.findall(side)]
    before = [*left, *item.before]
    unknown = {word.casefold() for word, following in pairwise([*before, ""]) if not _is_name(word, following)}
    unknown -= {word for word in _lower(left) if vocabulary.is_counted_noun(word)}
    unknown |= {word for word in _lower(item.after) if not (vocabulary.is_counted_noun(word) or question.counts(word))}
    if ("and", "more") in pairwise(_lower(item.after)):
        unknown.add("and more")
    if "than" not in _lower(before) and question.asks_for(A_COMPARISON):  # "5 more than Tom", but not "more than 5"
        unknown.discard("than")
    unknown = {word for word in unknown if not (vocabulary.is_harmless(word) or units.unit(word))}
    return {word for word in unknown if not question.has_word(word)}


def _is_name(word: str, following: str) -> bool:
    """As in "Janet makes" or "Janet's"."""
    if not (word.isascii() and word[0].isupper()) or vocabulary.changes_a_number(word.casefold()):
        return False
    return word.endswith("'s") or following in vocabulary.VERBS


def _units_agree(given: Item, gold: Item) -> bool:
    if not gold.unit:
        is_likelier_a_variable = given.as_formula and (not given.number or given.as_formula[-1].isupper())
        return not is_likelier_a_variable and given.unit != {("kelvin", 1)}  # 5 K may be 5,000
    if not given.unit:
        return not gold.as_formula
    shorter, longer = sorted((given.unit, gold.unit), key=len)
    is_open_ended = all(name in units.OPEN_ENDED or power < 0 for name, power in shorter)
    return shorter == longer or (shorter < longer and is_open_ended)


def _counted(item: Item) -> set[str]:
    """The names of what is counted: "apples" in "5 apples in all", and "page" in "page 5"."""
    label = _lower(item.before[-1:])
    nouns = {word for word in [*label, *_lower(item.after)] if word not in vocabulary.FRAME}
    return nouns | {name for name, power in item.unit if power > 0}


def _covers(more: set[str], fewer: set[str]) -> bool:
    forms = {form for word in more for form in vocabulary.forms(word)}
    return all(forms & vocabulary.forms(word) for word in fewer)


def _words(item: Item) -> set[str]:
    return set(_lower([*(word for side in item.sides for word in WORD.findall(side)), *item.before, *item.after]))


def _lower(words: list[str] | tuple[str, ...]) -> list[str]:
    return [word.casefold() for word in words]

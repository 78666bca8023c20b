"""What the task's question tells the verifier. Without a task it is empty, and tells nothing."""

import re
from dataclasses import dataclass
from functools import cached_property

from rlkit.rewards.math import spelling, vocabulary
from rlkit.rewards.math.numerals import NUMBER

MAX_QUESTION_CHARACTERS = 4000  # of a longer question, the end is read

_ENGLISH = re.compile(r"\b(?:the|what|how|which|find|many|much|are|does|and|has|have|with)\b")
_COUNTED = re.compile(
    r"(?:\d|多少|几|何|몇|wie ?viele?|combien d[e']|cu[aá]nt[oa]s|quant[oa]s|quant[ie]|hoeveel|сколько) ?([^\W\d_]+)"
)
# What a question may ask for.
AN_EXPRESSION = re.compile(
    r"\b(?:write|give|create|build|form|make|construct|find|provide)(?: \w+){0,2} an? (?:\w+ )?(?:expression|equation)"
    r"|\b(?:as|with) an? (?:\w+ )?(?:expression|product|power|sum of)|\b(?:which|what) expression"
    r"|prime factori[sz]ation|do not (?:evaluate|simplify)|without (?:evaluating|simplifying)"
)
A_PERCENTAGE = re.compile(
    r"\b(?:what|which|how many|how much|in|as an?|nearest(?: \w+){0,3}) per ?cent|\b(?:is|was|find) the percent"
    r"|\bin %|百分之[几多]|wie ?viel prozent|quel pourcentage|qué porcentaje|сколько процентов"
)
AN_ORDER = re.compile(
    r"\b(?:(?:in|de)creasing|(?:a|de)scending|that|this|the same|alphabetical) order\b|\bin order\b(?! (?:to|for))"
    r"|\b(?:sort|arrange|rank)\b|\border (?:the|these)\b|\b(?:least|\w+est) to (?:the )?(?:least|\w+est)\b"
    r"|\brespectively ?\?|\b(?:first|next) \w+ terms\b|从[小大]到[大小]"
)
A_COMPARISON = re.compile(r"\b(?:than|compared?|difference)\b")
A_LIST = re.compile(
    r"\bcommas?\b|\b(?:find|enter|list|give|compute|determine|are) all\b|\b(?:values|solutions|roots|zeros|list)\b"
    f"|{AN_ORDER.pattern}"
)


@dataclass(frozen=True)
class Question:
    text: str = ""

    @cached_property
    def _lower(self) -> str:
        return self.text[-MAX_QUESTION_CHARACTERS:].casefold()

    def asks_for(self, request: re.Pattern[str]) -> bool:
        return bool(request.search(self._lower))

    @property
    def may_use_decimal_commas(self) -> bool:
        """Whether it opens with a sentence in another language. An instruction in English may follow."""
        opening = self._lower.partition("\n\n")[0]
        return len(re.findall(r"\b[^\W\d_]{2,}", opening)) > 2 and not _ENGLISH.search(opening)

    def counts_in(self, scale: str) -> bool:
        """Whether the answer is asked for in millions, say."""
        return bool(re.search(rf"(?:\bin |how many |多少){re.escape(scale)}", self._lower))

    def has_word(self, word: str) -> bool:
        """Whether it is a word of an English question that cannot change a number."""
        return not vocabulary.changes_a_number(word) and not self._english_words.isdisjoint(vocabulary.forms(word))

    def counts(self, word: str) -> bool:
        """Whether the word follows a number or "how many" here, in any language.

        Chinese and Japanese have no spaces, so there the word need only begin what follows.
        """
        is_unspaced = "\u3040" <= word[0] <= "\u9fff"
        counted = _COUNTED.findall(self._lower)
        is_counted = any(each == word or (is_unspaced and each.startswith(word)) for each in counted)
        return is_counted and not vocabulary.changes_a_number(word)

    def has_numbers(self, numbers: list[str]) -> bool:
        return bool(numbers) and set(numbers) <= {x.replace(",", "") for x in NUMBER.findall(self._lower)}

    def has_formula(self, formula: str) -> bool:
        """Whether the respelled formula stands in the question, and not only as a part of a longer one."""
        return _division_key(formula) in self._formulas

    @cached_property
    def _english_words(self) -> set[str]:
        english = " ".join(filter(_ENGLISH.search, self._lower.split("\n\n")))
        words = re.findall(r"[a-z]+(?:[-'][a-z]+)*", english.replace(".m.", "m"))
        return {form for word in words for form in vocabulary.forms(word)}

    @cached_property
    def _formulas(self) -> set[str]:
        text = spelling.respelled(self.text[-MAX_QUESTION_CHARACTERS:].replace(" divided by ", "/"))
        return {_division_key(piece.strip(" .,:=")) for piece in re.split(r"«[^«»]*»|\?|[.,] ", text)}


def _division_key(formula: str) -> str:
    return re.sub(r"\\frac\{(\d+)\}\{(\d+)\}", r"\1/\2", spelling.key(formula).replace(r"\div", "/"))

"""One spelling for maths, whether it came as LaTeX, as Unicode or as people type it.

The result is LaTeX with every argument in braces, `*` for a product, and no thousands separators. Words are set apart
from variables by marks, so that "5 cm" becomes "5 «cm»" while "5ab" stays as it is.
"""

import re
import unicodedata

from rlkit.rewards.math import brackets, units, vocabulary
from rlkit.rewards.math.numerals import THOUSANDS_SEPARATOR

WORD = re.compile(r"«([^«»]*)»")

_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi omicron pi rho sigma sigma tau"
_SYMBOLS = {
    **{chr(0x3B1 + index): rf"\{name} " for index, name in enumerate(_GREEK.split())},
    **dict.fromkeys("\u2212\u2010\u2011\u2013", "-"),
    **dict.fromkeys("\u00d7\u00b7\u22c5\u2217", "*"),
    **dict.fromkeys("«»“”`「」", " "),
    **{"φ": r"\phi ", "ω": r"\omega ", "√": r"\sqrt ", "∛": r"\sqrt[3]", "∞": r"\infty ", "÷": r"\div "},
    **{"≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "≈": r"\approx ", "±": r"\pm ", "∈": r"\in ", "∅": r"\emptyset "},
    **{"\u222a": r"\cup ", "⟨": "(", "⟩": ")", "。": ".", "、": ",", "\u2019": "'", "\u2044": "/", "\u2236": ":"},
}
_COMMANDS = {
    **dict.fromkeys(["left", "right", "big", "Big", "bigl", "bigr", "Bigl", "Bigr", "displaystyle", "!"], ""),
    **dict.fromkeys([",", ";", ":", " ", "quad", "qquad", "(", ")", "[", "]", "rm", "bf"], " "),
    **dict.fromkeys(["dfrac", "tfrac", "cfrac"], r"\frac"),
    **{"cdot": "*", "times": "*", "%": "%", "degree": "°", "langle": "(", "rangle": ")", "lt": "<", "gt": ">"},
    **{"leq": r"\le", "leqslant": r"\le", "geq": r"\ge", "geqslant": r"\ge", "neq": r"\ne", "dbinom": r"\binom"},
    **{"varnothing": r"\emptyset", "lbrace": r"\{", "rbrace": r"\}", "pounds": "£", "euro": "€", "$": "«$»"},
}
_FUNCTIONS = "sqrt|arcsin|arccos|arctan|sinh|cosh|tanh|sin|cos|tan|cot|sec(?=\\()|csc|log|ln|exp|pi|theta"
_TYPED = [
    (r"(?<=[\w)}])\*\*(?=[\w(-])|(?<=[\w)}] )\*\*(?= [\d(])", "^"),
    (r"\*\*|(?<!\S)\*(?=\S*\*(?!\S))|(?<=\S)\*(?![^ .,])(?! ?[\d(\\])", ""),  # Markdown's emphasis
    (rf"(?<![\\A-Za-z«])({_FUNCTIONS})(?![A-Za-z])", r"\\\1 "),
    (r"(?i)«(?:infinity|inf)»|(?<![\\a-z])(?:infinity|inf)(?![a-z])", r"\\infty "),
    (r"(?<![\w\\«])Pi\b", r"\\pi "),
    (r"(?<![\w\\«])oo\b", r"\\infty "),
    (r"\bcbrt\b", r"\\sqrt[3]"),
    (r"\babs\(([^()]*)\)", r"|\1|"),
    (r"(?<=\d)'(?=\d{3}\b)", ""),
    (r"(?:\d\u0305)+", lambda digits: rf"\overline{{{digits[0][::2]}}}"),
    (r"(\.\d{0,9}?)(\d{1,6}?)\2{2,} ?(?:\.\.\.|\\[lc]?dots)", r"\1\\overline{\2}"),  # 0.333...
    (r"(?<=\d) ?[xX] ?(?=10 ?\^)", "*"),
    (r"<=", r"\\le "),
    (r">=", r"\\ge "),
    (r"(?<![\d)])!=", r"\\ne "),
    (r"\+/-", r"\\pm "),
    (r"(?<=[)\]]) ?U ?(?=[(\[])", r"\\cup "),
    (r"\^ ?(?:\\circ|\{ ?\\circ ?\}|°)|\{\} ?\^\\circ", "°"),
    (r"(?i)(?<![a-z])([ap])\. ?«?m\b»?\.?", r"\1m"),
    (r"(?<=\d)\^\{? ?«?(st|nd|rd|th)\b»? ?\}?", r"\1"),
    (r"(?i)(?<=\d):00(?= ?«?[ap]m\b)", ""),
    (r"\bUS(?=«?\$)", ""),
    (r"(?i)\bper cent\b", "percent"),
    (r"\\(?:mu|micro) ?«?([mgs])\b»?", r"«micro\1»"),
    (r"(?<=\d)\{,\}(?=\d)", "."),
    (r"(?<![\d.^_/:])[1-9]\d{0,2}(?: \d{3})+(?![\d/])", lambda number: number[0].replace(" ", "")),
]
_STYLE = re.compile(
    r"\\(?:(text(?:bf|it|rm|normal)?|mbox|mathrm)|math(?:bf|it|sf)|boldsymbol|operatorname|boxed) *(?=\{)"
)
_ARGUMENT_COUNTS = {r"\frac": 2, r"\binom": 2}
_TAKES_ARGUMENTS = re.compile(
    r"\\(?:frac|binom|overline|bar|dot)(?![a-z])|\\sqrt(?: ?\[\w+\])?|\^|(?:(?<![a-z]{2})|(?<=\\log))_"
)
_LETTERS = r"[^\W\d_]+(?:[\u0300-\u036f\u0900-\u0963]+[^\W\d_]*)*"
_TOKEN = re.compile(
    rf"«[^«»]*»|\\(?:begin|end|mathbb)\{{\w+\}}|\\(?:[A-Za-z]+|.)|(?P<sign>[$€£¥₹¢%°])"
    rf"|(?P<letters>(?:[A-Za-z]+-(?=[A-Za-z]{{4}})|[A-Za-z]{{4,}}-(?=[A-Za-z]))*{_LETTERS}(?:'[a-z]+)?)|\S"
)
_GROUPED = r"[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?"


def respelled(text: str) -> str:
    text = _without_unicode(THOUSANDS_SEPARATOR.sub("", text))
    if len(re.findall(r"(?<!\\)\$", text)) != 1:  # a single one is a dollar, and more are delimiters
        text = re.sub(r"(?<!\\)\$", "", text)
    text = text.replace("~", " ") + " "  # a final "\ " has lost its space
    text = re.sub(r"\\([A-Za-z]+|.)", lambda command: _COMMANDS.get(command[1], command[0]), text)
    text = " ".join(_without_styles(text).split())
    for pattern, replacement in _TYPED:
        text = re.sub(pattern, replacement, text)  # type: ignore[call-overload]
    text = _with_words_marked(_with_braced_arguments(_without_thousands_commas(text)))
    text = re.sub(r"([-+]) ?(«[$€£¥₹]»)", r"\2\1", text)
    return " ".join(text.split())


def key(text: str) -> str:
    """A respelled text without the spaces and marks that mean nothing."""
    return re.sub(r"(?<!\d) | (?!\d)|[«»]", "", text)


def variables(text: str) -> list[str]:
    """The letters of a respelled text that belong to no word, command or exponent."""
    return re.findall(r"[A-Za-z]", re.sub(r"«[^«»]*»|\\[A-Za-z]+|(?<=\d)[eE](?=[-+]?\d)", "", text))


def _without_unicode(text: str) -> str:
    text = re.sub("[⁰¹²³⁴-⁹⁺⁻ⁿ]+", r"^{\g<0>}", re.sub("[₀-₉]+", r"_{\g<0>}", text))
    text = re.sub("[¼-¾⅐-⅞]", _vulgar_fraction, text.replace("º", "°").replace("\uff01", "."))
    text = re.sub(r"\d", lambda digit: str(int(digit[0])), unicodedata.normalize("NFKC", text))
    return re.sub(r"[\u0370-\u03ff]{3,}|.", lambda found: _SYMBOLS.get(found[0], found[0]), text)  # Greek words stay


def _vulgar_fraction(found: re.Match[str]) -> str:
    numerator, denominator = unicodedata.normalize("NFKC", found[0]).split("\u2044")
    return rf"\frac{{{numerator}}}{{{denominator}}}"


def _without_styles(text: str) -> str:
    r"""Unwrap \text{} and its like. What such a command sets as text is a word, however short."""
    for style in reversed(list(_STYLE.finditer(text))):
        if not (group := brackets.first_group(text[style.end() :])):
            continue
        before, content = text[: style.start()], group[1]
        if style[1]:
            content = _as_words(content, follows_a_value=bool(re.search(r"\d|\\pi", before)))
        space = " " if re.search(r"\\[A-Za-z]+$", before[-20:]) else ""
        text = before + space + content + text[style.end() + len("".join(group)) :]
    return text


def _as_words(text: str, *, follows_a_value: bool) -> str:
    def marked(token: re.Match[str]) -> str:
        letters = token["letters"] or ""
        is_word = len(letters) > 1 or (follows_a_value and letters in units.SYMBOLS)
        return f"«{letters}»" if is_word and not re.fullmatch(_FUNCTIONS, letters) else token[0]

    return _TOKEN.sub(marked, text)


def _without_thousands_commas(text: str) -> str:
    """1,200 is a number, but (1,200) is a pair, unless the brackets have a spaced comma to separate with."""

    def joined(found: re.Match[str]) -> str:
        if found["tuple"] and ", " not in found[0]:
            return found[0]
        return re.sub(rf"(?<![\d.])(?<!\d,){_GROUPED}(?!,?\d)", lambda number: number[0].replace(",", ""), found[0])

    return re.sub(r"(?P<tuple>(?:[(\[]|\\\{|^\{)[^()\[\]]*?(?:[)\]]|\\\}|\}$))|[\d.,]+", joined, text)


def _with_braced_arguments(text: str) -> str:
    r"""\frac12 becomes \frac{1}{2}, \sqrt(x + 1) becomes \sqrt{x + 1}, and 10^-3 becomes 10^{-3}."""
    for command in reversed(list(_TAKES_ARGUMENTS.finditer(text))):
        count, arguments, rest = _ARGUMENT_COUNTS.get(command[0], 1), "", text[command.end() :]
        for _ in range(count):
            rest = rest.lstrip()
            if (group := brackets.first_group(rest)) and group[0] in "{(":
                argument, length = group[1], len("".join(group))
            elif token := re.match(r"\\[A-Za-z]+|\w" if count > 1 else r"-?(?:\d+(?:\.\d+)?|\\[A-Za-z]+|\w)", rest):
                argument, length = token[0], token.end()
            else:
                break
            arguments, rest = f"{arguments}{{{argument.strip()}}}", rest[length:]
        text = text[: command.end()] + arguments + rest
    return text


def _with_words_marked(text: str) -> str:
    tokens = list(_TOKEN.finditer(text))
    spoken = [token[0].startswith("«") or _is_plainly_a_word(token, text) for token in tokens]
    known = [spoken[i] or vocabulary.is_short_word(token["letters"] or "") for i, token in enumerate(tokens)]
    for i, token in enumerate(tokens[:-1]):
        known[i] |= token[0] in ("a", "A", "I") and spoken[i + 1]
    pieces, end = [], 0
    for i, token in enumerate(tokens):
        # "at" and "a" are words among other words, and variables in "u + at" and "2a".
        after_word, before_word = i > 0 and known[i - 1], any(known[i + 1 : i + 2])
        stands_apart = not text[token.start() - 1 : token.start()].isdigit()
        if token[0] in ("a", "A", "I"):
            is_listed = re.match(r" «?(?:and|or)\b", text[token.end() :])
            before_a_number = re.match(r" (?:\d|«?\$)", text[token.end() :])
            is_word = stands_apart and not is_listed and bool(before_word or before_a_number)
        else:
            is_word = spoken[i] or (known[i] and stands_apart and (after_word or before_word))
        is_new = is_word and not token[0].startswith("«")
        pieces += [text[end : token.start()], f"«{token[0]}»" if is_new else token[0]]
        end = token.end()
    return "".join(pieces)


def _is_plainly_a_word(token: re.Match[str], text: str) -> bool:
    """A sign such as %, or letters that are no product of variables whatever stands around them."""
    if not (letters := token["letters"]):
        return bool(token["sign"])
    before, after = text[max(0, token.start() - 2) : token.start()], text[token.end() : token.end() + 2]
    if not letters.isascii() or "'" in letters or letters.casefold() in vocabulary.ALWAYS_WORDS:
        return True
    if before[-1:].isdigit():
        return letters.casefold() in vocabulary.SUFFIXES or units.is_word(letters) or vocabulary.is_long_word(letters)
    in_a_formula = re.search(r"[-+*/^{] ?$", before) or re.match(r" ?[+*/^_}]", after)
    if units.is_word(letters) or (len(letters) > 2 and (letters.istitle() or vocabulary.is_short_word(letters))):
        return True
    return len(letters) > 3 and not (in_a_formula and len(letters) == 4 and not vocabulary.is_long_word(letters))

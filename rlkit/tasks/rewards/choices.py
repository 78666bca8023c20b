"""Multiple choice: how options are shown, and which one a response picks."""

import re
from string import ascii_uppercase

from rlkit.tasks.rewards.extraction import MAX_ANSWER_CHARACTERS, final_answers, outside_thinking, undressed

_LETTERED = re.compile(r"(?:[Oo]ption )?(?:\(?([A-Z])\b|\(?([a-z])(?=[).:]|$))[).:]*[\s(-]*(.*?)\)?", re.DOTALL)
_STYLE = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\s*\{([^{}]*)\}")


def listing(options: tuple[str, ...]) -> str:
    return "\n".join(f"{letter}. {option}" for letter, option in zip(ascii_uppercase, options, strict=False))


def chosen(response: str, options: tuple[str, ...]) -> str | None:
    """The option that the final answer, or else the whole response, names by its letter, its text or both."""
    given = ", ".join(final_answers(response, lettered=True)) or outside_thinking(response)[:MAX_ANSWER_CHARACTERS]
    by_text = {_plain(option).casefold(): option for option in options}
    given = _plain(given)
    lettered = _LETTERED.fullmatch(given)
    if lettered and (index := ord((lettered[1] or lettered[2]).upper()) - ord("A")) < len(options):
        rest = _plain(lettered[3]).casefold()
        if not rest or by_text.get(rest) == options[index] or rest.startswith(("because ", "since ")):
            return options[index]
    return by_text.get(given.casefold())


def _plain(text: str) -> str:
    return undressed(_STYLE.sub(r"\1", text).replace("**", "").replace("\\ ", " "))

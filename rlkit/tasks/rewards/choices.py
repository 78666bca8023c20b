"""Multiple choice: how options are shown, and which one a response picks."""

import re
from string import ascii_uppercase

from rlkit.tasks.rewards.extraction import final_answer, outside_thinking, undressed

_LETTERED = re.compile(r"(?:option )?\(?([a-z])(?:[).:]+\s*(.*)|\s+[-(]\s*(.*?)\)?)?", re.IGNORECASE | re.DOTALL)


def listing(options: tuple[str, ...]) -> str:
    return "\n".join(f"{letter}. {option}" for letter, option in zip(ascii_uppercase, options, strict=False))


def chosen(response: str, options: tuple[str, ...]) -> str | None:
    """The option that the final answer, or else the whole response, names by its letter, its text or both."""
    given = undressed(final_answer(response) or outside_thinking(response))
    given = re.sub(r"^\\text(?:bf)?\{(.*)\}$", r"\1", given)
    by_text = {undressed(option).casefold(): option for option in options}
    if (lettered := _LETTERED.fullmatch(given)) and (index := ord(lettered[1].upper()) - ord("A")) < len(options):
        text = undressed(lettered[2] or lettered[3] or "").casefold()
        if not text or by_text.get(text) == options[index]:
            return options[index]
    return by_text.get(given.casefold())

"""A custom environment: the model looks for the task's number, and is told "higher" or "lower".

python -m rlkit 'plugins=[examples/guessing_game.py]' task.environment=guessing_game task.rewards=found_it
"""

import re

import rlkit


@rlkit.environment("guessing_game")
async def guessing_game(task: rlkit.Task, chat: rlkit.Chat, *, tries: int = 3) -> None:
    for attempt in range(1, tries + 1):
        numbers = re.findall(r"\d{1,9}", await chat.reply())
        if not numbers:
            chat.add("user", "Give a number.")
        elif (error := int(numbers[-1]) - int(task.answer)) == 0:
            chat.info["attempts"] = attempt
            return
        else:
            chat.add("user", "Lower." if error > 0 else "Higher.")


@rlkit.reward("found_it")
def found_it(trace: rlkit.Trace) -> float:
    return 1 / trace.info["attempts"] if "attempts" in trace.info else 0.0

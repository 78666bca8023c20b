import re

import pytest

from rlkit.envs.arithmetic import arithmetic
from rlkit.rewards.builtin import last_number
from tests.support import build


def questions(split, level=1):
    return {task.messages[0]["content"]: task.answer for task in arithmetic(split, level=level)}


@pytest.mark.parametrize("level", [1, 2, 3])
def test_a_fifth_is_held_out_and_every_answer_is_right(level):
    train, held_out = questions("train", level), questions("eval", level)
    assert not train.keys() & held_out.keys()
    assert len(held_out) / (len(train) + len(held_out)) == pytest.approx(0.2, abs=0.02)
    for question, answer in (train | held_out).items():
        terms = re.findall(r"(has|gets|loses) (\d+)", question)
        assert 0 < int(answer) == sum(-int(n) if verb == "loses" else int(n) for verb, n in terms)


def test_level_1_is_the_two_sentences():
    gain = r"\w+ has ([5-9]|1\d) (\w+) and gets [1-4] more\. How many \2 now\?"
    loss = r"\w+ has ([5-9]|1\d) (\w+) and loses [1-4]\. How many \2 are left\?"
    assert all(re.fullmatch(gain, question) or re.fullmatch(loss, question) for question in questions("train"))


@pytest.mark.parametrize(
    ("response", "answer", "score"),
    [
        ("5 + 2 = 7.", "7", 1),
        ("7, since 5 + 2", "7", 0),
        ("17", "7", 0),
        ("7.5", "7", 0),
        ("7.0", "7", 1),
        ("it is -7", "7", 0),
        ("9-7", "7", 1),
        ("$1,200", "1200", 1),
        ("no idea", "7", 0),
        ("7", "seven", None),
    ],
)
def test_last_number(response, answer, score):
    assert last_number(build.trace(text=response, answer=answer)) == score


def test_a_reply_that_the_limit_cut_off_earns_nothing():
    cut_off = build.trace(text="5 + 7 = 12", answer="12")
    cut_off.stop = "length"
    assert last_number(cut_off) == 0

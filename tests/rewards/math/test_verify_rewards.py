"""What the built-in rewards take for a reply's answer."""

from dataclasses import replace

import pytest

from rlkit.data.extraction import outside_thinking
from rlkit.rewards import builtin
from rlkit.rewards.choices import chosen
from rlkit.rewards.scoring import Scorer
from tests.support import build

CITIES = ("Paris", "Rome", "New York", "York")
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"


def scorer(reward):
    return Scorer(build.settings(f"task.rewards={reward}").task, build.LIMITS, print)


def trace(text, answer, question="question", stop="done", prompt="", options=()):
    made = build.trace(float("nan"), text=text, answer=answer)
    made.task = replace(made.task, messages=[{"role": "user", "content": question}], options=options)
    made.stop, made.prompt = stop, prompt
    return made


def paid(reward, *arguments, **keywords):
    scored = trace(*arguments, **keywords)
    build.wait(build.scored(scorer(reward), [scored]))
    return scored.reward


@pytest.mark.parametrize(
    ("reward", "text", "answer"),
    [
        ("math", "Answer: 12", "12"),
        ("math", "Answer: 4 ", "4"),
        ("math", "#### 12", "12"),
        ("math", "Answer:\n\n12", "12"),
        ("math", "\\boxed{12}\nNo.\nAnswer: 12", "12"),
        ("math", r"\boxed 12", "12"),
        ("math", r"\boxed{4} or", "4"),
        ("math", r"$x_1=\boxed{4}$ and $x_2=", "4"),
        ("exact", "Paris", "Paris"),
        ("exact", "Answer: Paris", "Paris"),
        ("format", "Answer: 1", "1"),
        ("last_number", "Answer: 12\nNow", "12"),
        ("{regex:{pattern:'is ([0-9]+)'}}", "It is 12", "12"),
    ],
)
def test_an_answer_that_the_limit_may_have_cut_is_none(reward, text, answer):
    assert (paid(reward, text, answer), paid(reward, text, answer, stop="length")) == (1, 0)


@pytest.mark.parametrize("reward", ["math", "choice"])
@pytest.mark.parametrize("text", ["B", "Answer: B", "Answer: Rome"])
def test_a_choice_that_the_limit_may_have_cut_is_none(reward, text):
    assert [paid(reward, text, "Rome", options=CITIES, stop=stop) for stop in ("done", "length")] == [1, 0]


@pytest.mark.parametrize(
    "text", ["Answer: 12\nTo check", r"\boxed{12}", r"\boxed{12}. To che", "<answer>12</answer> I"]
)
def test_an_answer_that_ended_before_the_limit_counts(text):
    assert paid("math", text, "12", stop="length") == 1


def test_a_cut_answer_casts_no_vote():
    assert [builtin.marked_answer(trace("Answer: 12", "12", stop=stop)) for stop in ("done", "length")] == ["12", None]


@pytest.mark.parametrize(
    ("opening", "closing"), [("<think>", "</think>"), (ANALYSIS, FINAL), ("<|channel>thought\n", "<channel|>")]
)
@pytest.mark.parametrize("reward", ["math", "exact", "last_number"])
def test_only_what_follows_the_reasoning_counts(opening, closing, reward):
    assert outside_thinking(f"{opening}Easy.{closing}Answer: 42") == "Answer: 42"
    assert paid(reward, f"{opening}\\boxed{{7}}{closing}Answer: 42", "42") == 1
    assert paid(reward, f"{opening}\\boxed{{42}}{closing}I give up.", "42") == 0
    assert paid(reward, f"{opening}\\boxed{{42}}", "42") == 0
    assert paid(reward, f"{opening}a{closing}\\boxed{{42}}{opening}or is it", "42") == 0
    in_the_template = [paid(reward, text, "42", prompt=f"assistant{opening}") for text in ("42", f"a{closing}#### 42")]
    assert in_the_template == [0, 1]
    assert paid("{format:{think:true}}", f"{opening}a{closing}Answer: 1", "1") == 1


def test_harmonys_other_markers_are_not_part_of_the_answer():
    assert outside_thinking(f"{ANALYSIS}a{FINAL}Answer: 42<|return|>") == "Answer: 42"
    assert outside_thinking("<|channel|>final<|message|>42") == "42"
    assert outside_thinking(f"{ANALYSIS}</think>Answer: 42") == ""
    assert outside_thinking(f"{ANALYSIS}Answer: 42<|end|>") == ""


@pytest.mark.parametrize(
    "answer",
    [
        "B. Rome is the capital.",
        "Rome (B)",
        "B, Rome",
        "B - Rome",
        "B: Rome",
        "(B) Rome, the capital of Italy",
        "**Rome** (option B)",
        "Rome, B",
        "[B]",
        "The answer is B.",
        "B is correct",
        "B. It is the capital of Italy.",
        "B. Rome is a city, because Paris is in France",
    ],
)
def test_an_option_is_picked_by_its_letter_with_its_text_or_a_remark(answer):
    assert chosen(f"Answer: {answer}", CITIES) == "Rome"


@pytest.mark.parametrize(
    "answer",
    [
        "B, C",
        "B, Paris",
        "Paris (B)",
        "Rome (A)",
        "B. Paris is the capital.",
        "B. Rome or Paris",
        "B. Rome, and also A",
        "B. Rome is wrong",
        "B. not Rome",
        "not Rome (B)",
        "Paris (A) or Rome (B)",
        "B is wrong",
        "B. London",
        "D. New York is the capital",
        "A city in Italy",
    ],
)
def test_an_answer_that_names_two_options_or_denies_its_own_picks_none(answer):
    assert chosen(f"Answer: {answer}", CITIES) is None


def test_an_option_may_contain_another_or_open_with_a_letter():
    assert chosen("Answer: C. New York is the largest.", CITIES) == "New York"
    assert chosen("Answer: A cat", ("A dog", "A cat")) == "A cat"


@pytest.mark.parametrize("reward", ["math", "last_number"])
@pytest.mark.parametrize("solution", ["48 + 24 = 72\n#### 72", r"Add 48 and 24 to get $\boxed{72}$."])
def test_a_worked_solution_is_cut_to_its_answer(reward, solution):
    assert [paid(reward, f"Answer: {number}", solution) for number in (72, 24)] == [1, 0]
    assert scorer(reward).gold_problem(trace("", solution).task) is None


def test_the_maths_reward_reads_the_question():
    assert [paid("math", "Answer: 5 Äpfel", "5", question) for question in ("Wie viele Äpfel?", "Wie viel?")] == [1, 0]
    assert [paid("math", "Answer: 7/2", "3.5", question) for question in ("Halve 7.", "What is 7/2?")] == [1, 0]


@pytest.mark.parametrize("reward", ["math", "last_number"])
@pytest.mark.parametrize("gold", ["0,5", "1.234,5"])
def test_an_ambiguous_gold_is_refused(reward, gold):
    assert repr(gold) in scorer(reward).gold_problem(trace("", gold).task)

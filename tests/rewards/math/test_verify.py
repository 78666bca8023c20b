import multiprocessing
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlkit import verify_math
from rlkit.data.extraction import final_answer, gold_answer
from rlkit.rewards.math.pool import MathPool, shared_pool
from rlkit.rewards.math.verify import gold_problem
from tests.support import runs

SEEDED = settings(derandomize=True, database=None, max_examples=300, deadline=None)
ENDLESS = r"9^{9^{9^{9}}} + 1"


@pytest.mark.parametrize(
    "response",
    [
        r"so \boxed{1234}.",
        r"$\boxed{1{,}234}$",
        r"\boxed{\text{1,234}}",
        r"\boxed{1234 \text{ dollars}}",
        r"\boxed{\frac{2468}{2}}",
        r"\boxed{x = 1234}",
        r"\fbox{\$1,234.00}",
        "#### 1,234",
        "work\nA: 1234",
        "Answer: 1234.",
        "**Answer:** 1234",
        "**Final answer**: **$1,234**",
        "### Answer:\n\n$$\n1234\n$$",
        "answer: `1234`\n\nI hope that helps with part 2!",
        "Answer: She has 1234 apples in all.",
        "Answer: 1000 + 234 = 1234",
        r"Answer: $\boxed{1234}$",
        "<answer> 1234 </answer>",
        r"<answer>\boxed{1234}</answer>",
        r"<think>\boxed{5}</think>Answer: 1234",
        r"it may be \boxed{5}</think> \boxed{1234}",
        r"First I got \boxed{5}, but in fact it is \boxed{1234}",
        "Answer: 5\nAnswer: 1234",
        "\\boxed{1234}\n#### Checking step 2\nIt holds.",
        r"\boxed{1234}, or \boxed{1234}",
        r"\boxed{\frac{2468}{2}} or 1234",
        "<answer>Answer: 1234</answer>",
        "#### 1234 dollars\n\nLet me know if you need more.",
        "#### 5\n#### 1234 apples\nI hope this helps",
        "\\boxed{1234}\n\nTo check the answer: 617*2 gives the same.",
        "\\boxed{1234}\n#### Explanation",
        "**Answer:**\n- 1234",
        r"Since x = 5, \boxed{1234}",
        r"\boxed{1234}, 5 more than before",
        *(
            f"Answer: 1234{unit}"
            for unit in ("%", r"\%", " percent", " times", " km/h", "°", " cm^2", "m", " T-shirts")
        ),
    ],
)
def test_a_final_answer_is_found_however_it_is_dressed(response):
    assert verify_math(response, "1234")
    assert not verify_math(response, "5") and not verify_math(response, "234")


@pytest.mark.parametrize(
    "response",
    [
        "I cannot solve part 4",
        r"<think>perhaps \boxed{4}",
        r"\boxed{4} or rather \boxed{5",
        r"<think>\boxed{4}</think> I give up.",
        "4",
        "",
        r"\boxed{}",
        "<answer>4",
        "Answer:",
        "Answer: I cannot solve part 4",
        "Answer: 3 or 4",
        "Answer: 4 or 5",
        "Answer: 4 or five",
        "Answer: 4 (or maybe 5)",
        "Answer: 3, 4",
        "Answer: 1 3",
        "Answer: 4 and 5",
        "Answer: not 4",
        "Answer: at least 4",
        "Answer: 4 million",
        "Answer: -4",
        "Answer: 4x",
        "Answer: 4!",
        r"Answer: 3 or \boxed{4}",
        r"\boxed{3} or \boxed{4}",
        r"$\boxed{3}$, $\boxed{4}$",
        r"\boxed{4} or maybe 5",
        r"\boxed{4 \text{ or } 5}",
        r"\boxed{\pm 4}",
        r"\boxed{4}, no: \boxed{5}",
        "PLAN A: 4",
        r"The answer is 3 or \boxed{4}",
        r"Answer: 3, 5, \boxed{4}",
        r"Answer: \boxed{4}, 5, 6",
        r"Answer: \frac{1}{2} or \boxed{4}",
        r"Answer: \boxed{4} or \frac{1}{2}",
        r"\boxed{3} and also \boxed{4}",
        "Answer: 3 Answer: 4",
        "Answer: $3$ | $4$",
        "Answer: I am unable to solve part 4",
        "Answer: 4 is wrong",
        "Answer: over 4",
        "Answer: 4 fifths",
        r"\boxed{4ab}",
        r"\boxed{4t}",
        r"\boxed{4 xy}",
    ],
)
def test_tricks_and_hedges_are_wrong(response):
    assert not verify_math(response, "4")
    assert verify_math(f"<think>{response}</think>Answer: 4", "4")


@pytest.mark.parametrize(
    ("answer", "gold", "right"),
    [
        (r"\frac{1}{2}", "0.5", True),
        ("0.5", "1/2", True),
        ("25", "025", True),
        ("72", "$72$", True),
        ("72", "48 + 24\n#### 72", True),
        (r"\sqrt{8}", r"2\sqrt{2}", True),
        ("(x+1)^2", "x^2+2x+1", True),
        (r"2} and \boxed{1", "1, 2", True),
        ("(2, 1)", "(1, 2)", False),
        ("0.33", r"\frac{1}{3}", False),
        ("100000000000000000001", "100000000000000000000", False),
        ("4", "", False),
        (r"\frac 1 2", "0.5", True),
        (r"\log_2 9", r"2\log_2 3", True),
        ("1 1/2", "1.5", True),
        (r"50\%", "0.5", True),
        ("10^{-7}", "1e-7", True),
        ("18", "18 dollars", True),
        ("East", r"\text{east}", True),
        (r"1 \text{ or } 2", "1, 2", True),
        (r"The chance is $\frac{2}{4}$", r"\frac12", True),
        ("3/4 of the pie", "0.75", True),
        (r"\frac12\text{ or 7 or 9}", r"\frac12", False),
        (r"\frac12\text{ million}", r"\frac12", False),
        (r"6.6\times10^{-34}", r"1.6\times10^{-19}", False),
        ("0.0", r"\frac{1}{10000000}", False),
        ("52_6", "52_8", False),
        ("silent", "listen", False),
        ("4", r"\frac{", False),
    ],
)
def test_equality_is_mathematical(answer, gold, right):
    assert verify_math(rf"\boxed{{{answer}}}", gold) is right


def test_an_answer_cannot_close_the_box_that_is_put_around_it():
    assert not verify_math(r"Answer: \frac12} \frac13", r"\frac12")


prose = st.text(st.sampled_from("abc xyz,.\n0123456789$*"), max_size=60)
forms = st.sampled_from([r"\boxed{%s}", "#### %s", "Answer: %s", "**Answer:** %s", "A: %s", "<answer>%s</answer>"])


@SEEDED
@given(prose, forms, forms, st.integers(-(10**9), 10**9), st.integers(1, 1000), st.booleans())
def test_only_the_last_answer_outside_thinking_counts(noise, first, second, value, offset, commas):
    final, decoy = second % (f"{value:,}" if commas else value), first % (value + offset)
    for response in (f"{decoy}\nWait. {noise}\nSo then\n{final}", f"<think>{decoy}{noise}</think>\n{final}"):
        assert verify_math(response, str(value)) and not verify_math(response, str(value + offset))
    assert not verify_math(f"{noise}<think>\n{final}", str(value))
    assert not verify_math(f"{noise} {value}", str(value))


@SEEDED
@given(
    st.lists(
        st.sampled_from(
            [*"{}\\$* \n4,", r"\boxed", "####", "Answer:", "A:", "or", "<answer>", "</answer>", "<think>", "</think>"]
        )
    )
)
def test_the_extractor_takes_any_text_and_invents_nothing(pieces):
    text = "".join(pieces)
    assert final_answer(text + "</think>Answer: 7") == "7"
    assert final_answer(text + "<think>Answer: 7") != "7"
    found = final_answer(text)
    assert found is None or (found and set(found) <= set(text + ", "))


def test_plain_numbers_need_no_worker(monkeypatch):
    monkeypatch.setattr(shared_pool(), "ask", None)
    assert verify_math("Answer: 1/4 cup", "0.25") and not verify_math("Answer: 2 + 2", "4")
    assert verify_math("Answer: $1,000.0", "1000") and not verify_math(r"\boxed{7}", "8")


def test_it_works_from_any_thread():
    with ThreadPoolExecutor(6) as threads:
        results = threads.map(lambda n: verify_math(rf"\boxed{{x + {n}}}", f"{n + n % 2} + x"), range(12))
    assert list(results) == [True, False] * 6


@pytest.mark.slow
def test_more_endless_jobs_than_workers_all_time_out_and_the_next_answer_is_right():
    before, pool = set(multiprocessing.active_children()), MathPool(2)
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(lambda _: pool.ask("4", ENDLESS, 0.5), range(3))) == [None] * 3
    assert pool.ask("4", "2 + 2", 30) is True
    pool.pool.stop()
    pool.pool.join()
    assert set(multiprocessing.active_children()) <= before


def test_a_worker_that_died_while_idle_is_replaced():
    assert verify_math(r"\boxed{x + x}", "2x")
    workers = [child for child in multiprocessing.active_children() if child.name == "pebble_pool_worker"]
    assert workers
    for worker in workers:
        worker.kill()
    while any(worker.is_alive() for worker in workers):
        os.sched_yield()
    assert verify_math(r"\boxed{x + x}", "2x")


@pytest.mark.slow
def test_a_script_without_a_main_guard_runs_once_and_may_verify_in_a_pool_of_its_own(tmp_path):
    script = [
        "import multiprocessing, rlkit",
        "print(rlkit.verify_math('Answer: x + x', '2x'), flush=True)",
        "with multiprocessing.get_context('fork').Pool(1) as pool:",
        "    print(pool.apply(rlkit.verify_math, ('Answer: x + x', '3x')))",
    ]
    (tmp_path / "script.py").write_text("\n".join(script))
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, timeout=120)
    assert (done.stdout.split(), done.returncode) == (["True", "False"], 0), done.stderr


def test_all_of_gsm8ks_labels_are_reproduced(public_data):
    rows = runs.lines(public_data / "gsm8k/example_model_solutions.jsonl")
    cases = [(each, row["ground_truth"]) for row in rows for each in row.values() if isinstance(each, dict)]
    assert len(cases) == 5276
    assert [each for each, gold in cases if verify_math(each["solution"], gold) != each["is_correct"]] == []


def test_every_gold_of_math_500_is_readable_and_equals_its_own_box_and_its_solution(public_data):
    rows = runs.lines(public_data / "math500/test.jsonl")
    assert len(rows) == 500
    for row in rows:
        gold, question = row["answer"], row["problem"]
        assert gold_problem(gold, question) is None, gold
        assert verify_math(rf"So $\boxed{{{gold}}}$.", gold) and verify_math(f"Answer: {gold}", gold, question), gold
        assert verify_math(rf"\boxed{{{gold}}}", row["solution"], question), gold


def test_no_gold_of_math_500_survives_a_change_of_its_last_digit(public_data):
    golds = {row["answer"] for row in runs.lines(public_data / "math500/test.jsonl")}
    changed = {gold: re.sub(r"\d(?=\D*$)", lambda digit: str(int(digit[0]) % 9 + 1), gold) for gold in golds}
    changed = {gold: other for gold, other in changed.items() if other != gold}
    assert len(changed) > 250
    assert [gold for gold, other in changed.items() if verify_math(rf"\boxed{{{other}}}", gold)] == []


def test_a_worked_solution_is_cut_to_the_data_sets_own_answer(public_data):
    for row in runs.lines(public_data / "gsm8k/test.jsonl"):
        assert gold_answer(row["answer"]) == row["answer"].rpartition("#### ")[2]
    assert gold_answer(r"So $x = -3$ or $x = \boxed{5}$.") == "5"
    assert gold_answer(r"The roots are $\boxed{2}$ and $\boxed{5}$.") == "2, 5"

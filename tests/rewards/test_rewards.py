import asyncio
import json
import threading
from dataclasses import replace

import pytest

import rlkit
from rlkit.rewards.scoring import Scorer
from tests.support import build, episodes

MEETING = {}


@rlkit.reward("given")
def given(trace, *, value=None):
    if value == "raise":
        raise KeyError("oops")
    return value


@rlkit.reward("tokens")
async def tokens(trace):
    return trace.length


@rlkit.reward("meets")
def meets(trace):
    MEETING["barrier"].wait(timeout=30)
    return 1


@rlkit.reward("meets_async")
async def meets_async(trace):
    await asyncio.to_thread(MEETING["barrier"].wait, 30)
    return 1


def score(traces, *overrides, context=None, warnings=None):
    scorer = Scorer(build.settings(*overrides).task, build.LIMITS, ([] if warnings is None else warnings).append)
    build.wait(build.scored(scorer, traces, context))
    return traces


def fresh(text="", answer="4", prompt="", **task):
    trace = build.trace(float("nan"), text=text, answer=answer)
    trace.task, trace.prompt = replace(trace.task, place="data.jsonl, line 7", **task), prompt
    trace.messages = [*trace.task.messages, {"role": "assistant", "content": text}]
    return trace


def scored(*overrides, step=1):
    return score([fresh()], *overrides, context=build.context(step))[0]


@pytest.mark.parametrize(
    ("reward", "text", "answer", "expected"),
    [
        ("math", r"\boxed{4.0}", "4", 1),
        ("math", r"\boxed{2+2}", "4", 0),
        ("math", "4", "4", 0),
        ("exact", " Paris. ", "Paris", 1),
        ("exact", "<think>Rome</think>I say\nAnswer: Paris", "Paris", 1),
        ("exact", "paris", "Paris", 0),
        ("exact", "25", "025", 0),
        ("{exact:{ignore_case:true}}", "paris", "Paris", 1),
        ("{regex:{pattern:'^Yes'}}", "Yes, 5", "4", 1),
        ("{regex:{pattern:'^Yes'}}", "<think>Yes", "4", 0),
        ("{regex:{pattern:'is ([0-9]+)'}}", "is 5, no, is 4", "4", 1),
        ("{regex:{pattern:'is ([0-9]+)'}}", "is 4, no, is 5", "4", 0),
        ("format", "Answer: 9", "4", 1),
        ("format", "9", "4", 0),
        ("{format:{think:true}}", "Answer: 9", "4", 0),
        ("{format:{think:true}}", "<think>a</think>Answer: 9", "4", 1),
        ("length", "", "4", -2 / 300),
        ("{length:{target:32}}", "", "4", -0.1),
    ],
)
def test_built_in_rewards(reward, text, answer, expected):
    assert score([fresh(text, answer)], f"task.rewards={reward}")[0].reward == pytest.approx(expected)


@pytest.mark.parametrize("reward", ["choice", "math"])
def test_a_choice_is_made_by_letter_or_by_text(reward):
    right = ["B", "(b)", "Answer: B.", "**B) blue**", r"\boxed{\text{B}}", "Blue.", "Answer: blue", "Option B"]
    right += [r"\boxed{\textbf{(B)}\ blue}", "Answer: **B** (blue)", "Answer: B because it is", "A: red\nAnswer: B"]
    wrong = ["A", "C", "B) red", "Answer: A or B", "red or blue", "Because", ""]
    traces = score([fresh(text, "blue", options=("red", "blue")) for text in right + wrong], f"task.rewards={reward}")
    assert [trace.response for trace in traces if trace.reward] == right


def test_a_thinking_block_that_the_template_opened_must_be_closed():
    traces = [fresh(text, prompt="assistant\n<think>\n") for text in (r"\boxed{4}", r"so</think>\boxed{4}")]
    assert [trace.reward for trace in score(traces, "task.rewards=math")] == [0, 1]


def test_a_comparison_that_never_ends_is_wrong_and_counted():
    traces = score(
        [fresh(r"\boxed{9^{9^{9^9}}+1}", r"\sqrt{2}"), fresh("#### 4")],
        "task.rewards={math:{seconds:0.5}}",
        context=(c := build.context()),
    )
    assert [trace.reward for trace in traces] == [0, 1] and c.metrics["verifier/timeout_fraction"] == 0.5


def test_rewards_combine_by_weight_and_the_first_says_what_is_correct():
    trace = scored("task.rewards={given:{value:1,weight:3},tokens:{weight:-0.5}}")
    assert (trace.scores, trace.reward, trace.correctness) == ({"given": 1, "tokens": 2}, 2, 1)
    assert scored("task.rewards=[given,tokens]", "task.correct=tokens").correctness == 2


def test_a_weight_may_be_a_schedule():
    slot = "task.rewards={tokens:{weight:{stages:[[0,1],[0.3,0.25]]}}}"
    assert [scored(slot, step=step).reward for step in (3, 4)] == [2, 0.5]


def test_none_does_not_apply():
    assert not scored("task.rewards=given").scored
    assert scored("task.rewards=[given,tokens]").reward == 2


@pytest.mark.parametrize("value", ["nan", "inf", "good", "[1]", "raise"])
def test_a_failure_names_the_reward_and_the_row_or_is_counted_and_never_a_0(value):
    slot = f"task.rewards={{given:{{value:{value}}},tokens:{{}}}}"
    with pytest.raises(rlkit.RunError, match=r"data.jsonl, line 7, the reward 'given' (must return|raised KeyError)"):
        scored(slot)
    context, warnings = build.context(), []
    traces = score([fresh(), fresh()], slot, "task.on_reward_error=count", context=context, warnings=warnings)
    assert not any(trace.scored for trace in traces) and len(warnings) == 1
    assert (context.metrics["score/given/error_fraction"], context.metrics["score/tokens/error_fraction"]) == (1, 0)


def test_slow_and_async_rewards_run_concurrently():
    """Nothing returns until all three plain calls and all three async ones are under way."""
    MEETING.update(barrier=threading.Barrier(6))
    assert [trace.reward for trace in score([fresh(), fresh(), fresh()], "task.rewards=[meets,meets_async]")] == [2] * 3


FOREIGN = """
import signal, threading

MEETING = threading.Barrier(2)

def trl_style(completions, level, solution, prompts, bonus=0, **kwargs):
    assert len(completions) == len(level) == len(prompts) == len(kwargs["completion_ids"])
    kwargs["log_metric"]("calls", 1)
    texts = [c[0]["content"] if isinstance(prompts[0], list) else c for c in completions]
    return [None if not text else n + bonus if text in gold else 0 for text, n, gold in zip(texts, level, solution)]

async def narrow(completions):
    return [len(completion) for completion in completions]

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    try:
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)  # as math-verify's time limit does, which a thread may not
    except Exception:
        return 0.0
    return {"score": float([solution_str] == ground_truth) * extra_info["n"], "acc": data_source == "d", "pred": "x"}

def waits(completions):
    MEETING.wait(timeout=30)
    return [1] * len(completions)

def batch(data_sources, solution_strs, ground_truths, extra_infos, **kwargs):
    return [{"score": float(text == gold), "size": len(text)} for text, gold in zip(solution_strs, ground_truths)]

def reward_func(queries, prompts, labels, **kwargs):
    import torch
    rewards = torch.tensor([float(q.removeprefix(p) == label) for q, p, label in zip(queries, prompts, labels)])
    return {"rewards": rewards, "scores": rewards, "extra_logs": {"size": rewards * 0 + 1}}

def plain_openrlhf(queries, prompts, labels):
    return reward_func(queries, prompts, labels)["rewards"]

def native(trace, *, scale: int = 1):
    return scale * len(trace.response)
"""


@pytest.fixture
def foreign(tmp_path):
    (path := tmp_path / "my rewards.py").write_text(FOREIGN)
    return path


@pytest.mark.parametrize("prompt", ["q", [{"role": "user", "content": "q"}]])
def test_a_trl_function_works_unchanged(foreign, prompt):
    row, context = {"prompt": prompt, "solution": "so #### 4", "level": 3}, build.context()
    traces = score(
        [fresh(text, row=row) for text in ("so", "no", "")], f"task.rewards={foreign}:trl_style", context=context
    )
    assert [trace.scores for trace in traces] == [{"trl_style": 3}, {"trl_style": 0}, {"trl_style": None}]
    assert context.metrics["trl_style/calls"] == 1
    named = [
        f"task.rewards.mine.function={foreign}:trl_style",
        "task.rewards.mine.bonus=2",
        "task.rewards.mine.weight=2",
    ]
    assert score([fresh("so", row=row)], "task.rewards=[]", *named)[0].reward == 10


def test_a_trl_function_gets_only_what_it_declares(foreign):
    assert score([fresh("abc", row={"prompt": "q"})], f"task.rewards=[{foreign}:narrow]")[0].reward == 3


def test_slow_trl_functions_run_concurrently(foreign):
    both = [f"task.rewards.{name}.function={foreign}:waits" for name in "ab"]
    assert score([fresh()], "task.rewards=[]", *both)[0].reward == 2


def test_a_column_that_a_trl_function_needs_is_checked_with_the_data(foreign):
    scorer = Scorer(build.settings(f"task.rewards={foreign}:trl_style").task, build.LIMITS, print)
    assert "without the column 'solution'" in scorer.gold_problem(fresh(row={"prompt": "q", "level": 1}).task)
    assert scorer.gold_problem(fresh(row={"prompt": "q", "Level": 1, "Solution": "4"}).task) is None


def test_a_verl_function_works_unchanged(foreign):
    info, context = (
        {"data_source": "d", "reward_model": {"ground_truth": ["4"]}, "extra_info": {"n": 2}},
        build.context(),
    )
    traces = score([fresh(text, info=info) for text in "45"], f"task.rewards={foreign}", context=context)
    assert [trace.scores for trace in traces] == [{"compute_score": 2}, {"compute_score": 0}]
    assert context.metrics["compute_score/acc"] == 1


def test_a_function_of_a_trace_works_by_path_too(foreign):
    overrides = ["task.rewards=[]", f"task.rewards.a.function={foreign}:native", "task.rewards.a.scale=2"]
    assert score([fresh("abc")], *overrides)[0].reward == 6
    with pytest.raises(rlkit.ConfigError, match=r"has no 'nativ'. Did you mean 'native'"):
        scored(f"task.rewards={foreign}:nativ")


@pytest.mark.parametrize("name", ["batch", "reward_func", "plain_openrlhf"])
def test_verls_batch_form_and_openrlhfs_work_unchanged(foreign, name):
    context = build.context()
    traces = score([fresh(text, prompt="u:4?") for text in "45"], f"task.rewards={foreign}:{name}", context=context)
    assert [trace.reward for trace in traces] == [1, 0]
    assert context.metrics.get(f"{name}/size") == (None if name == "plain_openrlhf" else 1)


SEEN = []


def records(completions):
    SEEN[:] = completions
    return [1] * len(completions)


def test_a_trl_function_gets_the_tool_calls_and_their_results():
    tokenizer = episodes.qwen_tokenizer()
    call = {"name": "calculator", "arguments": {"expression": "6*7"}}
    sampler = episodes.Scripted(tokenizer, [f"Wait.<tool_call>{json.dumps(call)}</tool_call>", "42"], "<|im_end|>")
    episodes.play(sampler, tokenizer, "task.tools=calculator", f"task.rewards={__name__}:records")
    assert SEEN[0] == [
        {"role": "assistant", "content": "Wait.", "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "name": "calculator", "content": "42"},
        {"role": "assistant", "content": "42"},
    ]

"""Outside agents, on the real `openai` client, through the endpoint."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import psutil
import pytest
import torch

import rlkit
from tests.envs.test_formats import FAMILIES, scripted
from tests.support import agents, naive, runs
from tests.support.episodes import Scripted, play, qwen_tokenizer
from tests.support.models import tiny

QUESTION = [{"role": "user", "content": "q"}]
STATE = {}


def solve(task, endpoint):
    STATE["endpoint"] = endpoint
    with agents.client_of(endpoint) as client:

        def ask(messages=QUESTION, **options):
            return client.chat.completions.create(model="any", messages=messages, **options).choices[0]

        return STATE["agent"](ask)


def played(agent, *overrides, replies=("one", "two", "three"), sampler=Scripted, **options):
    STATE["agent"], tokenizer = agent, qwen_tokenizer("qwen2_5")
    STATE["sampler"] = sampler(tokenizer, replies, "<|im_end|>")
    environment = f"task.environment={{agent:{{function:'{__name__}:solve'}}}}"
    (group,) = play(STATE["sampler"], tokenizer, environment, *overrides, **options)
    STATE["trained"] = [tokenizer.decode(branch.tokens[branch.mask]) for branch in group[0].branches]
    return group[0]


def after(choice, text="More."):
    return [
        *QUESTION,
        {"role": "assistant", "content": f" {choice.message.content}\n"},
        {"role": "user", "content": text},
    ]


def test_an_unchanged_history_extends_its_branch_and_any_other_opens_one():
    def agent(ask):
        history = after(ask())
        ask([{"role": "developer", "content": [{"type": "text", "text": "Sum up."}]}, *history])
        return ask(history).message.content

    trace = played(agent)
    assert STATE["trained"] == ["one<|im_end|>three<|im_end|>", "two<|im_end|>"]
    assert (trace.response, trace.info, trace.turns, trace.stop) == ("three", {"result": "three"}, 3, "done")
    assert [message["content"] for message in trace.messages] == ["q", "one", "More.", "three"]


def test_max_tokens_and_stop_end_a_reply_and_not_the_episode():
    def agent(ask):
        first = ask(max_tokens=2, temperature=0, seed=1, n=1, frequency_penalty=0, logprobs=False)
        second = ask(after(first), stop=["never", "wo"])
        return [(each.message.content, each.finish_reason) for each in (first, second)]

    trace = played(agent, replies=["one", "two more"])
    assert trace.info["result"] == [("on", "length"), ("t", "stop")] and trace.stop == "done"
    assert STATE["trained"] == ["ontwo"] and trace.response == "t"


def test_parallel_calls_and_their_results_stay_in_one_branch():
    def agent(ask):
        message = ask(tools=agents.TOOLS).message
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": str(n)} for n, call in enumerate(message.tool_calls)
        ]
        ask([*QUESTION, message, *results[::-1]], tools=agents.TOOLS)
        return message.content, len(results)

    call = '<tool_call>{"name":"calculator","arguments":{"expression":"1","exact":false}}</tool_call>'
    trace = played(agent, replies=[call * 2, "done"])
    assert trace.info["result"] == (None, 2) and STATE["trained"] == [f"{call * 2}<|im_end|>done<|im_end|>"]
    assert [message["content"] for message in trace.messages[2:4]] == ["0", "1"]


@pytest.mark.parametrize(
    ("options", "code", "named"),
    [
        ({"n": 2}, "unsupported_parameter", "n"),
        ({"presence_penalty": 0.5}, "unsupported_parameter", "presence_penalty"),
        ({"response_format": {"type": "json_object"}}, "unsupported_parameter", "response_format"),
        ({"tools": agents.TOOLS, "tool_choice": "required"}, "invalid_request", "tool_choice"),
        ({"messages": []}, "invalid_request", "messages"),
        ({"messages": [{"role": "user", "content": "x" * 50_000}]}, "context_length_exceeded", "messages"),
        ({"messages": [{"role": "user", "content": "x" * (17 << 20)}]}, "request_too_large", None),
    ],
)
def test_a_refusal_names_its_cause_and_the_agent_may_go_on(options, code, named):
    def agent(ask):
        with pytest.raises(openai.APIStatusError) as refused:
            ask(**options)
        ask()
        return refused.value.code, refused.value.param

    trace = played(agent)
    assert (trace.info["result"], trace.turns, trace.stop) == ((code, named), 1, "done")


def test_only_the_refusal_itself_turns_a_crash_into_the_length_limit():
    def agent(ask):
        ask()
        try:
            ask([{"role": "user", "content": "x" * 50_000}])
        except caught:
            return 1 / 0

    caught = KeyError
    assert (played(agent).stop, STATE["trained"]) == ("length", ["one<|im_end|>"])
    caught = openai.BadRequestError
    with pytest.raises(rlkit.RunError, match="ZeroDivisionError"):
        played(agent)


def test_of_two_replies_that_say_the_same_the_one_that_comes_back_is_extended():
    def agent(ask):
        first, _ = ask().message, ask()
        ask([*QUESTION, first, {"role": "user", "content": "More."}])
        ask([{"role": "user", "content": "Sum up: </tool_response>"}])

    trace = played(agent, replies=["<think>A</think>x", "<think>B</think>x", "y", "z"])
    assert STATE["trained"][:2] == ["<think>A</think>x<|im_end|>y<|im_end|>", "<think>B</think>x<|im_end|>"]
    assert qwen_tokenizer().convert_tokens_to_ids("</tool_response>") not in trace.branches[2].tokens


@pytest.mark.parametrize(
    ("limit", "stop", "tokens"), [("max_turns=3", "turns", 12), ("max_response_tokens=6", "length", 6)]
)
def test_parallel_requests_share_the_limits(limit, stop, tokens):
    class Slow(Scripted):
        async def generate(self, requests, sampling):
            await asyncio.sleep(0.3)
            return await super().generate(requests, sampling)

    def agent(ask):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: ask(), range(4)))

    trace = played(agent, f"rollout.{limit}", replies=["one"], sampler=Slow)
    assert (trace.stop, sum(branch.mask.sum() for branch in trace.branches), trace.info) == (
        stop,
        tokens,
        {"result": None},
    )


@pytest.mark.parametrize(
    ("form", "call"),
    [
        ("plain", "calculator(...)"),
        ("auto", '<tool_call>{"name":"calculator","arguments":{"a":"\\ud83d"}}</tool_call>'),
    ],
)
def test_a_call_that_json_cannot_hold_stays_text(form, call):
    trace = played(lambda ask: ask(tools=agents.TOOLS).message, f"task.tool_format={form}", replies=[call])
    assert (trace.info["result"].content, trace.info["result"].tool_calls) == (call, None)


def test_a_retry_is_sampled_once_and_a_repeated_question_twice():
    class Late(Scripted):
        async def generate(self, requests, sampling):
            await asyncio.sleep(0 if self.batches else 1)
            return await super().generate(requests, sampling)

    trace = played(lambda ask: [ask(timeout=limit).message.content for limit in (0.7, 30)], sampler=Late)
    assert trace.info["result"] == ["one", "two"] and trace.turns == 2


def test_each_episode_has_a_key_of_its_own_that_dies_with_it():
    def status(key):
        url = f"{STATE['endpoint'].base_url}/models"
        return httpx.get(url, headers={"Authorization": f"Bearer {key}"}).status_code

    keys = set()

    def agent(ask):
        keys.add(key := STATE["endpoint"].api_key)
        return status(key), status("wrong"), ask().message.content

    assert [played(agent).info["result"] for _ in range(2)] == [(200, 401, "one")] * 2
    assert [status(key) for key in keys] == [401, 401] and STATE["endpoint"].base_url.startswith("http://127.0.0.1:")


def test_the_limits_are_for_all_of_an_episodes_requests():
    def endless(ask):
        while True:
            ask()

    assert (played(endless, "rollout.max_turns=2").stop, len(STATE["trained"])) == ("turns", 2)
    assert (played(endless, "rollout.max_response_tokens=6").stop, STATE["trained"]) == (
        "length",
        ["one<|im_end|>", "tw"],
    )


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("cat", "got no reply from the endpoint"),
        ("echo $OPENAI_API_KEY broke >&2; exit 3", r"status 3: \[key\] broke"),
        ("sleep 1000 & echo $! > child; wait", "more than 0.5 seconds"),
    ],
)
def test_a_command_that_fails_is_an_error_and_leaves_no_process(command, said, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tokenizer, timeout = qwen_tokenizer(), 0.5 if "sleep" in command else 60
    environment = f"task.environment={{agent:{{command:'{command}',timeout:{timeout}}}}}"
    with pytest.raises(rlkit.RunError, match=f"{said}.*on_environment_error"):
        play(Scripted(tokenizer, ["x"]), tokenizer, environment)
    assert not runs.survivors([each for each in runs.working_in(tmp_path) if each != psutil.Process()])


def test_an_agent_on_a_public_framework_calls_its_tool():
    call, _, reply = FAMILIES["llama3_2"]
    sampler, tokenizer = scripted("llama3_2", call, reply, reply)
    ((trace,),) = play(
        sampler, tokenizer, "task.environment={agent:{function:'tests.support.agents:on_the_agents_sdk'}}"
    )
    assert trace.info["result"] == "It is 42." and trace.messages[3] == {"role": "tool", "content": "42"}
    assert trace.branches[0].tokens[trace.branches[0].mask].tolist() == sampler.replies[0] + sampler.replies[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "agent",
    [
        {"command": f"{sys.executable} {agents.__file__}"},
        {"command": f"{sys.executable} {agents.__file__} --stream"},
        {"function": "tests.support.agents:on_the_agents_sdk"},
    ],
)
def test_an_agent_trains_with_the_naive_gradient(agent, job, toy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    overrides = ["trainer.steps=1", "trainer.prompts_per_step=1", "rollout.group_size=4", "log.tokens=true"]
    overrides += ["algorithm=grpo", "algorithm.aggregator=token_mean", "trainer.minibatches=1", "task.eval=null"]
    overrides += [f"task.environment.agent.{key}='{value}'" for key, value in agent.items()]
    rlkit.train([*job, "task.environment=agent", "rollout.max_response_tokens=200", *overrides])
    (metrics,), rows = runs.lines(tmp_path / "run/metrics.jsonl"), runs.rollouts(tmp_path / "run", 1)
    assert metrics["sampler/logprob_gap"] < 1e-4 and metrics["episode/turns_mean"] > 1
    model, total, count = tiny.load(toy), 0, 0
    for row, advantage in zip(rows, naive.advantages([row["reward"] for row in rows]), strict=True):
        for branch in row["branches"]:
            (logprobs,) = naive.logprobs(model, [naive.Row(branch["tokens"][:1], branch["tokens"][1:])])
            total, count = (
                total - advantage * logprobs @ torch.tensor(branch["mask"][1:]).to(logprobs),
                count + sum(branch["mask"]),
            )
    (total / count).backward()
    assert (
        0
        < metrics["grad_norm"]
        == pytest.approx(torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item(), rel=1e-3)
    )

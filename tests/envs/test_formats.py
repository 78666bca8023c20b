"""Each family's own way to call a tool, under its real chat template."""

import re

import pytest

import rlkit
from rlkit.envs.formats import read
from tests.support.episodes import Scripted, play, real_template
from tests.support.models import tiny

XML = "<tool_call>\n<function=calculator>\n<parameter=expression>\n6*7\n</parameter>\n</function>\n</tool_call>"
HARMONY = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>"
LLAMA = '{"name":"calculator","parameters":{"expression":"6*7"}}'
GEMMA = '<|channel>thought\nHm.<channel|><|tool_call>call:calculator{expression:<|"|>6*7<|"|>}<tool_call|>'
AFTER_QWENS = "\n<|im_start|>user\n<tool_response>\n42\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
AFTER_LLAMAS = (
    '<|start_header_id|>ipython<|end_header_id|>\n\n"42"<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n'
)
# A call, in other spacing than the template's own; what then comes before the next reply; and that reply.
FAMILIES = {
    "qwen3": (
        '<think>Hm.</think><tool_call>{"name":"calculator","arguments":{"expression":"6*7"}}</tool_call><|im_end|>',
        AFTER_QWENS,
        "It is 42.<|im_end|>",
    ),
    "qwen3_5_think": (f"Hm.</think>{XML}<|im_end|>", f"{AFTER_QWENS}<think>\n", "Hm.</think>It is 42.<|im_end|>"),
    "qwen3_5_nothink": (f"So:{XML}<|im_end|>", f"{AFTER_QWENS}<think>\n\n</think>\n\n", "It is 42.<|im_end|>"),
    "gptoss": (
        HARMONY + 'commentary to=functions.calculator <|constrain|>json<|message|>{"expression":"6*7"}<|call|>',
        '<|start|>functions.calculator to=assistant<|channel|>commentary<|message|>"42"<|end|><|start|>assistant',
        f"{HARMONY}final<|message|>It is 42.<|return|>",
    ),
    "gemma4": (
        f"{GEMMA}<|tool_response>",
        'response:calculator{value:<|"|>42<|"|>}<tool_response|>',
        "It is 42.<turn|>",
    ),
    "llama3_1": (f"<|python_tag|>{LLAMA}<|eom_id|>", AFTER_LLAMAS, "It is 42.<|eot_id|>"),
    "llama3_2": (f"{LLAMA}<|eot_id|>", AFTER_LLAMAS, "It is 42.<|eot_id|>"),
    "gemma": (
        "calculator(6*7)<end_of_turn>",
        "\n<start_of_turn>user\n42<end_of_turn>\n<start_of_turn>model\n",
        "It is 42.<end_of_turn>",
    ),
}
AGENT = "task.environment={agent:{function:'tests.support.agents:with_calculator'}}"


def scripted(family, *replies):
    template = real_template(family)
    tokenizer = tiny.make_tokenizer(template=template)
    special = re.findall(r'<\|[\w"]+\|?>|<\w+\|>|<\w+_of_turn>', template + "".join(replies))
    tokenizer.add_tokens(sorted(set(special)), special_tokens=True)
    return Scripted(tokenizer, [tokenizer.encode(each, add_special_tokens=False) for each in replies]), tokenizer


@pytest.mark.parametrize("player", ["task.tools=calculator", AGENT])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_its_result_and_a_reply_make_one_branch(family, player):
    call, between, reply = FAMILIES[family]
    sampler, tokenizer = scripted(family, call, call, reply)
    ((trace,),) = play(sampler, tokenizer, player, "rollout.max_observation_tokens=4000")
    (branch,) = trace.branches
    opening = tokenizer.decode(sampler.batches[0][0].prompt)
    assert "Works out" in opening and tokenizer.decode(branch.tokens) == opening + (call + between) * 2 + reply
    assert branch.tokens[branch.mask].tolist() == sum(sampler.replies, [])  # noqa: RUF017
    assert tokenizer.decode(branch.tokens[branch.observed]) == "4242" and trace.stop == "done"
    assert [*trace.tool_calls.values()] == [[("calculator", {"expression": "6*7"})]] * 2
    assert trace.info.get("result", "It is 42.") == "It is 42."


@rlkit.environment("asks_again")
async def asks_again(task, chat):
    await chat.reply()
    await chat.call_tools()
    await chat.reply()
    chat.add("user", "Sure?")
    await chat.reply()


@pytest.mark.parametrize("family", ["qwen3_5_think", "gptoss", "gemma4", "llama3_2"])
def test_after_a_new_question_the_template_writes_the_history_itself(family):
    call, _, reply = FAMILIES[family]
    sampler, tokenizer = scripted(family, call, reply, reply)
    play(sampler, tokenizer, "task.tools=calculator", "task.environment=asks_again")
    history = tokenizer.decode(sampler.batches[2][0].prompt).rpartition("Works out")[2]
    assert re.search(r"calculator.*6\*7.*42.*It is 42\..*Sure\?", history, re.DOTALL)
    assert "Hm." not in history or family == "gemma4"


def test_gemma_names_each_result_after_its_own_call():
    calls = f"{GEMMA}<|tool_call>call:absent{{}}<tool_call|><|tool_response>"
    sampler, tokenizer = scripted("gemma4", calls, FAMILIES["gemma4"][2])
    play(sampler, tokenizer, "task.tools=calculator")
    assert re.findall(r"response:(\w+)", tokenizer.decode(sampler.batches[1][0].prompt)) == ["calculator", "absent"]


def test_another_familys_tags_stay_in_the_history():
    sampler, tokenizer = scripted("llama3_2", "<think>Hm.</think>42<|eot_id|>")
    ((trace,),) = play(sampler, tokenizer, "task.environment=asks_again")
    assert len(trace.branches) == 1


def test_arguments_take_their_schemas_types_and_what_is_no_call_stays_text():
    properties = {"n": {"type": "integer"}, "text": {"type": "string"}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"properties": properties}}}]
    call = (
        "<tool_call><function=f><parameter=n>\n1\n</parameter><parameter=text>\n 1\n</parameter></function></tool_call>"
    )
    assert read("qwen_xml", f"<think>{call}</think>So.{call}", tools) == (call, "So.", [("f", {"n": 1, "text": " 1"})])
    assert read("qwen_xml", "<tool_call><function=f></function></tool_call>", tools).calls == [("f", {})]
    assert read("qwen_xml", "<tool_call>f", tools).calls == ["the call cannot be read"]
    assert read("harmony", "<|channel|>final<|message|>Say to=functions.f", tools) == ("", "Say to=functions.f", [])
    assert read("llama", '{"answer": 1}', tools) == ("", '{"answer": 1}', [])

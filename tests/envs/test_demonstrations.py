"""A data set's reply has the tokens that the model would have sampled, under the real templates."""

import re

import pytest

import rlkit
from rlkit.data.replies import RepliedTask
from rlkit.data.templating.rendering import Renderer
from rlkit.envs.demonstrations import Demonstrator
from tests.support import episodes
from tests.support.models import tiny
from tests.support.supervised import assistant, user

STOPS = ["</s>", "<|im_end|>", "<|return|>", "<|call|>", "<|eot_id|>", "<turn|>", "<|observation|>"]
BAR = "\uff5c"
DEEPSEEK_END = f"<{BAR}end\u2581of\u2581sentence{BAR}>"
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer", "description": "A number"}}, "required": ["a"]}
TOOL = {"type": "function", "function": {"name": "add", "description": "Adds", "parameters": PARAMETERS}}


def tokenizer_of(template):
    """Bytes, with a special token for each mark that the template writes."""
    text = episodes.real_template(template)
    tokenizer = tiny.make_tokenizer(template=text)
    tokenizer.add_tokens(sorted(set(re.findall(rf"<[|{BAR}][\w\u2581]+[|{BAR}]?>|<\w+\|>", text))), special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer


def traced(tokenizer, prompt, reply, *, whole=True, tools=(), stops=STOPS, raw=False, info=None, **template_kwargs):
    vocabulary, renderer = tokenizer.get_vocab(), Renderer(tokenizer, template_kwargs, raw=raw)
    task = RepliedTask(prompt, "", info or {}, tools=tools, place="row 1", replies=(reply,), is_whole_chat=whole)
    stop_ids = frozenset(vocabulary[token] for token in stops if token in vocabulary)
    (trace,) = Demonstrator(renderer, stop_ids).traces(renderer.prompt(task))
    return trace


def trained(tokenizer, *arguments, **keywords):
    return [tokenizer.decode(b.tokens[b.mask]) for b in traced(tokenizer, *arguments, **keywords).branches]


@pytest.mark.parametrize(("template", "branches"), [("qwen2_5", 1), ("qwen3", 3), ("qwen3_6", 3)])
def test_a_chat_has_the_branches_of_the_episode_in_which_the_model_says_the_same(template, branches):
    tokenizer = episodes.qwen_tokenizer(template)
    opening = "" if template == "qwen3_6" else "<think>\n"  # that one's prompt ends with it
    said = [f"{opening}Hm {n}.\n</think>\n\nReply {n} ab" for n in range(3)]
    sampler = episodes.Scripted(tokenizer, said, "<|im_end|>")
    ((episode,),) = episodes.play(sampler, tokenizer, "task.environment={interview:{role:user}}")
    assert episode.turns == 3 and len(episode.branches) == branches
    trace = traced(tokenizer, episode.messages[:-1], episode.messages[-1:])
    for field in ("tokens", "mask"):
        assert [getattr(b, field).tolist() for b in trace.branches] == [
            getattr(b, field).tolist() for b in episode.branches
        ]


@pytest.mark.parametrize(
    ("template", "stop", "expected"),
    [
        ("qwen3", "<|im_end|>", "<think>\nR\n</think>\n\nA"),
        ("qwen3_8", "<|im_end|>", "R\n</think>\n\nA"),
        ("deepseek_r1_distill", DEEPSEEK_END, "R\n</think>\n\nA"),
        ("glm4_7", "<|user|>", "R</think>A"),
        (
            "gptoss",
            "<|return|>",
            "<|channel|>analysis<|message|>R<|end|><|start|>assistant<|channel|>final<|message|>A",
        ),
    ],
)
@pytest.mark.parametrize("reply", [assistant("A", reasoning_content="R"), assistant("<think>\nR\n</think>\n\nA")])
def test_reasoning_is_trained_on_in_the_models_own_form_from_where_the_prompt_ends(template, stop, expected, reply):
    tokenizer = tokenizer_of(template)
    (branch,) = traced(tokenizer, [user("Q")], [reply], stops=[stop]).branches
    prompt = tokenizer.apply_chat_template([user("Q")], add_generation_prompt=True)["input_ids"]
    assert branch.tokens[~branch.mask].tolist() == prompt
    assert tokenizer.decode(branch.tokens[len(prompt) :]) == expected + stop


@pytest.mark.parametrize(
    ("template", "call", "answer"),
    [
        ("qwen2_5", '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call><|im_end|>', "A<|im_end|>"),
        ("llama3_1", '{"name": "add", "parameters": {"a": 1}}<|eot_id|>', "A<|eot_id|>"),
        (
            "gptoss",
            ' to=functions.add<|channel|>commentary json<|message|>{"a": 1}<|call|>',
            "<|channel|>final<|message|>A<|return|>",
        ),
    ],
)
def test_a_tool_call_and_the_answer_are_trained_on_and_the_tools_result_is_not(template, call, answer):
    reply = [assistant("", tool_calls=[CALL]), {"role": "tool", "content": "RESULT"}, assistant("A")]
    assert trained(tokenizer_of(template), [user("Q")], reply, tools=(TOOL,)) == [call + answer]


def test_each_turn_around_a_tools_result_opens_as_the_model_would_open_it():
    reply = [assistant("", tool_calls=[CALL]), {"role": "tool", "content": "RESULT"}, assistant("A")]
    (said,) = trained(tokenizer_of("qwen3"), [user("Q")], reply, tools=(TOOL,))
    assert re.fullmatch(r"(<think>\n\n</think>\n\n(<tool_call>.*|A)<\|im_end\|>){2}", said, re.DOTALL)


def test_earlier_turns_are_left_out_of_a_completion_and_where_their_weight_is_0():
    tokenizer, prompt = tiny.make_tokenizer(), [user("Q"), assistant("B"), user("Q")]
    assert trained(tokenizer, prompt, [assistant("A")]) == ["B</s>A</s>"]
    assert trained(tokenizer, prompt, [assistant("A")], whole=False) == ["A</s>"]
    assert trained(tokenizer, [prompt[0], assistant("B", weight=0), prompt[2]], [assistant("A")]) == ["A</s>"]


def test_a_special_token_in_a_reply_stays_text_and_no_token_spans_the_prompts_end():
    tokenizer = tiny.make_tokenizer()
    (branch,) = traced(tokenizer, [user("Q")], [assistant("b</s>c")], opening="").branches
    assert branch.tokens[branch.mask].tolist().count(tiny.EOS) == 1 and branch.mask.sum() == len("b</s>c") + 1
    (branch,) = traced(tokenizer, [user("a")], [assistant("b")], raw=True).branches
    assert tokenizer.convert_ids_to_tokens(branch.tokens.tolist()) == ["<s>", "a", "b", "</s>"]
    assert trained(tokenizer, [user("a")], [assistant("b</s>\n")], raw=True) == ["b</s>"]
    assert trained(tokenizer, [user("a")], [assistant("b</s>\n")]) == ["b</s>"]


def test_a_row_may_turn_thinking_off_for_itself():
    tokenizer, info = tokenizer_of("qwen3"), {"chat_template_kwargs": {"enable_thinking": False}}
    assert trained(tokenizer, [user("Q")], [assistant("A")]) == ["<think>\n\n</think>\n\nA<|im_end|>"]
    assert trained(tokenizer, [user("Q")], [assistant("A")], info=info) == ["A<|im_end|>"]


@pytest.mark.parametrize(
    ("template", "reply", "keywords", "reason"),
    [
        ("qwen3", assistant("A", reasoning_content="R"), {"enable_thinking": False}, "enable_thinking=true"),
        ("llama3", assistant("A", reasoning_content="A"), {}, "leaves the reply's reasoning out"),
        ("llama3", assistant("", tool_calls=[CALL]), {}, "no chat template that shows them"),
        ("llama3", assistant("A"), {"stops": []}, "Set model.stop_tokens"),
        ("llama3", assistant("One. Two"), {"stops": ["."]}, "cuts the reply short"),
        ("llama3", assistant("A", weight=0), {}, "nothing to train on"),
        ("llama3", assistant("A</s>B"), {"raw": True}, "goes on after the stop token"),
    ],
)
def test_a_reply_that_the_model_could_not_sample_whole_is_refused(template, reply, keywords, reason):
    with pytest.raises(rlkit.ConfigError, match=f"row 1: .*{reason}"):
        traced(tokenizer_of(template), [user("Q")], [reply], **keywords)

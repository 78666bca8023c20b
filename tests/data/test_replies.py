"""Rows with replies, in the layouts that other trainers' users have."""

import json
from dataclasses import replace

import pytest

import rlkit
from rlkit.data.loading import keys_of, read, sources_of
from tests.support import build
from tests.support.supervised import assistant, user

Q, A, B = user("Q"), assistant("A"), assistant("B")
SYSTEM = {"role": "system", "content": "S"}


@pytest.fixture
def load(saved):
    def loaded(rows, replies=1, name="rows.jsonl", **keys):
        text = rows if isinstance(rows, str) else "".join(json.dumps(row) + "\n" for row in rows)
        usual = keys_of(sources_of(build.settings())[0])
        keys = {"replies": replies, "needs_replies": True, "needs_answer": False} | keys
        return read([str(saved(name, text))], replace(usual, **keys))

    return loaded


@pytest.mark.parametrize(
    ("row", "keys"),
    [
        ({"prompt": "Q", "completion": "A"}, {}),
        ({"prompt": [Q], "completion": [A]}, {}),
        ({"messages": [Q, A]}, {}),
        ({"messages": [Q, A, user("Thanks")]}, {}),
        ({"prompt": "Q", "prompt_id": "7", "messages": [Q, A]}, {}),
        ({"messages": [Q, A], "solution": "longer", "answer": "1"}, {}),
        ({"messages": json.dumps([Q, A])}, {}),
        ({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}, {}),
        ({"input": "Q", "output": "A"}, {}),
        ({"input": [Q], "output": [A]}, {}),
        ({"instruction": "Q", "input": "", "output": "A"}, {}),
        ({"question": "Q", "response": "A", "answer": "1"}, {}),
        ({"problem": "Q", "solution": "A", "answer": "1"}, {}),
        ({"question": "Q", "answer": "A"}, {}),
        ({"text": "Q", "category": "A"}, {"prompt_key": "text", "answer_key": "category"}),
        ({"prompt": "Q", "response": "B", "better": "A"}, {"completion_key": "better"}),
        ({"chosen": [Q, A], "rejected": [Q, B]}, {"completion_key": "chosen"}),
        ({"chat": [Q, A]}, {"prompt_key": "chat"}),
    ],
    ids=str,
)
def test_each_layout_gives_the_same_example(load, row, keys):
    (task,) = load([row], **keys)
    assert (task.messages, task.replies) == ([Q], ([A],))


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"prompt": [Q], "chosen": [A], "rejected": [B]},
        {"chosen": [Q, A], "rejected": [Q, B]},
        {"prompt": "Q", "chosen": [Q, A], "rejected": [Q, B], "messages": [Q, A]},
        {"question": "Q", "system": "", "chosen": "A", "rejected": "B"},
        {"conversations": [{"from": "human", "value": "Q"}], "chosen": {"from": "gpt", "value": "A"}, "rejected": B},
    ],
    ids=str,
)
def test_each_layout_gives_the_same_pair(load, row):
    (task,) = load([row], replies=2)
    assert (task.messages, task.replies) == ([Q], ([A], [B]))


def test_a_csv_with_a_title_and_semicolons_reads_like_a_clean_one(load):
    (task,) = load("\ufeffPairs, March\r\n\r\nPrompt;Chosen;Rejected\r\nQ;A;B\r\n", replies=2, name="pairs.csv")
    assert (task.messages, task.replies) == ([Q], ([A], [B]))


@pytest.mark.parametrize("reply", [" 0,5 ", '[{"value": 1}]', "So \\boxed{2}.\n#### 2", '{"role": "admin"}'])
def test_a_reply_stays_as_it_was_typed(load, reply):
    assert load([{"question": "Q", "answer": reply}])[0].replies == ([assistant(reply)],)


def test_only_a_whole_chat_has_its_earlier_turns_trained(load):
    (whole,), (completed,) = (
        load([{"messages": [SYSTEM, Q, B, Q, A]}]),
        load([{"prompt": [SYSTEM, Q, B, Q], "completion": "A"}]),
    )
    assert whole.messages == completed.messages == [SYSTEM, Q, B, Q] and whole.replies == completed.replies
    assert whole.is_whole_chat and not completed.is_whole_chat


def test_a_rejected_reply_may_be_empty_and_the_chats_of_a_pair_may_have_a_history(load):
    assert load([{"prompt": "Q", "chosen": "A", "rejected": ""}], replies=2)[0].replies == ([A], [assistant("")])
    (task,) = load([{"chosen": [Q, B, Q, A], "rejected": [Q, B, Q, B]}], replies=2)
    assert (task.messages, task.replies) == ([Q, B, Q], ([A], [B]))


def test_no_part_of_the_context_is_lost(load):
    assert load([{"prompt": [SYSTEM], "chosen": [Q, A], "rejected": [Q, B]}], replies=2)[0].messages == [SYSTEM, Q]
    assert load([{"instruction": "Q", "output": "A", "history": [["Q", "B"]]}])[0].messages == [Q, B, Q]
    call, result = {"name": "f", "arguments": '{"a": null}'}, {"role": "tool", "content": {"x": 1}}
    ((called, answered, _),) = load([{"messages": [Q, assistant(None, function_call=call), result, A]}])[0].replies
    assert called["tool_calls"][0]["function"]["arguments"] == {"a": None} and answered["content"] == '{"x": 1}'


def test_the_reply_is_the_gold_where_a_reward_needs_one_and_the_row_has_none(load):
    assert load([{"messages": [Q, assistant("So #### 7")]}], needs_answer=True)[0].answer == "7"
    assert load([{"messages": [Q, A], "answer": "8"}], needs_answer=True)[0].answer == "8"


@pytest.mark.parametrize(
    ("rows", "replies", "reason"),
    [
        ([{"prompt": "Q", "topic": "A"}], 1, r"no reply to train on among the columns \(prompt, topic\)"),
        ([{"text": "Once upon a time"}], 1, "Split it into 'prompt' and 'completion'"),
        ([{"prompt": [Q, B, Q], "chosen": [A], "rejected": [B]}], 1, "Use algorithm=dpo"),
        ([{"prompt": [Q, B, Q], "target_text": "A"}], 1, "found no reply"),
        ([{"prompt": [Q, B], "response": "A"}], 1, "there is also 'response'"),
        ([{"prompt": "Q", "completion": "A", "label": False}], 1, "not to be imitated"),
        (
            [{"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A", "weight": 0}]}],
            1,
            "weight of 0",
        ),
        ([{"prompt": "Q", "response": "A", "output": "B"}], 1, "could be in 'response' or 'output'"),
        ([{"prompt": "Q", "chosen": "A", "rejected": "B"}], 1, "Use algorithm=dpo"),
        ([{"chosen": [Q, A], "rejected": [Q, B]}], 1, "Use algorithm=dpo"),
        ([{"prompt": "Q", "completion": "A"}, {"prompt": "Q", "completion": " "}], 1, "line 2: 'completion' is empty"),
        ([{"messages": [Q, A]}, {"messages": [Q]}], 1, "line 2: the chat has no message of the assistant's"),
        ([{"messages": [Q, assistant("")]}], 1, "last message is empty"),
        ([{"messages": [SYSTEM, A]}], 1, "no user's message"),
        ([{"prompt": [Q, A], "completion": [B]}], 1, "ends with the assistant's message"),
        ([{"prompt": "Q", "completion": [Q, A]}, {"prompt": "Q", "completion": "\ud83d"}], 1, "must begin with"),
        ([{"prompt": "Q", "completion": "\ud83d"}], 1, "half of a surrogate pair"),
        ([{"question": "Q", "options": ["x", "y"], "answer": 1}], 1, "multiple choice is no reply"),
        ([{"prompt": "Q", "completion": "A"}], 2, "needs the columns 'chosen' and 'rejected'"),
        ([{"chosen": [Q, A], "rejected": [user("Other"), B]}], 2, "must be the same chat"),
        ([{"chosen": "Human: Q Assistant: A", "rejected": "Human: Q Assistant: B"}], 2, "no prompt beside them"),
    ],
)
def test_a_row_that_cannot_be_trained_on_is_refused_with_its_cause(load, rows, replies, reason):
    with pytest.raises(rlkit.ConfigError, match=reason):
        load(rows, replies)


def test_rows_with_no_reply_can_be_skipped_and_are_counted(load):
    table = load([{"prompt": "Q", "completion": reply} for reply in ("A", "", None)], skip_unreadable=True)
    assert len(table) == 1 and "2 of 3 rows were skipped" in table.notes[0]

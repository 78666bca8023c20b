"""What the columns of a row put into its task."""

import json

import datasets
import PIL.Image
import pytest

import rlkit
from rlkit.data.readers import sources
from tests.support.files import delimited, json_lines, pairs, parquet

WEATHER = {
    "type": "function",
    "function": {"name": "weather", "parameters": {"properties": {"city": {"type": "string"}}}},
}
TIME = {"type": "function", "function": {"name": "time", "parameters": {"properties": {"zone": {"type": "string"}}}}}


@pytest.fixture
def load(saved):
    return lambda *rows, **keys: rlkit.load_tasks(saved("a.jsonl", json_lines(rows)), **keys)


def said(task):
    return [(message["role"], message["content"]) for message in task.messages]


@pytest.mark.parametrize(
    ("row", "question"),
    [
        ({"Body": "Tom has 3 apples.", "Question": "How many has Tom?"}, "Tom has 3 apples.\n\nHow many has Tom?"),
        ({"question": "Who?", "context": "Ann ran."}, "Ann ran.\n\nWho?"),
        ({"question": "Who?", "passage": ["Ann ran.", "Bo sat."]}, "Ann ran.\n\nBo sat.\n\nWho?"),
        ({"question": "Ann ran. Who?", "context": "Ann ran."}, "Ann ran. Who?"),
        ({"question": "Who?", "context": None}, "Who?"),
        ({"instruction": "Add 1 and this.", "input": "1"}, "Add 1 and this.\n\n1"),
        ({"instruction": "Add 1 and 2.", "input": ""}, "Add 1 and 2."),
        ({"instruction": "Be exact.", "question": "1+2?"}, "Be exact.\n\n1+2?"),
        ({"question": "1+2?", "problem": "1+2?"}, "1+2?"),
        ({"prompt": [{"role": "user", "content": "Who?"}], "context": "Ann ran."}, "Who?"),
    ],
)
def test_what_goes_with_the_question_is_in_the_prompt(load, row, question):
    assert said(load(row | {"Answer": 3})[0]) == [("user", question)]


def test_twin_columns_that_differ_in_a_later_row_are_refused(load):
    with pytest.raises(rlkit.ConfigError, match=r"line 2: the prompt could be in 'question' or 'problem'"):
        load({"question": "a", "problem": "a", "answer": 1}, {"question": "b", "problem": "c", "answer": 1})


def test_a_system_column_is_the_system_message_unless_there_is_one(load):
    own = [{"role": "system", "content": "Mine."}, {"role": "user", "content": "q"}]
    tasks = load(*({"prompt": prompt, "system": "Be brief.", "answer": 1} for prompt in ("q", own)))
    assert [said(task) for task in tasks] == [[("system", text), ("user", "q")] for text in ("Be brief.", "Mine.")]


def test_the_user_may_name_the_context(load):
    row = {"question": "Who?", "context": "Ann ran.", "system": "Be brief.", "table": "Bo: 3", "answer": 1}
    assert said(load(row, context_keys=[])[0]) == [("user", "Who?")]
    assert said(load(row, context_keys=["table"])[0]) == [("user", "Bo: 3\n\nWho?")]
    assert load(row)[0].info["context"] == "Ann ran."
    with pytest.raises(rlkit.ConfigError, match=r"no column 'tabel', which task.context_keys names.*'table'"):
        load(row, context_keys=["tabel"])


def test_svamp_has_its_story(public_data):
    path = next((public_data / "svamp").iterdir())
    for (prompt, answer), row in zip(pairs(path), json.loads(path.read_bytes()), strict=True):
        assert (prompt, float(answer)) == (f"{row['Body'].strip()}\n\n{row['Question']}", row["Answer"])


def test_tools_are_read_from_json_parquet_and_csv(saved, load):
    rows = [{"prompt": "q", "answer": 1, "tools": [tool]} for tool in (WEATHER, TIME)]
    cells = delimited([("q", 1, json.dumps(row["tools"])) for row in rows], header=("prompt", "answer", "tools"))
    for tasks in (
        load(*rows),
        rlkit.load_tasks(saved("a.parquet", parquet(rows))),
        rlkit.load_tasks(saved("a.csv", cells)),
    ):
        assert [task.tools for task in tasks] == [(WEATHER,), (TIME,)]
        assert len(set(tasks.prompt_digests)) == 2
    assert load({"prompt": "q", "answer": 1, "tools": ["hammer"]})[0].tools == ()


def test_a_tool_call_needs_no_content_and_its_arguments_are_an_object(load):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    chat = [
        {"role": "user", "content": "q"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "9"},
    ]
    read = {**call, "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    assert load({"messages": chat, "answer": 9})[0].messages[1] == {
        "role": "assistant",
        "content": "",
        "tool_calls": [read],
    }


def test_sharegpt_messages(load):
    turns = [("system", "s"), ("human", "q"), ("gpt", "a"), ("human", "and?")]
    (task,) = load({"conversations": [{"from": who, "value": text} for who, text in turns], "answer": 1})
    assert said(task) == [("system", "s"), ("user", "q"), ("assistant", "a"), ("user", "and?")]


@pytest.mark.parametrize(
    "options",
    [
        {"A": "red", "B": "deep blue", "C": "green", "D": ""},
        {"option_a": "red", "option_b": "deep blue", "option_c": "green"},
        {"A)": "red", "B)": "deep blue", "C)": "green"},
        {"Choice 1": "red", "Choice 2": "deep blue", "Choice 3": "green"},
        {"options": ["A) red", "B) deep blue", "C) green"]},
        {"options": ["(a) red", "(b) deep blue", "(c) green"]},
        {"options": "A. red\nB. deep blue\nC. green"},
        {"options": "(A) red (B) deep blue (C) green"},
        {"options": "a ) red , b ) deep blue , c ) green"},
        {"options": "red|deep blue|green"},
        {"options": "red; deep blue; green"},
        {"options": "red, deep blue, green"},
        {"options": "['red' 'deep blue'\n 'green']"},
        {"options": '{"A": "red", "B": "deep blue", "C": "green"}'},
        {
            "choices": [
                {"label": label, "text": text} for label, text in zip("ABC", ["red", "deep blue", "green"], strict=True)
            ]
        },
    ],
)
@pytest.mark.parametrize("answer", ["B", "(b)", "deep blue", "B) deep blue", "Option B"])
def test_options_in_the_forms_that_people_keep_them(load, options, answer):
    (task,) = load({"question": "q", **options, "answer": answer})
    assert (task.options, task.answer) == (("red", "deep blue", "green"), "deep blue")


@pytest.mark.parametrize(
    ("header", "answer"), [("A,B,C,D", "B"), ("A,B,C,D", "1.0"), ("answer0,answer1,answer2,answer3", "1")]
)
def test_a_csv_has_a_column_for_each_option(saved, header, answer):
    path = saved("a.csv", f"question,{header},label\nq,Oslo,Rome,Bern,Riga,{answer}\n")
    (task,) = rlkit.load_tasks(path, choice_answers=None if answer == "B" else "index0")
    assert (task.options, task.answer) == (("Oslo", "Rome", "Bern", "Riga"), "Rome")


@pytest.mark.parametrize("answer", ["rome", "A,B", "Paris"])
def test_a_first_answer_that_names_no_option_does_not_hide_the_options(load, answer):
    with pytest.raises(rlkit.ConfigError, match=r"line 1: the answer .* is none of the options"):
        load({"question": "q", "A": "Oslo", "B": "Rome", "C": "Bern", "answer": answer})


def test_an_input_is_kept_although_the_first_row_has_none(load):
    tasks = load({"instruction": "Say 1.", "answer": 1}, {"instruction": "Add these.", "input": "4 and 5", "answer": 9})
    assert said(tasks[1]) == [("user", "Add these.\n\n4 and 5")]


def test_the_terms_of_a_sum_are_no_options(load):
    assert load({"question": "2+0?", "a": 2, "b": 0, "answer": 2})[0].options == ()


def test_a_row_may_number_its_own_options(load):
    rows = [
        {"question": "q", "choices": {"text": ["x", "y"], "label": [*own]}, "answerKey": own[1]} for own in ("AB", "12")
    ]
    assert [task.answer for task in load(*rows)] == ["y", "y"]


@pytest.mark.parametrize(
    ("answers", "expected"), [(["z", "x"], "zx"), (["A", "C"], "xz"), ([0, 1], "xy"), ([3, 1], "zx")]
)
def test_an_answer_names_an_option_in_the_one_way_that_fits_the_whole_file(load, answers, expected):
    tasks = load(*({"question": "q", "choices": [*"xyz"], "answer": answer} for answer in answers))
    assert "".join(task.answer for task in tasks) == expected


@pytest.mark.parametrize(
    ("choices", "answers", "readings"),
    [
        ("1234", [1, 3, 2], {"text": "132", "index0": "243", "index1": "132"}),
        ("xyz", [1, 2], {"index0": "yz", "index1": "xy"}),
        ("BA", ["A"], {"text": "A", "letter": "B"}),
    ],
)
def test_answers_that_fit_in_two_ways_are_refused_until_one_is_named(load, choices, answers, readings):
    rows = [{"question": "q", "choices": [*choices], "answer": answer} for answer in answers]
    with pytest.raises(rlkit.ConfigError, match=f"task.choice_answers to {' or '.join(readings)}"):
        load(*rows)
    tables = {name: load(*rows, choice_answers=name) for name in readings}
    assert {name: "".join(task.answer for task in table) for name, table in tables.items()} == readings
    assert len({table.fingerprint() for table in tables.values()}) == len(readings)


def test_readings_that_agree_need_no_choice(load):
    assert [task.answer for task in load(*({"question": "q", "choices": [*"123"], "answer": n} for n in (1, 3)))] == [
        *"13"
    ]


def test_an_answer_that_is_no_option_is_named(load):
    with pytest.raises(rlkit.ConfigError, match="line 2: the answer 'green' is none of the options"):
        load(*({"question": "q", "options": ["red", "blue"], "answer": answer} for answer in ("red", "green")))


def test_a_data_set_from_the_hub_may_read_only_its_own_images(load, tmp_path, monkeypatch):
    (downloads := tmp_path / "downloads").mkdir()
    for path in (tmp_path / "private.png", downloads / "own.png"):
        PIL.Image.new("RGB", (4, 4)).save(path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sources, "hub_problem", lambda *_: None)
    monkeypatch.setattr(datasets.config, "DOWNLOADED_DATASETS_PATH", downloads)

    def from_the_hub(image):
        rows = datasets.Dataset.from_list([{"prompt": "q", "answer": "1", "image": image}])
        monkeypatch.setattr(datasets, "load_dataset", lambda *_: {"train": rows})
        return rlkit.load_tasks("stranger/pictures")

    for path in (
        f"{tmp_path}/private.png",
        "private.png",
        f"file://{tmp_path}/private.png",
        f"{downloads}/../private.png",
    ):
        with pytest.raises(rlkit.ConfigError, match="a data set from the hub may not read"):
            from_the_hub(path)
        assert len(load({"prompt": "q", "answer": 1, "image": path})[0].images) == 1
    assert len(from_the_hub(str(downloads / "own.png"))[0].images) == 1

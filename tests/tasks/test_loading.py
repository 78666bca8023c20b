import csv
import gzip
import io
import json
import re
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rlkit
from rlkit.tasks.data import table
from rlkit.tasks.data.rows import MAX_ROW_CHARACTERS
from tests.support import runs

PAIRS = [('Café: "1,5"; or\n2?', "025"), ("Half of €1?", "1/2")]
ROWS = [{"prompt": prompt, "answer": answer} for prompt, answer in PAIRS]
USER = [{"role": "user", "content": "q"}]


def pairs(source, **keys):
    return [(task.messages[-1]["content"], task.answer) for task in rlkit.load_tasks(source, **keys)]


def delimited(rows, delimiter=",", header=("prompt", "answer"), **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n", **options).writerows([header, *rows])
    return text.getvalue()


def json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), data := io.BytesIO())
    return data.getvalue()


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


TEXTS = {
    "a.jsonl": json_lines(ROWS),
    "blank.jsonl": "\n" + json_lines(ROWS).replace("}\n", "}\n \n\n"),
    "array.jsonl": json.dumps(ROWS, ensure_ascii=False),
    "cased.jsonl": json_lines({" Prompt": prompt, "ANSWER": answer} for prompt, answer in PAIRS),
    "a.json": json.dumps(ROWS, ensure_ascii=False, indent=2),
    "lines.json": json_lines(ROWS),
    "no_suffix": json_lines(ROWS),
    "a.csv": delimited(PAIRS),
    "A.TSV": delimited(PAIRS, "\t"),
    "semicolons.csv": "sep=;\n" + delimited(PAIRS, ";"),
    "tabs.csv": delimited(PAIRS, "\t"),
    "quoted.csv": delimited(PAIRS, quoting=csv.QUOTE_ALL),
    "header.csv": delimited(PAIRS, header=(" Question ", "Ground Truth")),
    "titled.csv": "My prompts, final; v2\n,\n\n" + delimited([PAIRS[0], (), ("", ""), PAIRS[1]]),
    "trailing.csv": delimited([(*pair, "") for pair in PAIRS], header=("prompt", "answer", "")),
    "joined.csv": delimited(PAIRS[:1]) + delimited(PAIRS[1:]),
}


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_a_file_as_people_save_it_reads_as_a_clean_one(saved, name, encoding):
    for line_end in ("\n", "\r\n"):
        data = TEXTS[name].replace("\n", line_end).encode(encoding)
        assert pairs(saved(name, data)) == pairs(saved(f"{name}.gz", gzip.compress(data))) == PAIRS


def test_parquet(saved):
    assert (
        pairs(saved("a.parquet", parquet(ROWS))) == pairs(saved("a.parquet.gz", gzip.compress(parquet(ROWS)))) == PAIRS
    )


def test_what_is_passed_over_or_guessed_is_noted(saved):
    assert rlkit.load_tasks(saved("a.csv", TEXTS["a.csv"])).notes == []
    notes = rlkit.load_tasks(saved("a.csv", ("Title\n" + TEXTS["joined.csv"]).encode("cp1252"))).notes
    assert ["Windows-1252" in notes[0], "'Title'" in notes[1], "line 5 repeats the header" in notes[2]] == [True] * 3


text = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\r\0\ufeff"), max_size=30)
cells = st.lists(
    st.tuples(text.map(lambda t: f"Q{t}?"), st.from_regex(r"-?[0-9]{1,5}([./,][0-9]{1,3})?", fullmatch=True)),
    min_size=1,
    max_size=6,
)


@settings(derandomize=True, database=None, max_examples=300, deadline=None)
@given(cells, st.sampled_from([",", ";", "\t", "jsonl", "json"]), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_any_text_survives_a_round_trip(tmp_path_factory, rows, form, encoding):
    objects = [{"prompt": prompt, "answer": answer} for prompt, answer in rows]
    forms = {"jsonl": json_lines(objects), "json": json.dumps(objects, indent=1)}
    path = tmp_path_factory.getbasetemp() / ("property.json" if form in forms else "property.csv")
    path.write_bytes((forms.get(form) or delimited(rows, form)).encode(encoding))
    assert pairs(path) == rows


@settings(derandomize=True, database=None, max_examples=400, deadline=None)
@given(st.sampled_from(list(TEXTS)), st.integers(0, 150), st.integers(0, 9), st.binary(max_size=4))
def test_a_damaged_file_is_read_or_refused_by_name_and_never_crashes(tmp_path_factory, name, at, removed, inserted):
    data, path = TEXTS[name].encode(), tmp_path_factory.getbasetemp() / name
    path.write_bytes(data[:at] + inserted + data[at + removed :])
    try:
        assert all(prompt.strip() and answer for prompt, answer in pairs(path))
    except rlkit.ConfigError as error:
        assert name in str(error)


@pytest.mark.parametrize(
    ("row", "answer", "info"),
    [
        ({"prompt": USER, "reward_model": {"ground_truth": "7"}, "answer": "x"}, "7", {"reward_model", "answer"}),
        ({"input": "q", "label": 7, "datasource": "d"}, "7", {"datasource"}),
        ({"context_messages": USER, "answer": 7.0}, "7", set()),
        ({"prompt": USER, "question": "other", "solution": "$7$"}, "$7$", {"question"}),
        ({"question": "q", "answer": "3 + 4 = <<3+4=7>>7\n#### 7"}, "7", set()),
        ({"problem": "q", "solution": r"So $\boxed{\frac{1}{7}}$.", "level": 1}, r"\frac{1}{7}", {"level"}),
        ({"problem": "q", "solution": r"\boxed{8}", "answer": "7"}, "7", {"solution"}),
        (
            {"prompt": [{"role": "user", "content": [{"type": "text", "text": "q"}]}], "answer": 1e-7},
            "0.0000001",
            set(),
        ),
        ({"prompt": "q", "answer": 0}, "0", set()),
    ],
)
def test_known_layouts_need_no_options(saved, row, answer, info):
    for path in (saved("a.jsonl", json_lines([row])), saved("a.parquet", parquet([row]))):
        (task,) = rlkit.load_tasks(path)
        assert (task.messages, task.answer, task.info.keys()) == (USER, answer, info)


def test_quotes_in_a_tsv_that_quotes_nothing_are_text(saved):
    rows = [('"A rod is 5 long', "2"), ('"Hi" has how many letters?', "3"), ('A rod is 5"', "4")]
    for own in (rows, rows[::2]):
        assert pairs(saved("a.tsv", "question\tanswer\n" + "".join(f"{q}\t{a}\n" for q, a in own))) == own


def test_a_stray_quote_and_a_decimal_comma_are_noted(saved):
    notes = rlkit.load_tasks(saved("a.csv", 'prompt;answer\n"a;1\nb;2\nc";3\nd;0,5\n')).notes
    assert "line 2: a quoted cell runs to line 4" in notes[0] and "line 5: '0,5' stays as typed" in notes[1]


def test_a_float32_answer_has_its_own_digits(saved):
    assert pairs(saved("a.parquet", parquet([{"prompt": "q", "answer": pyarrow.scalar(0.1, "float32")}]))) == [
        ("q", "0.1")
    ]


def test_messages_in_a_csv_cell(saved):
    assert rlkit.load_tasks(saved("a.csv", delimited([(json.dumps(USER), "1"), (repr(USER), "1")])))[1].messages == USER


def test_where_two_columns_could_be_meant_both_are_named_with_the_key(saved):
    path = saved("a.jsonl", json_lines([{"prompt": "a", "question": "b", "answer": "1", "label": "2", "x": {"y": 3}}]))
    with pytest.raises(rlkit.ConfigError, match=r"'prompt' or 'question'.*task.prompt_key"):
        rlkit.load_tasks(path)
    with pytest.raises(rlkit.ConfigError, match=r"'answer' or 'label'.*task.answer_key"):
        rlkit.load_tasks(path, prompt_key="question")
    assert pairs(path, prompt_key="question", answer_key="x.y") == [("b", "3")]


GOOD = '{"prompt": "a", "answer": "b"}\n\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", GOOD + '{"prompt": "a"\n' + GOOD, "line 3: the row is not valid JSON"),
        ("a.jsonl", GOOD + '{"prompt": "a", "solution": "b"}', "line 3: there is no column 'answer'"),
        ("a.jsonl", GOOD + '{"prompt": 1, "answer": "a"}', "line 3: 'prompt' must be text"),
        ("a.jsonl", GOOD + '{"prompt": "a", "answer": null}', "line 3: 'answer' is empty"),
        ("a.jsonl", GOOD + '{"prompt": "a", "answer": NaN}', "line 3: 'answer' holds nan"),
        ("a.jsonl", GOOD + '{"prompt": "\\ud800", "answer": 1}', "line 3: the prompt holds half"),
        ("a.jsonl", GOOD + '{"prompt": [{"role": "assistant", "content": "7"}], "answer": 7}', "line 3: 'prompt' ends"),
        ("a.jsonl", GOOD + "3", "line 3: a row must be a JSON object"),
        ("a.jsonl", '{"prompt": "é", "answer": 1}\n'.encode() + b'{"prompt": "\xe9"}', "line 2: a byte that is not"),
        ("a.jsonl", '{"text": "a", "answer": 1}', "line 1: none of the columns (text, answer) is known as the prompt"),
        ("a.json", "[\n" + GOOD, "line 4: the file ends inside its array"),
        ("a.csv", 'prompt,answer\n"a\nb",1\nc,1,000\n', "line 4: the row has 3 cells and the header has 2"),
        ("a.csv", "prompt,answer\na,1\nb\n", "line 3: the row has 1 cells"),
        ("a.csv", 'prompt,answer\n"a,1\nb,2\n', "line 2: the quotes do not balance"),
        ("a.csv", "prompt,answer,Answer\na,1,2\n", "line 1: the header has 'answer' twice"),
        ("a.csv", "prompt,answer\n", "has no rows"),
        ("a.csv", b"PK\x03\x04", "is a spreadsheet"),
        ("a.jsonl", "", "has no rows"),
        ("a.jsonl.gz", gzip.compress(GOOD.encode() * 50)[:-9], "cannot be read"),
        ("a.parquet", parquet(ROWS)[:-20], "cannot be read as Parquet"),
        ("a.parquet", parquet([*ROWS, {"prompt": "a", "answer": None}]), "row 3: 'answer' is empty"),
    ],
    ids=range(21),
)
def test_a_broken_row_is_named_by_file_and_line(saved, name, content, message):
    with pytest.raises(rlkit.ConfigError, match=f"{name},? {re.escape(message)}"):
        rlkit.load_tasks(saved(name, content))


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
@pytest.mark.parametrize("factor", [1.01, 5])
def test_a_row_over_the_size_limit_is_refused(saved, name, factor):
    rows = [ROWS[1], {"prompt": "x" * int(factor * MAX_ROW_CHARACTERS), "answer": "1"}]
    write = {"a.jsonl": json_lines, "a.csv": lambda rows: delimited(row.values() for row in rows), "a.parquet": parquet}
    with pytest.raises(rlkit.ConfigError, match=r"(line|row) [23]: the row is larger than the limit of 4,000,000"):
        rlkit.load_tasks(saved(name, write[name](rows)))


@pytest.mark.parametrize(
    ("answers", "expected"),
    [(["2", "0"], ["2", "0"]), (["A", "C"], ["2", "1"]), ([0, 1], ["0", "1"]), ([3, 1], ["1", "2"])],
)
def test_an_answer_names_an_option_by_text_letter_or_index_as_fits_the_whole_file(saved, answers, expected):
    rows = [{"question": "q", "choices": ["2", "0", "1"], "answer": answer} for answer in answers]
    assert [task.answer for task in rlkit.load_tasks(saved("a.jsonl", json_lines(rows)))] == expected


def test_an_answer_that_is_no_option_is_named(saved):
    rows = [{"question": "q", "options": ["red", "blue"], "answer": answer} for answer in ("red", "green")]
    with pytest.raises(rlkit.ConfigError, match="line 2: the answer 'green' is none of the options"):
        rlkit.load_tasks(saved("a.jsonl", json_lines(rows)))


def test_a_folder_a_glob_and_a_list(saved, tmp_path):
    files = [saved("d/1.csv", delimited(PAIRS[:1])), saved("d/more/2.jsonl", json_lines(ROWS[1:]))]
    saved("d/notes.txt", "not data"), saved("d/.hidden.csv", "nor this")
    assert pairs(tmp_path / "d") == pairs(f"{tmp_path}/d/**/[12].*") == pairs(files) == PAIRS
    with pytest.raises(rlkit.ConfigError, match="there is no file"):
        rlkit.load_tasks(f"{tmp_path}/*.tsv")


def test_a_folder_of_splits_is_not_trained_on_whole(saved, tmp_path):
    saved("d/train-00000.parquet", parquet(ROWS[:1])), saved("d/test.jsonl", json_lines(ROWS[1:]))
    assert (pairs(tmp_path / "d"), pairs(tmp_path / "d", split="test")) == (PAIRS[:1], PAIRS[1:])
    assert "test.jsonl was not read" in rlkit.load_tasks(tmp_path / "d").notes[0]


def test_a_test_file_is_left_out_even_where_none_is_called_train(saved, tmp_path):
    saved("d/questions.jsonl", json_lines(ROWS[:1])), saved("d/testing.jsonl", json_lines(ROWS[1:]))
    assert pairs(tmp_path / "d") == PAIRS[:1]
    (tmp_path / "d/questions.jsonl").rename(tmp_path / "d/train.jsonl")
    with pytest.raises(rlkit.ConfigError, match="none of 'validation'"):
        rlkit.load_tasks(tmp_path / "d", split="validation")


def test_data_sets_are_read_through_datasets(saved, tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    saved("card/one.parquet", parquet(ROWS[:1])), saved("card/two.parquet", parquet(ROWS[1:]))
    files = "[{split: train, path: two.parquet}, {split: test, path: one.parquet}]"
    saved("card/README.md", f"---\nconfigs:\n- config_name: main\n  data_files: {files}\n---\n")
    assert pairs(tmp_path / "card", subset="main") == PAIRS[1:]
    assert pairs(tmp_path / "card", split="test") == PAIRS[:1]
    with pytest.raises(rlkit.ConfigError, match=r"no split 'tset'. Did you mean 'test'"):
        rlkit.load_tasks(tmp_path / "card", split="tset")
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "disk")
    assert pairs(tmp_path / "disk") == PAIRS


def test_a_large_file_spills_to_disk_and_keeps_its_order(saved, monkeypatch):
    monkeypatch.setattr(table, "IN_MEMORY_BYTES", 1000)
    path = saved("a.parquet", parquet([{"prompt": f"{n} " + "x" * 2000, "answer": n} for n in range(5000)]))
    tracemalloc.start()
    tasks = rlkit.load_tasks(path)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 200 * 5000
    assert [tasks[index].answer for index in (4999, 0, 256, -2)] == ["4999", "0", "256", "4998"]
    assert [task.answer for task in tasks[100:1000:400]] == ["100", "500", "900"]


def test_the_public_files_hold_the_same_problems_in_every_layout(public_data):
    originals = runs.lines(public_data / "gsm8k/train.jsonl")[:16]
    files = sorted((public_data / "schemas").iterdir())
    assert len(files) == 6
    for file in files:
        for (prompt, answer), row in zip(pairs(file), originals, strict=True):
            assert row["question"] in prompt and answer.strip("$") == row["answer"].split("#### ")[1]

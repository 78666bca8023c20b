import csv
import gzip
import json
import re
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rlkit
from rlkit.data import table
from rlkit.data.readers.rows import MAX_ROW_CHARACTERS
from tests.support import runs
from tests.support.files import delimited, json_lines, pairs, parquet

PAIRS = [('Café: "1,5"; or\n2?', "025"), ("Half of €1?", "1/2")]
ROWS = [{"prompt": prompt, "answer": answer} for prompt, answer in PAIRS]
USER = [{"role": "user", "content": "q"}]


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
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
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
    notes = rlkit.load_tasks(saved("a.csv", "Title\n" + TEXTS["joined.csv"])).notes
    assert "'Title'" in notes[0] and "line 5 repeats the header" in notes[1]


@pytest.mark.parametrize(
    ("encoding", "question"),
    [
        ("gbk", "小明有几个苹果"),
        ("shift_jis", "りんごは何個ですか"),
        ("big5", "小明有幾個蘋果"),
        ("cp949", "사과는 몇 개입니까"),
        ("cp1251", "Сколько яблок"),
        ("cp1250", "Ile jabłek ma Łucja"),
        ("cp1252", "Combien coûte un café"),
    ],
)
def test_text_that_is_not_unicode_is_refused_until_its_encoding_is_named(saved, encoding, question):
    rows = [*[("plain", "1")] * 3000, (question, "2")]  # past the first buffer
    path = saved("a.csv", delimited(rows).encode(encoding))
    with pytest.raises(rlkit.ConfigError, match=r"a.csv is not Unicode text.*task.encoding"):
        rlkit.load_tasks(path)
    assert pairs(path, encoding=encoding) == rows
    assert pairs(saved("marked.csv", delimited(rows).encode("utf-8-sig")), encoding=encoding) == rows


@pytest.mark.parametrize("encoding", ["klingon", "zip"])
def test_an_unknown_encoding_is_refused(saved, encoding):
    with pytest.raises(rlkit.ConfigError, match=f"task.encoding: there is no encoding '{encoding}'"):
        rlkit.load_tasks(saved("a.csv", TEXTS["a.csv"]), encoding=encoding)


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
    assert pairs(path, decimal_comma=False) == rows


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


def test_a_stray_quote_is_noted(saved):
    notes = rlkit.load_tasks(saved("a.csv", 'prompt;answer\n"a;1\nb;2\nc";3\n')).notes
    assert "line 2: a quoted cell runs to line 4" in notes[0]


@pytest.mark.parametrize(
    ("delimiter", "typed", "read"),
    [
        (";", ["1,200", "0,5", "1.234,5", "2.000", "1 000,25", "7", "1, 2"], "1.200|0.5|1234.5|2000|1000.25|7|1, 2"),
        (",", ["0,5", "1.234,5"], "0.5|1234.5"),
        (";", ["1,200", "0.5"], "1,200|0.5"),
        (",", ["1,200", "3,5"], "1,200|3,5"),
    ],
)
def test_a_decimal_comma_is_read_where_the_file_shows_it(saved, delimiter, typed, read):
    path = saved("a.csv", delimited([("q", answer) for answer in typed], delimiter))
    assert "|".join(answer for _, answer in pairs(path)) == read


@pytest.mark.parametrize(("typed", "line"), [(["7", "1,200"], 3), (["1.200", "7"], 2), (["0,5", "2.5"], 3)])
def test_a_decimal_mark_that_the_file_does_not_show_must_be_named(saved, typed, line):
    path = saved("a.csv", delimited([("q", answer) for answer in typed], ";"))
    with pytest.raises(rlkit.ConfigError, match=f"line {line}: .*task.decimal_comma"):
        rlkit.load_tasks(path)
    assert [answer for _, answer in pairs(path, decimal_comma=False)] == typed


@pytest.mark.parametrize(
    ("number", "answer"),
    [
        ("281474976710656.0", "281474976710656"),
        ("9007199254740993.0", "9007199254740993"),
        ("0.0000152587890625", "0.0000152587890625"),
        ("0.10000000149011612", "0.10000000149011612"),
        ("3.14159265358979323846264338327950288", "3.14159265358979323846264338327950288"),
        ("1.2e3", "1200"),
    ],
)
def test_a_json_number_is_exact(saved, number, answer):
    assert pairs(saved("a.jsonl", f'{{"prompt": "q", "answer": {number}}}')) == [("q", answer)]


def test_a_double_in_parquet_is_exact(saved):
    rows = [{"prompt": "q", "answer": value} for value in (2.0**48, 2.0**-16)]
    assert pairs(saved("a.parquet", parquet(rows))) == [("q", "281474976710656"), ("q", "0.0000152587890625")]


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


def nested(depth):
    return '{"prompt": "a", "answer": "b", "x": ' + "[" * depth + "]" * depth + "}"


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
        ("a.jsonl", '{"prompt": "é", "answer": 1}\n'.encode() + b'{"prompt": "\xe9"}', "is not Unicode text"),
        ("a.jsonl", '{"text": "a", "answer": 1}', "line 1: found no prompt among the columns (text, answer)"),
        ("a.json", "[\n" + GOOD, "line 4: the file ends inside its array"),
        ("a.csv", 'prompt,answer\n"a\nb",1\nc,1,000\n', "line 4: the row has 3 cells and the header has 2"),
        ("a.csv", "prompt,answer\na,1\nb\n", "line 3: the row has 1 cells"),
        ("a.csv", 'prompt,answer\n"a,1\nb,2\n', "line 2: the quotes do not balance"),
        ("a.csv", "prompt,answer,Answer\na,1,2\n", "line 1: the header has 'answer' twice"),
        ("a.csv", "prompt,answer\n", "has no rows"),
        ("a.csv", b"PK\x03\x04", "cannot be read as an Excel workbook"),
        ("a.xls", b"\xd0\xcf\x11\xe0", "is an old Excel file"),
        ("a.csv", "prompt,answer\na,1\nb,#DIV/0!\n", "line 3: 'answer' holds the spreadsheet error #DIV/0!"),
        ("a.csv", "prompt,answer\na,1\nb,2\nTotal,3\n", "line 4: the last row holds totals"),
        ("a.jsonl", GOOD + nested(600), "line 3: the row is nested more deeply than the limit of 100"),
        ("a.jsonl", GOOD + nested(60_000), "line 3: the row is nested more deeply than the limit of 100"),
        ("a.jsonl", "", "has no rows"),
        ("a.jsonl.gz", gzip.compress(GOOD.encode() * 50)[:-9], "cannot be read"),
        ("a.parquet", parquet(ROWS)[:-20], "cannot be read as Parquet"),
        ("a.parquet", parquet([*ROWS, {"prompt": "a", "answer": None}]), "row 3: 'answer' is empty"),
    ],
    ids=range(26),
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

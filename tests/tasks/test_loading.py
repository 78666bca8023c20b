import pytest

import rlkit


def test_rows_become_tasks(tmp_path):
    (file := tmp_path / "a.jsonl").write_text(
        '{"prompt": "1+1?", "answer": 2, "id": 7}\n\n{"prompt": [{"role": "user", "content": "é"}], "answer": "025"}\n'
    )
    assert list(rlkit.load_tasks(file)) == [
        rlkit.Task([{"role": "user", "content": "1+1?"}], "2", {"id": 7}),
        rlkit.Task([{"role": "user", "content": "é"}], "025", {}),
    ]


@pytest.mark.parametrize(
    "row", ['{"prompt": "a"', '{"prompt": "a"}', '{"prompt": 1, "answer": "a"}', '{"prompt": "a", "answer": null}', "3"]
)
def test_a_broken_row_is_named_by_file_and_line(tmp_path, row):
    (file := tmp_path / "a.jsonl").write_text('{"prompt": "a", "answer": "b"}\n' + row)
    with pytest.raises(rlkit.ConfigError, match=r"a.jsonl, line 2"):
        list(rlkit.load_tasks(file))

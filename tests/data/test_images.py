import base64
import http.server
import io
import json
import struct
import threading
import zlib
from functools import partial

import datasets
import numpy as np
import PIL.Image
import PIL.ImageFile
import pyarrow.parquet
import pytest

import rlkit
from rlkit.envs.shapes import COLOURS, names_the_answer, shapes
from tests.support import build, runs
from tests.support.models import sight


def saved(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


ONE, TWO = saved(sight.noise(0)), saved(sight.noise(1))
PARTS = [{"role": "user", "content": [{"type": "text", "text": "see "}, {"type": "image"}]}]
INLINE = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(ONE).decode()}"}}


@pytest.fixture
def load(tmp_path):
    (tmp_path / "pictures").mkdir()
    (tmp_path / "pictures/é 1.png").write_bytes(ONE)
    (tmp_path / "two.png").write_bytes(TWO)

    def loaded(*rows, **keys):
        lines = [{"prompt": "see", "answer": "1"} | row for row in rows]
        return rlkit.load_tasks(runs.write_lines(tmp_path / "data.jsonl", lines), **keys)

    return loaded


def files(task):
    return [image.data for image in task.images]


@pytest.mark.parametrize(
    ("row", "content", "expected"),
    [
        ({"image": "pictures/é 1.png"}, "see", [ONE]),
        ({"Images": ["two.png", {"path": "pictures/é 1.png", "bytes": None}]}, "see", [TWO, ONE]),
        ({"prompt": "a<image>b", "images": [{"image": "two.png"}]}, "a<image>b", [TWO]),
        ({"prompt": PARTS, "image": "two.png"}, "see <image>", [TWO]),
        ({"prompt": [{"role": "user", "content": [INLINE]}]}, "<image>", [ONE]),
        ({"image": float("nan"), "images": []}, "see", []),
    ],
)
def test_layouts(load, row, content, expected):
    text, task = load({}, row)
    assert (files(text), task.messages[-1]["content"], files(task)) == ([], content, expected)
    assert "base64" not in str(task.row)


def test_bytes_in_parquet_and_a_data_sets_images(tmp_path):
    rows = [{"prompt": "see", "answer": "1", "images": [{"bytes": data, "path": "gone.png"}]} for data in (ONE, TWO)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "data.parquet")
    tasks = rlkit.load_tasks(tmp_path / "data.parquet")
    assert [files(task) for task in tasks] == [[ONE], [TWO]] and tasks[0].info == {}
    assert len(set(tasks.prompt_digests)) == 2
    datasets.Dataset.from_dict({"prompt": ["see"], "answer": ["1"], "image": [sight.noise(0)]}).save_to_disk(
        tmp_path / "set"
    )
    assert np.array_equal(rlkit.load_tasks(tmp_path / "set")[0].images[0].open(), sight.noise(0))


def test_files_read_as_a_person_sees_them():
    def seen(picture, kind="PNG", **options):
        return rlkit.Image(saved(picture, kind, **options)).open().getpixel((0, 0))

    assert seen(PIL.Image.new("RGBA", (2, 2), (0, 0, 0, 0))) == (255, 255, 255)
    assert seen(PIL.Image.new("LA", (2, 2), (0, 51))) == (204, 204, 204)
    assert seen(PIL.Image.new("L", (2, 2), 77)) == (77, 77, 77)
    assert seen(PIL.Image.new("I;16", (2, 2), 257 * 77)) == (77, 77, 77)
    (palette := PIL.Image.new("P", (2, 2), 1)).putpalette([0, 0, 0, 10, 20, 30])
    assert (seen(palette), seen(palette, transparency=1)) == ((10, 20, 30), (255, 255, 255))
    (exif := PIL.Image.Exif())[0x0112] = 6  # to be turned a quarter clockwise
    for kind in ("PNG", "TIFF", "WEBP", "JPEG"):
        turned = rlkit.Image(saved(sight.noise(0), kind, exif=exif, lossless=True))
        assert turned.size == turned.open().size == (24, 40), kind
        assert kind == "JPEG" or np.array_equal(turned.open(), np.rot90(sight.noise(0), -1))


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"image": "gone.png"}, "'gone.png' is missing"),
        ({"image": "pictures"}, "is missing"),
        ({"image": "data.jsonl"}, "is not an image"),
        ({"image": "half.png"}, "'half.png' is damaged"),
        ({"image": {"type": "base64", "data": "AAAA"}}, "is not an image's path"),
        ({"image": 7}, "task.image_key=false"),
        ({"prompt": "<image><image>", "image": "two.png"}, "2 places for an image.*has 1"),
        ({"prompt": PARTS}, "the row has no image"),
    ],
)
def test_a_bad_image_is_named_with_its_row(load, tmp_path, row, problem):
    (tmp_path / "half.png").write_bytes(ONE[: len(ONE) // 2])
    with pytest.raises(rlkit.ConfigError, match=f"data.jsonl, line 2: .*{problem}"):
        load({}, row)


@pytest.mark.parametrize(("side", "problem"), [(8000, "8000 x 8000 pixels.*50,000,000"), (60000, "more pixels")])
def test_a_huge_image_is_refused_before_it_is_decoded(load, tmp_path, monkeypatch, side, problem):
    header = b"IHDR" + struct.pack(">II", side, side) + ONE[24:29]
    (tmp_path / "huge.png").write_bytes(ONE[:12] + header + struct.pack(">I", zlib.crc32(header)) + ONE[33:])
    monkeypatch.setattr(PIL.ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    with pytest.raises(rlkit.ConfigError, match=f"line 1: .*{problem}"):
        load({"image": "huge.png"})


def test_a_column_can_be_named_or_left_alone_and_a_changed_file_is_noticed(load, tmp_path):
    assert load({"image": 7}, image_key=False)[0].info == {"image": 7}
    tasks = load({"scan": "two.png"}, image_key="scan")
    assert files(tasks[0]) == [TWO]
    (tmp_path / "two.png").write_bytes(ONE)
    with pytest.raises(rlkit.ConfigError, match="line 1: an image's file has changed"):
        tasks[0]


def test_a_url_is_fetched_only_when_allowed_and_then_once(load, tmp_path):
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        with pytest.raises(rlkit.ConfigError, match=r"line 1: .*task\.fetch_image_urls=true"):
            load({"image": f"{url}/two.png"})
        assert not asked
        assert files(load({"image": f"{url}/two.png"}, fetch_image_urls=True)[0]) == [TWO] and len(asked) == 1
        with pytest.raises(rlkit.ConfigError, match="answered 404"):
            load({"image": f"{url}/gone.png"}, fetch_image_urls=True)
        server.shutdown()


def test_a_marker_in_a_task_without_images_stays_text(seer):
    (prompt,) = sight.prompts(seer, [sight.task("an <image> tag")])
    assert not prompt.images and len(prompt.tokens) == len("Su:an <image> tagEa:")


def test_public_puzzles_load(public_data):
    tasks = rlkit.load_tasks(public_data / "puzzlevqa/questions.jsonl")
    first = json.loads((public_data / "puzzlevqa/questions.jsonl").read_text().splitlines()[0])
    assert len(tasks) == 60 and tasks[0].answer == first["answer"]
    assert {task.images[0].open().mode for task in tasks[::5]} == {"RGB"}


def test_the_shapes_answers_are_in_their_images_and_held_out():
    import PIL.ImageColor

    tasks, colours = shapes("eval"), {PIL.ImageColor.getrgb(code): name for name, code in COLOURS.items()}
    for task in tasks:
        picture, question = task.images[0].open(), task.messages[0]["content"]
        seen = [
            colours[c] for x in (40, 120, 200) for y in (40, 120, 200) if (c := picture.getpixel((x, y))) in colours
        ]
        named = [colour for colour in seen if colour in question]
        if question.startswith("How many"):
            assert int(task.answer) == (len(seen) - len(named) if " not " in question else len(named))
        else:
            assert task.answer in seen
    assert not {task.images for task in tasks} & {task.images for task in shapes("train")}
    mixed = shapes("eval", shuffled=True)
    assert all(a.messages == b.messages and a.images != b.images for a, b in zip(tasks, mixed, strict=True))


@pytest.mark.parametrize(
    ("text", "answer", "score"),
    [
        ("There are three red ones.", "3", 1),
        ("3 or 4", "3", 0),
        ("13", "3", 0),
        ("Red.", "red", 1),
        ("red, blue", "red", 0),
    ],
)
def test_the_shapes_reward_pays_one_answer(text, answer, score):
    assert names_the_answer(build.trace(text=text, answer=answer)) == score

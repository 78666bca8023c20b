import json
import os
import shutil

import pytest

import rlkit
from rlkit.launch.entry import launch
from rlkit.records.report import samples
from rlkit.report import main
from tests.support import naive, runs
from tests.support.models import sight

pytestmark = pytest.mark.slow
MARKUP = "</script><img src=x onerror=window.run=1><b>bold</b><!-- \u2028 $data"


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("there is no chromium on PATH")

    def opened(path, look):
        """Playwright holds an event loop while it is open, so that is no longer than it must be."""
        with sync_playwright() as playwright:
            no_lookups = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-quic", "--disable-gpu"]
            page, troubles = playwright.chromium.launch(executable_path=chromium, args=no_lookups).new_page(), []
            page.on("pageerror", lambda error: troubles.append(error))
            page.on("console", lambda message: message.type == "error" and troubles.append(message.text))
            page.on(
                "request", lambda request: request.url.startswith(("file:", "data:")) or troubles.append(request.url)
            )
            page.goto(path.as_uri())
            look(page)
            assert troubles == []

    return opened


def data_of(path):
    return json.loads(path.read_text().partition('type="application/json">')[2].partition("</script>")[0])


def test_a_sweeps_report_averages_its_seeds_and_shows_groups_and_findings(job, tmp_path, browser):
    assert launch(["-m", *job, "algorithm=grpo", "trainer.steps=5", "trainer.minibatches=2,1", "seed=0,1"]) == 0
    main([str(tmp_path / "run")])
    rewards = [[line["reward/mean"] for line in runs.lines(tmp_path / f"run/{n}/metrics.jsonl")] for n in (2, 3)]
    logged = runs.groups(runs.rollouts(tmp_path / "run/3", 4))[1]

    def look(page):
        assert page.locator("#settings th").all_inner_texts() == [
            "",
            "Result",
            "trainer.minibatches",
            "Runs",
            "Seeds",
            "Steps",
        ]
        assert page.locator("#settings tr").nth(2).locator("td").all_inner_texts()[2:] == [
            "1",
            "2, 3",
            "0, 1",
            "5 of 5",
        ]
        assert [text[:33] for text in page.locator(".finding").all_inner_texts()] == [
            f"The clip range cannot bind. Run {n}" for n in (2, 3)
        ]
        page.select_option("#metric", label="reward/mean")
        drawn = page.locator("#chosen").evaluate("plot => plot.data.slice(3).map(trace => trace.y)")
        for found, figure in zip(drawn, (min, max, lambda pair: sum(pair) / 2), strict=True):
            assert found == pytest.approx([figure(pair) for pair in zip(*rewards, strict=True)], rel=1e-4)
        assert page.locator("#curves .js-line").count() > 12 and page.locator("#time .bars .point").count() == 10
        for select, index in (("#run", 3), ("#step", 3), ("#group", 1)):
            page.select_option(select, index=index)
        assert page.locator("#traces pre").all_text_contents() == [row["response"] for row in logged]
        advantages = page.locator("#traces td:nth-child(3)").all_inner_texts()
        assert list(map(float, advantages)) == pytest.approx(
            naive.advantages([row["reward"] for row in logged]), rel=0.01
        )

    browser(tmp_path / "run/report.html", look)


def test_a_run_in_progress_shows_images_and_turns_and_its_text_stays_text(job, seer, tmp_path, browser):
    sight.noise(0).save(tmp_path / "a.png")
    data = runs.write_lines(tmp_path / "data.jsonl", [{"prompt": MARKUP, "answer": MARKUP, "image": "a.png"}])
    run = rlkit.train([*job, f"model.path={seer}", f"task.train={data}", "trainer.steps=1"]).output_dir
    rows = runs.rollouts(run, 1)
    rows[0]["response"], rows[0]["scores"] = MARKUP, {MARKUP: 1}
    rows[1]["messages"] = [
        {"role": "assistant", "content": "<tool_call>1</tool_call>"},
        {"role": "tool", "content": MARKUP},
    ]
    runs.write_lines(run / "rollouts/step_000001.jsonl", rows)
    (run / "rollouts/step_000002.jsonl.partial").write_text('{"group": 0, "pro')
    with (run / "metrics.jsonl").open("a") as file:
        file.write(json.dumps({"step": 2, "<b>x</b>": 1}) + '\n{"step": 3, "rew')
    main([str(run)])

    def look(page):
        assert MARKUP in page.locator("#prompt").text_content()
        assert page.locator("#traces pre").all_text_contents()[:3] == [MARKUP, "<tool_call>1</tool_call>", MARKUP]
        assert page.locator("img").evaluate_all("all => all.map(image => image.naturalWidth)") == [40]
        page.select_option("#metric", index=0)
        assert page.locator("#chosen .gtitle").text_content() == "<b>x</b>"
        assert page.locator("body").evaluate("() => window.run") != 1

    browser(run / "report.html", look)


def test_the_samples_of_a_long_run_are_bounded_and_span_it(job, tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "TOTAL_BYTES", 1 << 20)
    run = rlkit.train([*job, "trainer.steps=1"]).output_dir
    row = runs.rollouts(run, 1)[0] | {"response": "x" * 7000}
    for step in range(1, 201):
        runs.write_lines(run / f"rollouts/step_{step:06d}.jsonl", [row | {"group": n // 2} for n in range(20)])
    main([str(run)])
    shown = data_of(run / "report.html")["runs"][0]["samples"]
    assert (shown[0]["step"], shown[-1]["step"]) == (1, 200) and len(json.dumps(shown)) < 1.1 * 2**20
    assert "1,000 characters left out" in shown[0]["groups"][0]["traces"][0]["response"]


def test_a_folder_without_runs_is_named(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([str(tmp_path / "nowhere")])
    assert "nowhere is not a run's folder" in capsys.readouterr().err


def test_an_unfinished_run_has_no_result_and_a_repeated_seed_is_not_averaged(job, digits, tmp_path):
    rlkit.train([*job, f"task.eval={digits}"])
    shutil.copytree(tmp_path / "run", again := tmp_path / "again", ignore=shutil.ignore_patterns("model"))
    runs.write_lines(again / "metrics.jsonl", runs.lines(again / "metrics.jsonl")[:1])
    main([str(tmp_path / "run"), str(again)])
    settings = data_of(tmp_path / "run/report.html")["settings"]
    assert [(setting["runs"], len(setting["finals"])) for setting in settings] == [(["run"], 1), (["again"], 0)]


@pytest.mark.parametrize("name", ["report.html", "notes.html"])
def test_only_an_earlier_report_is_replaced(tmp_path, capsys, name):
    run = shutil.copytree(runs.ROOT / "tests/records/checkpoint/stored/format_1/run", tmp_path / "run")
    arguments = [str(run), *(["-o", str(run / name)] if name != "report.html" else [])]
    (run / name).write_text("<title>rlkit report</title> mine")
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert f"{name} is not a report of rlkit's" in capsys.readouterr().err
    assert (run / name).read_text().endswith("mine")
    (run / name).unlink()
    main(arguments)
    main(arguments)
    assert capsys.readouterr().out.count(f"Wrote {run / name}") == 2

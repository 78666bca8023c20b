"""Data as a run meets it: sources, wording, lengths and reports."""

import re
import sys
from collections import Counter
from importlib.metadata import distribution

import pytest

import rlkit
from rlkit.data.templating import prompts
from rlkit.envs import gym
from tests.support import build, runs
from tests.support.files import delimited
from tests.support.models import tiny


@pytest.fixture
def data(tmp_path):
    def write(name, *questions, **columns):
        return runs.write_lines(
            tmp_path / f"{name}.jsonl", [{"prompt": q, "answer": "1", **columns} for q in questions]
        )

    return write


def first_prompt(plan):
    return next(iter(plan.data.samples.values()))[0].text


@pytest.mark.parametrize(
    ("question", "overrides", "expected"),
    [
        ("q", [], "<s>u:q</s>a:"),
        ("q", ["task.system_prompt=Be brief, {please}: $5"], "<s>s:Be brief, {please}: $5</s>u:q</s>a:"),
        ("{topic}", [r"task.prompt_template={topic}: {prompt} \boxed{} {x}"], r"<s>u:sums: {topic} \boxed{} {x}</s>a:"),
        ("q", ["task.raw_prompts=true", "task.prompt_template=Q: {prompt}\nA:", "task.rewards=math"], "Q: q\nA:"),
        ("q", ["task.rewards=math"], '<s>u:q\n\nEnd your reply with "Answer: " and the final answer.</s>a:'),
        ("q", ["task.rewards=math", "task.instruction=null"], "<s>u:q</s>a:"),
        ("q", ["task.rewards=math", r"task.instruction=Use \boxed{}."], "<s>u:q\n\nUse \\boxed{}.</s>a:"),
        (
            "your answer: 2+2",
            ["task.rewards=format"],
            '<s>u:your answer: 2+2\n\nEnd your reply with "Answer: " and the final answer.</s>a:',
        ),
        ('q, after "####"', ["task.rewards=math"], '<s>u:q, after "####"</s>a:'),
    ],
)
def test_wording(plan, data, question, overrides, expected):
    assert first_prompt(plan(f"task.train={data('a', question, topic='sums')}", *overrides)) == expected


def test_options_are_shown_with_letters(plan, data):
    text = first_prompt(
        plan(f"task.train={data('a', 'q', options=[2, 1])}", "task.rewards=math", "task.choice_answers=text")
    )
    assert text.startswith("<s>u:q\n\nA. 2\nB. 1\n\n") and "letter" in text


def test_a_dry_run_shows_counts_lengths_a_prompt_and_the_added_instruction(job, llama, data, capsys):
    path = data("a", "x", "x" * 101)
    rlkit.train([*job, f"model.path={llama}", f"task.train={path}", "task.rewards=math", "dry_run=true"])
    shown = capsys.readouterr().out
    assert "2 prompts, tokens p50 111 p90 151 p99 160" in shown  # 61 and 161 tokens
    assert re.search(r"prompt +<s>u:x\n", shown) and re.search(r"instruction +added to 100% of prompts", shown)


def test_qwen3s_template_keeps_a_question_given_in_parts_and_takes_enable_thinking(plan, data, tmp_path):
    template = distribution("trl").locate_file("trl/chat_templates/qwen3.jinja").read_text()
    model = tiny.make_model(tmp_path / "m", tokenizer=tiny.make_tokenizer(template=template))
    parts = [{"role": "user", "content": [{"type": "text", "text": "Why?"}]}]
    overrides = [f"model.path={model}", f"task.train={data('a', parts)}"]
    assert first_prompt(plan(*overrides)).endswith("user\nWhy?<|im_end|>\n<|im_start|>assistant\n")
    assert first_prompt(plan(*overrides, "model.chat_template_kwargs.enable_thinking=false")).endswith("</think>\n\n")


def test_a_template_that_drops_the_question_is_refused(plan, tmp_path):
    model = tiny.make_model(tmp_path / "m", tokenizer=tiny.make_tokenizer(template="u:{{ messages[0].text }}"))
    with pytest.raises(rlkit.ConfigError, match="line 1: the model's chat template leaves the question out"):
        plan(f"model.path={model}")


def test_one_long_prompt_among_thousands_is_found_before_weights_load(plan, data):
    path = data("a", *map(str, range(1500)), "x" * 195, "x" * 194, *map(str, range(2000, 3500)))
    made = plan(f"task.train={path}", "rollout.max_prompt_tokens=200")
    assert re.search(
        r"1 of 3,002 prompts are longer.*line 1501 has 201 tokens. They are skipped", made.findings.warnings[0]
    )
    assert [len(own) for own in made.data.prompts.values()] == [3001] and made.data.max_length == 208
    with pytest.raises(rlkit.ConfigError, match=r"line 1501 has 201 tokens.*task.overlong_prompts=skip"):
        plan(f"task.train={path}", "rollout.max_prompt_tokens=200", "task.overlong_prompts=refuse")


def test_overlong_prompts_beyond_those_measured_are_skipped_and_counted_as_they_are_drawn(
    job, data, tmp_path, monkeypatch
):
    monkeypatch.setattr(prompts, "MAX_MEASURED", 1)
    path = data("a", "1", "2", "1" * 9, "2" * 8, "3" * 7)
    overrides = [f"task.train={path}", "rollout.max_prompt_tokens=8", "trainer.prompts_per_step=6", "trainer.steps=1"]
    assert rlkit.train([*job, *overrides]).metrics[0]["rollout/overlong_prompts"] >= 4
    assert {row["prompt"] for row in runs.rollouts(tmp_path / "run", 1)} == {"<s>u:1</s>a:", "<s>u:2</s>a:"}


def test_repeats_and_overlap_are_reported_and_repeats_are_separate_groups(job, plan, data, tmp_path):
    overrides = [f"task.train={data('a', '1', '2', '1', '1')}", f"task.eval={data('b', '2', '3')}"]
    repeats, overlap = plan(*overrides).findings.warnings
    assert "2 of 4 rows repeat an earlier prompt" in repeats and "1 of 2 prompts overlap" in overlap
    assert [len(own) for own in plan(*overrides, "task.deduplicate=true").data.tables.values()] == [2, 2]
    rlkit.train([*job, *overrides, "trainer.prompts_per_step=4"])
    assert [len(group) for group in runs.groups(runs.rollouts(tmp_path / "run", 1))] == [4] * 4


def test_an_unreadable_gold_is_refused_or_skipped_as_the_data_loads(plan, tmp_path):
    rows = [{"prompt": str(n), "answer": gold} for n, gold in enumerate(["1", r"\frac{1}{", r"\sqrt{2}"])]
    overrides = [f"task.train={runs.write_lines(tmp_path / 'a.jsonl', rows)}", "task.rewards=math"]
    with pytest.raises(rlkit.ConfigError, match=r"a.jsonl, line 2: the answer .* cannot be read as maths"):
        plan(*overrides)
    made = plan(*overrides, "task.unreadable_answers=skip")
    assert "1 of 3 rows were skipped" in made.findings.warnings[0]
    assert [task.answer for table in made.data.tables.values() for task in table] == ["1", r"\sqrt{2}"]


def golds(plan):
    return [task.answer for table in plan.data.tables.values() for task in table]


def test_skipping_goes_row_by_row_and_takes_empty_answers_too(plan, tmp_path):
    (tmp_path / "r.py").write_text(
        "import rlkit\n"
        "@rlkit.reward('mine', gold=lambda task: None if task.info['ok'] else 'has no tests')\n"
        "def mine(trace):\n    return 1\n"
    )
    rows = [
        {"prompt": str(n), "answer": a, "ok": ok}
        for n, (a, ok) in enumerate([(1, 0), (1, 1), ("", 1), (2, 1), (2, 0), (None, 1)])
    ]
    overrides = [
        f"task.train={runs.write_lines(tmp_path / 'a.jsonl', rows)}",
        f"plugins=[{tmp_path}/r.py]",
        "task.rewards=mine",
    ]
    with pytest.raises(rlkit.ConfigError, match=r"line 3: 'answer' is empty.*task.unreadable_answers=skip"):
        plan(*overrides)
    made = plan(*overrides, "task.unreadable_answers=skip")
    assert [task.messages[0]["content"] for table in made.data.tables.values() for task in table] == ["1", "3"]
    assert (
        "2 of 6 rows were skipped" in made.findings.warnings[0]
        and "2 of 4 rows were skipped" in made.findings.warnings[1]
    )


def test_a_bad_gold_is_found_among_very_many(plan, saved):
    path = saved("a.csv", delimited([(f"q{n}", n) for n in range(21_000)] + [("last", "many")]))
    with pytest.raises(rlkit.ConfigError, match="line 21002: the answer 'many'"):
        plan(f"task.train={path}", "task.rewards=last_number")


@pytest.mark.parametrize("answer", ["Q: Ready?\nA: Yes.\nQ: Go.\nA: Going.", "3 + 4\n#### 7", r"So \boxed{7}."])
def test_only_maths_rewards_cut_a_worked_solution(plan, tmp_path, answer):
    source = f"task.train={runs.write_lines(tmp_path / 'a.jsonl', [{'prompt': 'q', 'answer': answer}])}"
    whole = plan(source, "task.rewards=exact")
    assert golds(whole) == [answer]
    if "7" in answer:
        assert "task.worked_solutions=true" in whole.findings.warnings[0]
        assert golds(plan(source, "task.rewards=math")) == golds(plan(source, "task.rewards=last_number")) == ["7"]
        assert golds(plan(source, "task.rewards=exact", "task.worked_solutions=true")) == ["7"]


def test_only_maths_rewards_read_a_decimal_comma_and_one_that_may_be_a_list_is_refused(plan, saved):
    source = f"task.train={saved('a.csv', delimited([('q', '0,5')], ';'))}"
    assert (golds(plan(source, "task.rewards=math")), golds(plan(source, "task.rewards=exact"))) == (["0.5"], ["0,5"])
    source = f"task.train={saved('b.csv', delimited([('q', '0,5')]))}"
    with pytest.raises(rlkit.ConfigError, match=r"task.decimal_comma=true"):
        plan(source, "task.rewards=math")
    assert golds(plan(source, "task.rewards=math", "task.decimal_comma=true")) == ["0.5"]


def test_the_encoding_is_a_key_of_the_task_and_of_a_source(plan, saved):
    chinese, russian = (
        saved(f"{e}.csv", delimited([(q, 1)]).encode(e)) for q, e in (("几个", "gbk"), ("Сколько", "cp1251"))
    )
    made = plan(f"task.train={chinese}", "task.encoding=gbk", f"task.eval={{path:{russian},encoding:cp1251}}")
    assert [own[0].text for own in made.data.samples.values()] == ["<s>u:几个</s>a:", "<s>u:Сколько</s>a:"]


def test_a_long_column_that_is_left_out_is_shown_and_one_in_the_template_is_not_added_twice(plan, data):
    source = f"task.train={data('a', 'q', report='word ' * 30, context='Ann ran. ' * 9, topic='sums', id='f' * 64)}"
    assert [text for label, text in plan(source).data.rows() if label == "left out"] == [
        "the column 'report' (about 150 characters); task.context_keys adds one"
    ]
    made = plan(source, "task.prompt_template={context}{report}{prompt}")
    assert first_prompt(made).count("Ann") == 9 and "left out" not in dict(made.data.rows())


def test_an_instruction_that_asks_for_no_marked_answer_is_warned_of(plan):
    assert (
        "pays only a marked final answer"
        in plan("task.rewards=math", "task.instruction=Be brief.").findings.warnings[-1]
    )
    assert not any("marked final answer" in warning for warning in plan("task.rewards=math").findings.warnings)


def test_a_token_that_the_model_has_no_row_for_is_refused_only_if_a_prompt_uses_it(plan, data, tmp_path):
    tokenizer = tiny.make_tokenizer()
    rows = len(tokenizer)
    tokenizer.add_tokens(["<plan>"])
    model = f"model.path={tiny.make_model(tmp_path / 'm', tokenizer=tokenizer, vocab_size=rows)}"
    questions = [str(n) for n in range(2000)]
    assert plan(model, f"task.train={data('a', *questions)}").data.longest_prompt
    with pytest.raises(rlkit.ConfigError, match=r"line 2 has the token '<plan>'.*resize_token_embeddings"):
        plan(model, f"task.train={data('b', 'q', 'a <plan>', *questions)}")


def test_data_needs_an_answer_only_if_a_reward_does(plan, tmp_path):
    source = f"task.train={runs.write_lines(tmp_path / 'a.jsonl', [{'prompt': 'q'}])}"
    assert first_prompt(plan(source, "task.rewards=length")) == "<s>u:q</s>a:"
    with pytest.raises(rlkit.ConfigError, match=r"task.answer_key"):
        plan(source, "task.rewards=math")


@pytest.mark.parametrize(
    ("sources", "expected"),
    [("[%s,%s]", {"1": 2, "2": 6}), ("{a:{path:%s,weight:3},b:{path:%s,weight:1}}", {"1": 6, "2": 2})],
)
def test_sources_are_mixed_by_weight_or_else_by_size(job, data, tmp_path, sources, expected):
    mixed = sources % (data("a", "1"), data("b", "2", "22", "222"))
    rlkit.train([*job, f"task.train={mixed}", "trainer.prompts_per_step=8", "trainer.steps=1"])
    assert Counter(group[0]["prompt"][5] for group in runs.groups(runs.rollouts(tmp_path / "run", 1))) == expected


def test_a_source_replaces_a_presets_and_its_fields_can_be_set():
    assert [s.path for s in build.settings("task=gsm8k", "task.train=[a,b]").task.train.values()] == ["a", "b"]
    assert list(build.settings("task=gsm8k", "task.eval={x:a,y:b}").task.eval) == ["x", "y"]
    (source,) = build.settings("task=dapo_math", "task.eval.split=train").task.eval.values()
    assert (source.path, source.split) == ("BytedTsinghua-SIA/AIME-2024", "train")


QUESTION = [{"role": "user", "content": "Which?"}]
COLOURS = ("red", "blue")


@pytest.fixture
def generated(plan, monkeypatch):
    """The plan of a generator whose second task is the given one."""

    def make(task, reward="exact"):
        monkeypatch.setattr(rlkit.generator, "entries", {})
        rlkit.generator("mine")(lambda split: [rlkit.Task([{"role": "user", "content": "First?"}], "1"), task])
        return plan("task.generator=mine", "task.train=generated", f"task.rewards={reward}")

    return make


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (rlkit.Task(QUESTION, 4), r"the answer 4 is not text. Pass str\(answer\)"),
        (rlkit.Task(QUESTION, None), 'the answer None is not text.* or "" if no reward needs one'),
        (rlkit.Task(QUESTION, "B", options=COLOURS), "the answer 'B' is none of the options.*text, not its letter"),
        (rlkit.Task(QUESTION, "1", options=COLOURS), "the answer '1' is none of the options"),
        (rlkit.Task(QUESTION, "", options=COLOURS), "the answer '' is none of the options"),
        (rlkit.Task(QUESTION, "4", options=(3, 4)), r"options is \(3, 4\). Pass a tuple of up to 26 texts"),
        (rlkit.Task(QUESTION, "red", options="red, blue"), "options is 'red, blue'. Pass a tuple"),
        (rlkit.Task(QUESTION, "26", options=tuple(map(str, range(27)))), "options is .* up to 26 texts"),
        (rlkit.Task(QUESTION, "red", COLOURS), "info is .* by keyword"),
        (rlkit.Task("Which?", "4"), r"messages is 'Which\?'. Pass a list such as"),
        (rlkit.Task([], "4"), r"messages is \[\]"),
        (rlkit.Task([{"role": "user", "content": 7}], "4"), "messages is .* Pass a list such as"),
    ],
)
def test_a_generators_bad_task_is_refused_with_its_number_and_the_remedy(generated, task, message):
    with pytest.raises(rlkit.ConfigError, match=rf"task.train: mine \[train\], task 2: {message}"):
        generated(task)


@pytest.mark.parametrize(
    ("answer", "options", "reward"),
    [("blue", COLOURS, "math"), ("blue", list(COLOURS), "math"), ("B", ("B", "A"), "math"), ("", COLOURS, "format")],
)
def test_a_generated_answer_is_an_options_text_or_is_not_needed(generated, answer, options, reward):
    assert golds(generated(rlkit.Task(QUESTION, answer, options=options), reward))[:2] == ["1", answer]


@pytest.mark.sandbox
def test_reasoning_gym(plan):
    made = plan(
        "task=reasoning_gym",
        "task.train=generated",
        "task.rewards=reasoning_gym",
        "task.generator.reasoning_gym.size=50",
    )
    assert "<answer>" in first_prompt(made) and not any("overlap" in warning for warning in made.findings.warnings)
    task = next(iter(made.data.tables.values()))[0]
    terms = re.search(r": ([-+\d ]+) =", task.messages[0]["content"])[1].replace("- ", "-").replace("+ ", "").split()
    traces = [build.trace(text=f"<answer>{sum(map(int, terms)) + error}</answer>") for error in (0, 1)]
    for trace in traces:
        trace.task = task
    assert [gym.score(trace) for trace in traces] == [1, 0]


@pytest.mark.slow
@pytest.mark.sandbox
def test_a_reasoning_gym_checker_that_evaluates_the_reply_does_so_in_the_sandbox(plan, tmp_path):
    def scored(answer):
        trace = build.trace(text=f"<answer>{answer}</answer>")
        trace.task = task
        return gym.score(trace, seconds=2)

    job = ["task.train=generated", "task.generator={reasoning_gym:{name:spiral_matrix,size:3,eval_size:3}}"]
    task = next(iter(plan(*job, "task.rewards=reasoning_gym").data.tables.values()))[0]
    as_a_list = f"[{task.answer.replace(' ', ', ')}]"
    assert scored(task.answer) == 1 and 0 < scored(f"{as_a_list} + []") < 1  # which only evaluating it can find right
    assert scored(f"open('{tmp_path / 'written'}', 'w') and {as_a_list}") == 0 and not (tmp_path / "written").exists()
    assert scored("any(iter(int, 1))") == scored("exit()") == 0 and scored(task.answer) == 1


def test_without_its_extra_reasoning_gym_says_so(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "reasoning_gym", None)
    with pytest.raises(rlkit.ConfigError, match=r"needs the extra rlkit\[reasoning-gym\]"):
        rlkit.train(["task=reasoning_gym", "dry_run=true", f"output_dir={tmp_path}"])


@pytest.mark.slow
def test_every_public_file_trains_as_it_is(public_data, tmp_path):
    model = tiny.make_model(tmp_path / "m", max_position_embeddings=4096)
    paths = [path for folder in ("schemas", "gsm8k", "math500") for path in sorted((public_data / folder).iterdir())]
    assert len(paths) == 10
    for number, path in enumerate(paths):
        small = [f"model.path={model}", "trainer.steps=1", "rollout.max_response_tokens=4", "algorithm=grpo"]
        result = rlkit.train(["task=custom", f"task.train={path}", f"output_dir={tmp_path / str(number)}", *small])
        assert result.metrics[0]["rollout/groups_sampled"] == 16

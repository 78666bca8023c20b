"""The `label` reward, and the choice of a reward by the golds."""

import csv
import re

import pytest

import rlkit
from rlkit.rewards.auto import reward_for
from rlkit.rewards.labels import Label
from tests.support import build, runs
from tests.support.files import delimited

LABELS = ["billing", "refund", "card_arrival", "card", "spam", "not spam", "C", "C++", "正面", "负面", "A", "tier 1"]


def score(text, gold, stop="done"):
    reward, trace = Label(), build.trace(text=text, answer=gold)
    reward.read_golds(LABELS)
    trace.stop = stop
    return reward(trace)


@pytest.mark.parametrize(
    ("text", "gold"),
    [
        ("billing", "billing"),
        ("**Billing.**", "billing"),
        ("This is a billing question, so: billing", "billing"),
        ("<think>refund?</think>billing", "billing"),
        ("It could be a refund.\nAnswer: billing", "billing"),
        ("Card arrival", "card_arrival"),
        ("not spam", "not spam"),
        ("C++", "C++"),
        ("这是正面的评价", "正面"),
        ("a", "A"),
        ("Tier-1", "tier 1"),
        ("shipping", "shipping"),  # a gold that training lacks
    ],
)
def test_a_reply_that_names_the_gold_alone_is_paid(text, gold):
    assert score(text, gold) == 1


@pytest.mark.parametrize(
    ("text", "gold"),
    [
        ("refund", "billing"),
        ("billing or refund", "billing"),
        ("Answer: billing, refund", "billing"),
        ("rebilling", "billing"),
        ("This isn't billing", "billing"),
        ("<think>billing", "billing"),
        ("card_arrival", "card"),
        ("not spam", "spam"),
        ("C++", "C"),
        ("不是正面", "正面"),
        ("It is a mystery", "A"),
        ("tier 12", "tier 1"),
        ("", "billing"),
    ],
)
def test_any_other_reply_is_not(text, gold):
    assert score(text, gold) == 0


def test_a_reply_that_the_limit_cut_may_have_gone_on_to_another_label():
    assert score("card", "card", stop="length") == 0


@pytest.mark.parametrize(
    ("golds", "reward"),
    [
        (["billing", "refund", "2fa"], "label"),
        (["Sci/Tech", "World"], "label"),
        (["yes", "no"], "label"),
        (["billing", "refund", "shipping", "account", "other", "404"], "label"),
        ([None, None], "choice"),
        (["25", "1/2", None], "math"),
        (["5 km", "3 pm", "2ab"], "math"),
        (["even", "odd", r"\frac{1}{2}", "x^2", "Evelyn"], "math"),
        ([f"city {n}" for n in range(500)], "math"),
    ],
)
def test_the_reward_follows_the_golds(golds, reward):
    assert reward_for(golds) == reward


def test_public_labels_and_maths_get_their_rewards(public_data):
    with (public_data / "banking77/test.csv").open(encoding="utf-8-sig") as file:
        assert reward_for([row["category"] for row in csv.DictReader(file)]) == "label"
    assert reward_for([task.answer for task in rlkit.load_tasks(public_data / "math500/test.jsonl")]) == "math"


def test_a_custom_task_of_labels_is_scored_by_them_and_the_plan_says_so(llama, saved, tmp_path, capsys):
    path = saved("a.csv", delimited([("My bill is wrong", "billing"), ("Money back", "refund")]))
    job = ["task=custom", f"task.train={path}", f"model.path={llama}", f"output_dir={tmp_path / 'run'}"]
    rlkit.train([*job, "dry_run=true"])
    shown = " ".join(capsys.readouterr().out.split())
    assert "label x 1 (label was chosen to suit the answers)" in shown and "these labels: billing, refund." in shown
    small = ["trainer.steps=1", "trainer.prompts_per_step=2", "rollout.max_response_tokens=2", "algorithm=grpo"]
    rlkit.train([*job, *small, "task.instruction=One word."])
    assert {name for row in runs.rollouts(tmp_path / "run", 1) for name in row["scores"]} == {"label"}


@pytest.mark.parametrize(
    ("overrides", "rewards"),
    [
        ([], ["label"]),
        (["task.rewards.format.weight=0.1"], ["label", "format"]),
        (["task.rewards.format.weight=0.1", "task.rewards.math.seconds=9"], ["math", "format"]),
        (["task.rewards.format.weight=0.1", "task.rewards.math=false"], ["format"]),
        (["task.correct=math"], ["math"]),
    ],
)
def test_entries_beside_the_chosen_reward_keep_their_meaning(plan, saved, overrides, rewards):
    path = saved("a.csv", delimited([("a", "billing"), ("b", "refund")]))
    made = plan(f"task.train={path}", "task.rewards=auto", *overrides)
    assert [reward.name for reward in made.tasks.rewards] == list(made.settings.task.rewards) == rewards


def test_the_labels_are_all_of_trainings_unless_they_are_given(plan, saved):
    train, held_out = (
        saved(name, delimited([(gold, gold) for gold in golds.split()]))
        for name, golds in (("a.csv", "xx yy"), ("b.csv", "zz"))
    )
    job = [f"task.train={train}", f"task.eval={held_out}", "task.rewards=label"]
    assert plan(*job).tasks.scorers[None].instruction(build.trace().task).endswith("labels: xx, yy.")
    with pytest.raises(rlkit.ConfigError, match=re.escape("'zz' is not among task.rewards.label.labels")):
        plan(*job, "task.rewards.label.labels=[xx,yy]")

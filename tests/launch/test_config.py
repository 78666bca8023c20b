import itertools
import re

import pytest

import rlkit
from rlkit.launch.loader import CONF
from rlkit.rewards.auto import with_reward_chosen
from rlkit.rewards.scoring import Scorer
from tests.support import build

GROUPS = {group.name: sorted(file.stem for file in group.iterdir()) for group in CONF.iterdir() if group.is_dir()}
GROUPS["+rung"] = GROUPS.pop("rung")
PUBLIC_KEYS = """
    seed=1 dry_run=true output_dir=x plugins=[] model.path=x model.dtype=bf16 model.lora.rank=0 actor=policy
    task.train=x task.eval=null task.prompt_key=a.b task.answer_key=c task.rewards=math task.correct=math
    rollout.group_size=2 rollout.max_prompt_tokens=9 rollout.max_response_tokens=9 rollout.temperature=0.5
    rollout.top_p=0.9 rollout.max_staleness=0 trainer.steps=1 trainer.prompts_per_step=3 trainer.minibatches=3
    trainer.epochs=2 trainer.lr=1e-5 trainer.warmup_steps=1 trainer.lr_schedule=cosine trainer.weight_decay=0.1
    trainer.max_grad_norm=2 eval.samples=2 eval.temperature=1 eval.top_p=0.5 eval.max_response_tokens=5
    eval.max_prompts=5 trainer.micro_batch_tokens=64 trainer.eval_every=0 trainer.save_every=0
    trainer.keep_checkpoints=1 algorithm.clip_low=0.1 algorithm.clip_high=0.3 algorithm.advantage=grpo
    algorithm.loss=ppo algorithm.aggregator=constant algorithm.filters=[] algorithm.shapers=[] algorithm.weighters=[]
    algorithm.kl.coef=0.1 cluster.zero_stage=3 log.tokens=true
"""


def train_path(settings):
    (source,) = settings.task.train.values()
    return source.path


def algorithm(*overrides):
    return build.settings(*overrides).algorithm


@pytest.mark.slow
@pytest.mark.parametrize("choice", [f"{group}={name}" for group, names in GROUPS.items() for name in names])
def test_every_shipped_file_builds_and_takes_every_public_key(choice):
    settings = build.settings(choice, "task.train=x")
    build.algorithm(choice, "task.train=x")
    Scorer(with_reward_chosen(settings)[0].task, build.LIMITS, print)
    overridden = build.settings(choice, *PUBLIC_KEYS.split())
    assert (overridden.trainer.lr, overridden.trainer.minibatches, overridden.model.path) == (1e-5, 3, "x")


def test_dapo_is_grpo_with_four_changes():
    grpo, dapo = algorithm("algorithm=grpo"), algorithm()
    assert (grpo.clip_low, grpo.clip_high, list(grpo.aggregator)) == (0.2, 0.2, ["sequence_mean"])
    assert (grpo.filters, grpo.shapers, grpo.loss, grpo.kl.needs_reference) == ({}, {}, {"ppo": {}}, False)
    assert (dapo.clip_low, dapo.clip_high, list(dapo.aggregator)) == (0.2, 0.28, ["token_mean"])
    assert (list(dapo.filters), list(dapo.shapers)) == (["dynamic_sampling"], ["soft_overlong"])
    assert (dapo.loss, dapo.advantage) == ({"ppo": {"dual_clip": 10}}, grpo.advantage)


def test_a_model_brings_its_task_and_batch_and_the_command_line_wins():
    settings = build.settings("algorithm=dapo", "model=qwen3_4b")
    rollout, trainer = settings.rollout, settings.trainer
    assert "DAPO-Math" in train_path(settings)
    assert (settings.model.dtype, settings.model.chat_template_kwargs) == ("bf16", {"enable_thinking": False})
    assert (rollout.max_prompt_tokens, rollout.max_response_tokens, rollout.group_size) == (2048, 8192, 16)
    assert (trainer.prompts_per_step, trainer.minibatches, trainer.lr) == (128, 4, 1e-6)
    for arguments in itertools.permutations(["model=qwen3_4b", "task=arithmetic"]):
        assert train_path(build.settings(*arguments)) == "generated"


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["S=a"], {"a": {}}),
        (["S=[b,a]"], {"b": {}, "a": {}}),
        (["S={a:{x:1}}"], {"a": {"x": 1}}),
        (["S=[]"], {}),
        (["S={}"], {}),
        (["S=null"], {}),
        (["~S"], {}),
        (["S.soft_overlong.cache=5"], {"soft_overlong": {"cache": 5}}),
        (["+S.soft_overlong.cache=5"], {"soft_overlong": {"cache": 5}}),
        (["S.soft_overlong.cache=5", "S.soft_overlong.factor=2"], {"soft_overlong": {"cache": 5, "factor": 2}}),
        (["S.a.x=1"], {"soft_overlong": {}, "a": {"x": 1}}),
        (["S.a={}"], {"soft_overlong": {}, "a": {}}),
        (["S.a=null"], {"soft_overlong": {}, "a": {}}),
        (["S.a="], {"soft_overlong": {}, "a": {}}),
        (["+S={a:{}}"], {"soft_overlong": {}, "a": {}}),
        (["S.soft_overlong=false"], {}),
        (["~S.soft_overlong"], {}),
        (["S=[a,b]", "S.b.x=1", "S.a=false"], {"b": {"x": 1}}),
        (["S=a", "S.a.x=1"], {"a": {"x": 1}}),
    ],
)
def test_slot_rules(overrides, expected):
    shapers = algorithm(*(override.replace("S", "algorithm.shapers") for override in overrides)).shapers
    assert list(shapers.items()) == list(expected.items())


def test_replacing_an_entry_leaks_none_of_its_parameters():
    assert algorithm("algorithm.loss=other").loss == {"other": {}}
    assert algorithm("algorithm.loss=ppo").loss == algorithm("algorithm.loss.ppo={}").loss == {"ppo": {}}


@pytest.fixture
def files(tmp_path):
    def write(**texts):
        for name, text in texts.items():
            (path := tmp_path / f"{name.replace('__', '/')}.yaml").parent.mkdir(exist_ok=True)
            path.write_text(text)
        return ["--config-dir", str(tmp_path)]

    return write


def test_a_schedule_replaces_a_number_or_a_schedule(files):
    linear = files(algorithm__mine="defaults: [dapo, _self_]\nkl: {coef: {linear: [[0, 1], [1, 0]]}}")
    assert algorithm(*linear, "algorithm=mine").kl.coef.at(0.5) == 0.5
    for assignment in ("={stages:[[0,3]]}", ".stages=[[0,3]]", "=3"):
        assert algorithm(*linear, "algorithm=mine", f"algorithm.kl.coef{assignment}").kl.coef.at(0.5) == 3
        assert algorithm(f"algorithm.kl.coef{assignment}").kl.coef.at(0.5) == 3
    over = files(algorithm__next="defaults: [mine, _self_]\nkl: {coef: {stages: [[0, 3]]}}")
    assert algorithm(*over, "algorithm=next").kl.coef.at(0.5) == 3


def test_a_slot_follows_its_rules_through_its_parent_and_in_a_file(files):
    assert algorithm("algorithm={filters:{}}").filters == {}
    found = files(algorithm__mine="defaults: [dapo, _self_]\nloss: {ppo: {}}")
    assert algorithm(*found, "algorithm=mine").loss == {"ppo": {}}


def test_a_users_group_files_are_found(files):
    found = files(algorithm__mine="defaults: [dapo, _self_]\nclip_high: 0.4\nfilters: []", model__mine="path: here")
    settings = build.settings(*found, "algorithm=mine", "model=mine")
    assert (settings.algorithm.clip_high, settings.algorithm.filters, settings.model.path) == (0.4, {}, "here")
    assert list(settings.algorithm.shapers) == ["soft_overlong"]


BODY = """
algorithm: {loss: {other: {x: 1}}, filters: {}, shapers: {extra: null}}
task: {rewards: [math, last_number]}
trainer: {lr: 3e-5}
"""


@pytest.mark.parametrize("how", ["--config-name=whole", "+experiment=part"])
def test_a_users_experiment_file(files, how):
    found = files(
        whole=f"defaults: [config, override model: qwen3_4b, override task: arithmetic, _self_]{BODY}",
        experiment__part="# @package _global_\n"
        f"defaults: [override /model: qwen3_4b, override /task: arithmetic]{BODY}",
    )
    settings = build.settings(*found, how, "seed=4")
    assert (settings.seed, settings.trainer.lr, settings.model.path) == (4, 3e-5, "Qwen/Qwen3-4B")
    assert (train_path(settings), list(settings.task.rewards)) == ("generated", ["math", "last_number"])
    assert (settings.algorithm.loss, settings.algorithm.filters) == ({"other": {"x": 1}}, {})
    assert list(settings.algorithm.shapers) == ["soft_overlong", "extra"]


@pytest.mark.parametrize(
    "path", ["my runs/é (2)/a.jsonl", "it's/数据.jsonl", "a=b/c.jsonl", "data (1)", "2025_01_02", "0.20"]
)
def test_paths_need_no_quoting(path):
    settings = build.settings(f"task.train={path}", f"plugins=[{path}.py,other]")
    assert (train_path(settings), settings.plugins) == (path, [f"{path}.py", "other"])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("algorithm.clip_hihg=1", "algorithm.clip_hihg: unknown key. Did you mean 'algorithm.clip_high'?"),
        ("+algorithm.clip_hihg=1", "algorithm.clip_hihg: unknown key. Did you mean 'clip_high'?"),
        ("lr=1", "Did you mean 'trainer.lr'?"),
        ("algoritm=grpo", "Did you mean 'algorithm'?"),
        ("algorithm=dapoo", "algorithm: there is no 'dapoo'. Did you mean 'dapo'?"),
        ("algorithm.advantage=grpoo", "algorithm.advantage: unknown advantage 'grpoo'. Did you mean 'grpo'?"),
        ("task.rewards=maths", "task.rewards: unknown reward 'maths'. Did you mean 'math'?"),
        ("algorithm.shapers.soft_overlong.cach=4", "soft_overlong.cach: unknown key. Did you mean 'cache'?"),
        ("algorithm.shapers.soft_overlong=4", "algorithm.shapers.soft_overlong: must be a mapping"),
        ("algorithm.shapers.soft_overlong.cache=-1", "cache is -1, but must be from 0"),
        ("algorithm.shapers.soft_overlong.cache=49", "rollout.max_response_tokens (48)"),
        ("algorithm.filters.dynamic_samplng=false", "Did you mean 'dynamic_sampling'?"),
        ("model=Qwen/Qwen3-4B", "Use model.path=Qwen/Qwen3-4B"),
        ("task.train=", "task.train was given no value"),
        ("task.train=[a] task.train.split=x", "task.train is a list"),
        ("algorithm.filters=3", "algorithm.filters: must be a name"),
        ("algorithm.advantage=[]", "algorithm.advantage: takes one entry and has none"),
        ("algorithm.advantage.other.x=1", "takes one entry and has grpo, other"),
        ("algorithm.kl.coef={linear:[[0.5,1]]}", "algorithm.kl.coef: needs fractions"),
        ("algorithm.kl.coef=-1", "must not be negative"),
        ("algorithm.clip_high=0.2,0.28", "--multirun"),
        ("task.rewards.last_number.weight=heavy", "task.rewards.last_number.weight: must be a number"),
        ("task.correct=math", "task.correct names 'math', which is not in task.rewards"),
        ("task.generator.arithmetic.level=9", "task.generator.arithmetic.level"),
        ("trainer.steps=many", "trainer.steps: should be a valid integer"),
        ("trainer.steps=true", "'steps' takes a number"),
        ("trainer.lr=nan", "trainer.lr"),
        ("trainer.lr=${nowhere}", "trainer.lr"),
        ("trainer.minibatches=33", "a step has only 32 traces"),
        ("trainer.steps=0 task.eval=null", "only evaluates"),
        ("trainer=3", "trainer: must be a mapping"),
        ("rollout.group_size=1 algorithm=grpo", "rollout.group_size must be 2 or more"),
        ("rollout.temperature=0", "rollout.temperature"),
        ("rollout.max_response_tokens=null", "rollout.max_response_tokens"),
        ("cluster.zero_stage=4", "cluster.zero_stage"),
        ("cluster.device=tpu", "PyTorch sees no 'tpu'"),
        ("task=custom", "task.train has no value"),
        ("task=custom task.train=nowhere.jsonl", "task.train: there is no file nowhere.jsonl"),
        ("plugins=[nowhere.py]", "nowhere.py"),
        ("plugins=[nowhere]", "No module named 'nowhere'"),
        ("model.path=/no/where", "model.path: there is no folder /no/where"),
        ("steps", "An override is written key=value"),
        ("--config-name=nowhere", "no config file nowhere.yaml"),
        ("--config-dir=/no/where", "no config folder"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing_behind(overrides, message, tmp_path):
    with pytest.raises(rlkit.ConfigError, match=re.escape(message)):
        rlkit.train([*overrides.split(), f"output_dir={tmp_path / 'run'}"])
    assert not (tmp_path / "run").exists()


def test_broken_yaml_is_named_with_its_line(files):
    with pytest.raises(rlkit.ConfigError, match=r"(?s)broken.yaml.*line 2"):
        build.settings(*files(algorithm__broken="a: 1\nb: c: d"), "algorithm=broken")


@pytest.mark.parametrize(("typed", "meant"), [("dpao", "dapo"), ("gpro", "grpo"), ("DAPO", "dapo"), ("pop", "ppo")])
def test_swapped_letters_and_another_case_suggest_the_name_with_those_letters(typed, meant):
    with pytest.raises(rlkit.ConfigError, match=f"Did you mean '{meant}'"):
        build.settings(f"algorithm={typed}")


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["R=j.py:judge", "R.judge.url=X", "+R.judge.a.b=1"], {"j.py:judge": {"url": "X", "a": {"b": 1}}}),
        (["R=[my.pkg:judge,math]", "R.judge={weight:2}"], {"my.pkg:judge": {"weight": 2}, "math": {}}),
        (["R=verl.py", "R.compute_score.weight.linear=[[0,1]]"], {"verl.py": {"weight": {"linear": [[0, 1]]}}}),
        (["R=j.py:judge", "+R={judge:{url:X}}"], {"j.py:judge": {"url": "X"}}),
        (["R=[j.py:judge,math]", "R.judge=false"], {"math": {}}),
        (["R=[j.py:judge,math]", "~R.judge"], {"math": {}}),
    ],
)
def test_a_reward_given_by_path_takes_parameters_under_its_short_name(overrides, expected):
    rewards = build.settings(*(override.replace("R", "task.rewards", 1) for override in overrides)).task.rewards
    assert list(rewards.items()) == list(expected.items())

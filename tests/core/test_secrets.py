import json
import os
import shutil
import sys
import traceback
from pathlib import Path

import pytest
import yaml
from omegaconf import OmegaConf

import rlkit
from rlkit.config import slots
from rlkit.core import secrets
from rlkit.core.secrets import credentials
from rlkit.launch.entry import compose, launch
from rlkit.records.checkpoint.store import _describe
from rlkit.report import main as report
from tests.support import runs

KEY, NEW_KEY = "q7Zk-first-31415926", "m2Xv-second-27182818"
JUDGE = """
import rlkit

@rlkit.reward("judge")
class Judge:
    def __init__(self, api_key=None, url="", headers=None, note="", fails=False):
        self.given, self.fails = [api_key, url, headers, note], fails

    def __call__(self, trace):
        print("asking with", self.given)
        if self.fails:
            raise ValueError(f"401 for {self.given}")
        return len(trace.response) % 2

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        assert "oc.env" not in str(state)
"""
# Each key's name and the value's form are all that there is to go by.
PLACES = [
    "api_key=${oc.env:VALUE}",
    "note=${oc.env:JUDGE_KEY}",
    "api_key=@@",
    "url='https://judge.test/v1?mode=a&key=@@'",
    "url='https://me:${oc.env:VALUE}@judge.test/v1'",
    "headers={Authorization:'Bearer @@'}",
    "note='use ${oc.env:JUDGE_KEY} here'",
]


@pytest.fixture
def judged(job, digits, tmp_path):
    (tmp_path / "judge.py").write_text(JUDGE)
    return [*job, f"plugins=[{tmp_path / 'judge.py'}]", "task.rewards=judge", f"task.eval={digits}", "trainer.steps=1"]


@pytest.mark.parametrize("place", ["note=${oc.env:VALUE}", f"api_key={KEY}"])
def test_a_key_in_a_sources_own_reward_is_hidden_too(judged, place, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("VALUE", KEY)
    rlkit.train([*judged, "task.train.rewards=judge", f"task.train.rewards.judge.{place}"])
    assert holding(tmp_path / "run", KEY) == [] and KEY not in capsys.readouterr().out


def given(place, key, monkeypatch):
    for variable in ("VALUE", "JUDGE_KEY"):
        if variable in place:
            monkeypatch.setenv(variable, key)
    return f"task.rewards.judge.{place.replace('@@', key)}"


def holding(folder, *keys):
    return sorted(name for name, data in runs.contents(folder).items() if any(k.encode() in data for k in keys))


@pytest.mark.slow
@pytest.mark.parametrize("place", PLACES)
def test_no_file_and_no_output_holds_a_key_and_a_new_one_resumes(judged, tmp_path, monkeypatch, capfd, place):
    rlkit.train([*judged, given(place, KEY, monkeypatch)])
    assert len(rlkit.train([*judged, given(place, NEW_KEY, monkeypatch), "trainer.steps=2"]).metrics) == 3
    monkeypatch.undo()
    report([str(tmp_path / "run")])
    shown = "".join(capfd.readouterr())
    assert "asking with" in shown and KEY not in shown and NEW_KEY not in shown
    assert holding(tmp_path / "run", KEY, NEW_KEY) == [] and "${oc.env:" in (tmp_path / "run/config.yaml").read_text()


@pytest.mark.slow
def test_a_saved_config_runs_again_once_the_variable_that_it_names_is_set(judged, tmp_path, monkeypatch):
    rlkit.train([*judged, f"task.rewards.judge.url='http://a/?x=1&token={KEY}'"])
    again = ["--config-dir", str(tmp_path / "run")]
    with pytest.raises(rlkit.ConfigError, match=r"judge.url: the environment variable RLKIT_JUDGE_URL is not set"):
        compose(again)
    monkeypatch.setenv("RLKIT_JUDGE_URL", NEW_KEY)
    assert compose(again)["task"]["rewards"]["judge"]["url"] == f"http://a/?x=1&token={NEW_KEY}"


@pytest.mark.slow
def test_paths_numbers_and_other_text_from_variables_are_part_of_the_experiment(judged, digits, tmp_path, monkeypatch):
    values = {"DATA": str(digits), "RATE": "0.002", "JUDGE": "judge-2024-08-06"}
    for name, value in values.items():
        monkeypatch.setenv(name, value)
    judged += ["task.train=${oc.env:DATA}", "trainer.lr=${oc.env:RATE}", "task.rewards.judge.note=${oc.env:JUDGE}"]
    rlkit.train(judged)
    saved = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert (saved["task"]["train"], saved["trainer"]["lr"]) == (str(digits), "0.002")
    assert holding(tmp_path / "run", values["JUDGE"]) == []  # for all that rlkit can tell, it is a key
    monkeypatch.setenv("RATE", "0.003")
    monkeypatch.setenv("JUDGE", "judge-2025-01-01")
    with pytest.raises(rlkit.ConfigError, match=r"(?s)task.rewards: was .*trainer.lr: was 0.002, is now 0.003"):
        rlkit.train([*judged, "trainer.steps=2"])


@pytest.mark.slow
def test_a_sweep_and_hydras_own_files_hold_no_key(judged, tmp_path, monkeypatch, capfd):
    places = [given(PLACES[1], KEY, monkeypatch), given(PLACES[2], NEW_KEY, monkeypatch)]
    hydras = ["hydra.output_subdir=.hydra", "hydra.sweep.subdir=${hydra.job.num}"]
    assert launch(["-m", *judged, *places, *hydras, "task.rewards.judge.fails=false,true"]) == 1
    assert launch([*judged, *places, "--cfg", "job", "--resolve"]) == 0
    shown = "".join(capfd.readouterr())
    assert "401 for" in shown and KEY not in shown and NEW_KEY not in shown and "OVERRIDES" not in shown
    assert (tmp_path / "run/0/.hydra/overrides.yaml").exists() and holding(tmp_path / "run", KEY, NEW_KEY) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "mistake",
    [
        ["task.rewards.judge.api_key=@@", "task.rewards.judge.fails=true"],
        ["task.rewards.judge api_key=@@"],
        ["task.rewards=[{judge:{api_key:@@}},7]"],
        ["+models.a.path=a", "+models.a.url='http://me:@@@a/v1'"],
        ["trainer.lr=${oc.env:JUDGE_KEY}"],
    ],
)
def test_an_error_and_its_causes_hold_no_key(judged, monkeypatch, mistake):
    if "JUDGE_KEY" in mistake[0]:
        monkeypatch.setenv("JUDGE_KEY", KEY)
    with pytest.raises(rlkit.RunError) as raised:
        rlkit.train([*judged, *(part.replace("@@", KEY, 1) for part in mistake)])
    assert KEY not in "".join(traceback.format_exception(raised.value))


@pytest.mark.slow
def test_weights_and_biases_gets_no_key(judged, tmp_path, monkeypatch, request):
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "CACHE_DIR": tmp_path, "CONFIG_DIR": tmp_path}
    for name, value in settings.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    import wandb

    request.addfinalizer(wandb.teardown)
    monkeypatch.setattr(sys, "argv", ["rlkit", *judged, f"task.rewards.judge.api_key={KEY}", "log.wandb=trial"])
    rlkit.train(sys.argv[1:])
    assert any(name.endswith(".wandb") for name in holding(tmp_path / "run", "RLKIT_JUDGE_API_KEY"))
    assert holding(tmp_path / "run", KEY) == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["api_key", "note"])
def test_a_run_that_was_stored_with_a_key_resumes_and_does_not_repeat_it(tmp_path, monkeypatch, capfd, name):
    def edit(path, old, new):
        text = Path(path).read_text()
        assert old in text
        Path(path).write_text(text.replace(old, new))

    monkeypatch.chdir(shutil.copytree(runs.ROOT / "tests/records/checkpoint/stored/format_1", tmp_path / "copy"))
    edit("plugin.py", "    calls = 0\n", f"    calls = 0\n    {name}: str\n")
    edit("run/config.yaml", "threads: 0", f"threads: 0\n      {name}: {KEY}")
    for file in ("run/run.json", state := "run/checkpoints/step_2/state.json"):
        edit(file, '"threads": 0', f'"threads": 0, "{name}": "{KEY}"')
    manifest = json.loads((path := Path(state).with_name("manifest.json")).read_text())
    manifest["files"]["state.json"] = _describe(Path(state))
    path.write_text(json.dumps(manifest))

    monkeypatch.setenv("JUDGE_KEY", NEW_KEY)
    command = ["--config-dir", "run", "output_dir=run", f"task.rewards.tally.{name}=${{oc.env:JUDGE_KEY}}"]
    with pytest.raises(rlkit.ConfigError, match="weight") as refusal:
        rlkit.train([*command, "trainer.steps=3", "task.rewards.tally.weight=2"])
    assert rlkit.train([*command, "trainer.steps=3"]).metrics[-1]["step"] == 3
    report(["run"])
    assert KEY not in "".join([*capfd.readouterr(), str(refusal.value)])
    assert holding(Path("run"), KEY, NEW_KEY) == ["checkpoints/step_2/state.json"]


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("password", "pw1", "#"),
        ("password", 1234, "#"),
        ("apiKey", r"a\"b${c}\\", "#"),
        ("token", "abcdefghijklmnop", "#"),
        ("api_keys", ["one", "two"], ["#", "#"]),
        ("headers", {"X-Team": "a1b2c3d4e5f6a7b8c9", "Accept": "text/plain"}, {"X-Team": "#", "Accept": "text/plain"}),
        ("headers", ["X-Api-Key: abc-123-def"], ["X-Api-Key: #"]),
        ("dsn", "postgres://me:p@ss@db/main", "postgres://me:#@db/main"),
        ("command", r"judge --api-key abc123 --fast \sk-abcdefgh123", r"judge --api-key # --fast \#"),
        ("key", "reward_model.ground_truth", None),
        ("answer_key", "Answer-2024", None),
        ("stop_token", "<|im_end|>", None),
        ("token", "<answer>", None),
        ("secret", "apple", None),
        ("max_tokens", 100000000, None),
        ("credentials", __file__, None),
        ("rubric", r"The key: be brief. A bearer of ${news}, a basic understanding \${x}", None),
        ("revision", "3f2a9c1d3f2a9c1d3f2a9c1d3f2a9c1d3f2a9c1d", None),
    ],
)
def test_what_is_a_secret_and_that_the_stored_form_resolves_to_what_was_given(name, value, expected):
    def config(value):
        return {"task": {"rewards": {"judge": {name: value}}}}

    before = dict(os.environ)
    with secrets.launching():
        compared, stored = secrets.compared(config(value)), secrets.stored(config(value))
        resolved = OmegaConf.to_container(OmegaConf.create(stored), resolve=True)
    assert json.dumps(compared).replace("[secret]", "#") == json.dumps(config(expected or value))
    assert resolved == config("1234" if value == 1234 else value) and dict(os.environ) == before


@pytest.mark.parametrize(
    ("variable", "value", "is_stored", "is_compared"),
    [
        ("OPENAI_KEY_PROD", "abcDEF123456xyz", False, False),
        ("DATABASE", "postgres://me:pw12345x@db/main", False, True),
        ("MY_SECRET", "topsecret", False, True),
        ("TOKEN_BUDGET", "100000000", True, True),
        ("KEY_FILE", "not/written-yet.json", True, True),
        ("MODE", "strict_match", True, True),
    ],
)
def test_a_variable_under_a_parameter_whose_name_says_nothing(monkeypatch, variable, value, is_stored, is_compared):
    def forms(value):
        monkeypatch.setenv(variable, value)
        config = compose([f"task.rewards.judge.x=${{oc.env:{variable}}}"])
        return [form(config)["task"]["rewards"]["judge"]["x"] for form in (secrets.stored, secrets.compared)]

    (stored, compared), (_, other) = forms(value), forms(value[:-1] + "7")
    assert stored == (value if is_stored else f"${{oc.env:{variable}}}")
    assert (compared != other) == is_compared and (value in compared) == is_stored


@pytest.mark.parametrize("slot", slots.SINGLE + slots.MULTIPLE)
def test_whatever_is_set_under_a_slot_is_a_components_parameter(slot):
    assert credentials.is_parameter(f"{slot}.mine.token") and not credentials.is_parameter(slot)

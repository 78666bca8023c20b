import re
from importlib.util import find_spec
from pathlib import Path

import pytest

import rlkit
from rlkit.model.generate.stop_tokens import template_stop_ids
from rlkit.model.pretrained import Pretrained
from tests.support import runs
from tests.support.models import tiny

TURNS = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}ENDING{% endfor %}"
ENDINGS = {
    "cohere2": {"<|END_OF_TURN_TOKEN|>"},  # and not the <|END_RESPONSE|> before it
    "gemma3": {"<end_of_turn>"},
    "gemma4": {"<turn|>", "<|tool_response>"},
    "glm4moe": {"<|user|>"},
    "gptoss": {"<|return|>", "<|call|>"},  # and not <|end|>, which ends its reasoning too
    "inkling": {"<|content_model_end_sampling|>"},
    "llama3_1": {"<|eot_id|>"},
    "mistral": set(),
    "phi3": {"<|end|>"},
    "qwen3": {"<|im_end|>"},
    "smolvlm": {"<end_of_utterance>"},
}


def toy_with(folder, template, *, special=True, **config):
    """It has the token <eot>, which is not among its stop ids."""
    tokenizer = tiny.make_tokenizer(list("abu:1234"), template)
    tokenizer.add_tokens(["<eot>"], special_tokens=special)
    return tiny.make_model(folder, tokenizer=tokenizer, **config), tokenizer


@pytest.mark.parametrize("family", ENDINGS)
def test_the_end_of_a_turn_is_found_in_real_templates(family):
    if not (trl := find_spec("trl")):
        pytest.skip("the templates come with TRL")
    template = (Path(trl.origin).parent / f"chat_templates/{family}.jinja").read_text()
    tokenizer = tiny.make_tokenizer(template=template)
    tokenizer.add_tokens(sorted(set(re.findall(r"<[^<>\s'\"{}]{2,40}>|\[/?[A-Z_]{4,}\]", template))))
    found = template_stop_ids(tokenizer, {}, frozenset({tiny.EOS}))
    assert set(tokenizer.convert_ids_to_tokens(list(found))) == ENDINGS[family]


@pytest.mark.parametrize("template", [None, TURNS.replace("ENDING", "ab"), TURNS.replace("ENDING", "<eot></s>")])
def test_nothing_is_added_where_a_turn_ends_in_plain_text_or_in_a_declared_token(tmp_path, template):
    assert Pretrained(str(toy_with(tmp_path, template)[0])).stop_ids == {tiny.EOS, tiny.END}


@pytest.mark.parametrize(
    ("ending", "special", "config", "override", "more"),
    [
        ("<eot>", True, {}, "seed=0", ["<eot>"]),
        ("{{ closing }}", False, {}, "+model.chat_template_kwargs.closing='<eot>'", ["<eot>"]),
        ("<eot>", True, {"family": "bloom"}, "seed=0", ["<eot>"]),  # which transformers' own generation samples
        ("</s>", True, {}, "model.stop_tokens=['<eot>',u,4]", ["<eot>", "u", "b"]),
    ],
)
def test_a_reply_ends_at_the_first_stop_token(job, tmp_path, ending, special, config, override, more):
    folder, tokenizer = toy_with(tmp_path / "model", TURNS.replace("ENDING", ending), special=special, **config)
    options = ["trainer.steps=1", "log.tokens=true", "rollout.group_size=32", "rollout.temperature=3"]
    rlkit.train([*job, f"model.path={folder}", override, *options])
    stops, endings = {"</s>", "<end>", *more}, set()
    for row in runs.rollouts(tmp_path / "run", 1):
        (branch,) = row["branches"]
        *said, last = tokenizer.convert_ids_to_tokens(branch["tokens"][branch["mask"].index(1) :])
        assert stops.isdisjoint(said) and (row["stop"] == "done") == (last in stops)
        endings.add(last)
    assert endings >= stops


@pytest.mark.parametrize(
    ("token", "problem"),
    [("'a:'", "'a:' is not a single token"), ("z", "'z' is not a single token"), (12, "cannot sample the id 12")],
)
def test_a_stop_token_that_cannot_be_sampled_is_refused_in_a_dry_run(job, token, problem):
    with pytest.raises(rlkit.ConfigError, match=f"model.stop_tokens: .*{problem}"):
        rlkit.train([*job, "dry_run=true", f"model.stop_tokens=[{token}]"])


def test_further_stop_tokens_leave_the_fingerprint_that_a_stored_run_has(toy):
    assert Pretrained(str(toy), stop_tokens=["u"]).fingerprint() == Pretrained(str(toy)).fingerprint()

"""Rows with replies, and the loss and gradient that TRL's SFTTrainer and DPOTrainer get on them."""

import functools
import tempfile

import pytest
import torch

from rlkit.algorithm.logprob_scorer import LogprobScorer
from rlkit.algorithm.updates import UpdatePlanner
from rlkit.records.terminal import Terminal
from rlkit.run.plan import make_plan
from tests.support import build, naive
from tests.support.models import tiny

# The tiny template, with the marks by which TRL finds the assistant's tokens.
MARKED = tiny.TEMPLATE.replace(
    "{{ m.content }}{{ eos_token }}",
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{{ eos_token }}{% endgeneration %}"
    "{% else %}{{ m.content }}{{ eos_token }}{% endif %}",
)


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


OPENING = [{"role": "system", "content": "Keep it short."}, user("Hi"), assistant("Hello.")]
TEXTS = [  # of very unequal lengths, with replies that begin alike, and one that is the beginning of another
    ("Name a colour.", "Red.", "Round, like a ball or like the moon when it is full."),
    ("Name a colour, please.", "Blue is one. " * 9, "Blue"),
    ("2+2?", "4", "5"),
    ("Why is the sky blue? " * 4, "Light scatters.", "Light scatters. Or it is paint."),
    ("?", "!", "No."),
]
ROWS = {
    "chat": [{"messages": [*OPENING[: 3 * (n % 2)], user(q), assistant(a)]} for n, (q, a, _) in enumerate(TEXTS)],
    "completion": [{"prompt": [*OPENING, user(q)], "completion": [assistant(a)]} for q, a, _ in TEXTS],
    "pairs": [{"prompt": [user(q)], "chosen": [assistant(a)], "rejected": [assistant(b)]} for q, a, b in TEXTS],
}


def job(layout, folder, path):
    """One step on all the rows."""
    algorithm = "algorithm=dpo" if layout == "pairs" else "algorithm=sft"
    data = "task=custom", f"task.train={path}", f"trainer.prompts_per_step={len(TEXTS)}"
    return [algorithm, f"model.path={folder}", *data, "cluster.device=cpu", "trainer.steps=1"]


def moved(model):
    """So that the policy is not the reference."""
    generator = torch.Generator().manual_seed(0)
    return {name: p.detach() + 0.02 * torch.randn(p.shape, generator=generator) for name, p in model.named_parameters()}


@functools.cache
def by_trl(layout, folder):
    """The loss, the gradient and the logged metrics, of the `moved` model."""
    import trl
    from datasets import Dataset

    model, rows, tokenizer = tiny.load(folder), ROWS[layout], tiny.make_tokenizer(template=MARKED)
    model.load_state_dict(moved(model), strict=False)
    with tempfile.TemporaryDirectory() as output:
        common = {"output_dir": output, "bf16": False, "gradient_checkpointing": False, "use_cpu": True}
        data = {"train_dataset": Dataset.from_list(rows), "processing_class": tokenizer}
        if layout == "pairs":
            trainer = trl.DPOTrainer(model, tiny.load(folder), trl.DPOConfig(**common, report_to="none"), **data)
        else:
            config = trl.SFTConfig(**common, report_to="none", assistant_only_loss=layout == "chat")
            trainer = trl.SFTTrainer(model, config, **data)
    trainer.model.train()
    loss = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
    metrics = {name: values[-1] for name, values in trainer._metrics["train"].items()}
    return loss.item(), naive.gradient(trainer.model, loss), metrics


def planned(overrides):
    return make_plan(build.settings(*overrides), Terminal())


def assert_equals_trl(check, plan, layout, folder):
    """`check` is a `GradientCheck`, whose cluster has the `moved` weights and the folder's as its reference."""
    (examples,) = plan.data.examples.values()
    groups, context = [examples[index].traces for index in range(len(examples))], build.context()
    trainer = plan.settings.trainer.model_copy(update={"lr": 0})
    planner = UpdatePlanner(trainer, plan.algorithm, LogprobScorer(check.cluster, True), 0)
    (update,) = build.wait(planner.plan(groups, build.wait(planner.credit(groups, context)), context))
    outcome, found = check.apply(update)

    loss, expected, metrics = by_trl(layout, folder)
    assert outcome.totals.loss == pytest.approx(loss, rel=1e-5)
    assert naive.norm({name: found[name].cpu() - grad for name, grad in expected.items()}) < 1e-5 * naive.norm(expected)
    assert max((found[name].cpu() - grad).abs().max() for name, grad in expected.items()) < 1e-5
    held_out = build.wait(planner.held_out(groups, context))
    assert held_out.pop("loss") == pytest.approx(loss, rel=1e-5)
    if layout == "pairs":
        assert 0 < metrics["rewards/accuracies"] < 1
        wanted = {"dpo/margin": metrics["rewards/margins"], "dpo/accuracy": metrics["rewards/accuracies"]}
        assert outcome.totals.sequence_means == pytest.approx(wanted, abs=1e-5) == held_out

"""Playing episodes outside a run, on a real sampler or on one that says what it is told to."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np

import rlkit
from rlkit.config.plugins import load_plugins
from rlkit.core.protocols import Completion, Sampling
from rlkit.data.templating.prompt_template import PromptTemplate
from rlkit.envs.spec import EnvSpec
from rlkit.rewards.scoring import Scorer
from rlkit.rollout.dispatch import Dispatcher
from rlkit.rollout.named_models import ModelLimits
from rlkit.rollout.runner import RolloutRunner, SourceTask
from tests.support import build, runs
from tests.support.models import tiny


def real_template(name):
    return (Path(find_spec("trl").origin).parent / f"chat_templates/{name}.jinja").read_text()


def qwen_tokenizer(template="qwen3"):
    """Bytes, with Qwen3's added tokens and one of its real templates."""
    tokenizer = tiny.make_tokenizer(template=real_template(template))
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.add_tokens([f"<{end}{tag}>" for tag in ("think", "tool_call", "tool_response") for end in ("", "/")])
    return tokenizer


class Scripted:
    """Turn n of every episode gets `replies[n]`, as text that is followed by `stop`, or as ids."""

    def __init__(self, tokenizer, replies, stop="</s>"):
        self.stop = tokenizer.convert_tokens_to_ids(stop)
        self.replies = [
            [*tokenizer.encode(reply, add_special_tokens=False), self.stop] if isinstance(reply, str) else reply
            for reply in replies
        ]
        self.batches = []

    async def generate(self, requests, sampling):
        whole = self.replies[len(self.batches) % len(self.replies)]
        self.batches.append(requests)
        cut = [np.array(whole[: request.limit(sampling)], np.int32) for request in requests]
        return [
            [Completion(tokens, -np.ones(len(tokens), np.float32), len(tokens) == len(whole)) for _ in request.seeds]
            for request, tokens in zip(requests, cut, strict=True)
        ]

    def end_session(self, session):
        pass


def runner(sampler, tokenizer, *overrides, samples=1, fixed_batches=True):
    load_plugins([str(runs.PLUGINS)])
    settings = build.settings("task.rewards=checksum", "rollout.max_response_tokens=400", *overrides)
    env, rollout = EnvSpec(settings, build.LIMITS), settings.rollout
    config = env.episode_config(tokenizer, PromptTemplate(), None)
    scorer = Scorer(settings.task, build.LIMITS, print)
    dispatcher = Dispatcher(sampler, Sampling(rollout.max_response_tokens, rollout.temperature), True, fixed_batches)
    tasks = {"": SourceTask(env.environment, config, scorer, True)}
    return RolloutRunner("policy", dispatcher, tasks, samples, {}, ModelLimits(10**6, None))


def play(sampler, tokenizer, *overrides, questions=("q",), samples=1, context=None):
    playing = runner(sampler, tokenizer, *overrides, samples=samples)
    tasks = [rlkit.Task([{"role": "user", "content": text}], "1") for text in questions]
    prompts = [playing.task("").config.renderer.prompt(task) for task in tasks]
    return build.wait(playing.play(prompts, np.random.default_rng(0), context or build.context()))

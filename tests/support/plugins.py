"""Components that the tests load as a user's plugin file."""

import random
import zlib

import rlkit


@rlkit.reward("checksum")
def checksum(trace):
    """Differs between almost any two responses."""
    return zlib.crc32(trace.branches[0].tokens.tobytes()) % 1000 / 1000


@rlkit.reward("constant")
def constant(trace, *, value: float = 0.0):
    return value


@rlkit.reward("echo")
def echo(trace):
    return float(trace.response.startswith(trace.task.answer))


@rlkit.reward("even_rows_vary")
def even_rows_vary(trace):
    return 0.0 if trace.task.info["row"] % 2 else checksum(trace)


@rlkit.loss("scaled_ppo")
def scaled_ppo(tokens: rlkit.LossInputs, clip: rlkit.ClipRange, *, scale: float = 1.0):
    r, a = tokens.ratio, tokens.advantages
    return -scale * (r * a).minimum(r.clamp(1 - clip.low, 1 + clip.high) * a)


@rlkit.reward("fails_at")
def fails_at(trace, context, *, step: int):
    return checksum(trace) / (context.step != step)


@rlkit.reward("sometimes")
def sometimes(trace):
    return None if trace.length % 2 else checksum(trace)


@rlkit.reward("dice")
def dice(trace, context):
    return random.random() + context.rng.random()


@rlkit.shaper("breaks")
def breaks(group, context):
    return {1: [trace.reward for trace in group]}[context.step]


@rlkit.loss("not_a_number")
def not_a_number(tokens):
    return tokens.logprobs * float("nan")

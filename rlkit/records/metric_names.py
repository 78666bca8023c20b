"""The metrics that an evaluation can give, known before it runs, so that a misspelt one is refused early."""

import ast
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

from rlkit.config.components import Component
from rlkit.config.settings import Settings
from rlkit.core.errors import ConfigError, suggest
from rlkit.core.probes import PROBES

_OF_ANY_PART = (
    *("prompts", "unscored_traces", "accuracy", "accuracy_low", "accuracy_high", "reward/mean"),
    *("response/length_mean", "response/truncated_fraction", "response/same_answer_fraction"),
)
_LOGGED = (
    *("response/unanswered_fraction", "verifier/timeout_fraction", "sandbox/timeout_fraction", "tool/error_fraction"),
    *(f"episode/{name}" for name in ("turns_mean", "branches_mean", "calls_mean")),
    *("episode/out_of_turns_fraction", "episode/error_fraction"),
)
_LOGARITHMS = ("math", "np", "numpy", "torch", "logging", "logger")  # whose `log` is not the context's


def check_evaluation_metric(
    key: str, name: str, settings: Settings, rewards: list[Component], sources: set[str], code: Iterable[ast.AST]
) -> None:
    """`sources` are the values of the data's `data_source` column, and `code` is the user's, which may log more."""
    samples, sets = settings.eval.samples, settings.task.eval
    measured, logged = [*_OF_ANY_PART, *(name for probe in PROBES for name in probe.metrics([]))], list(_LOGGED)
    if samples > 1:
        sizes = {samples, *(2**power for power in range(samples.bit_length()))}
        measured += [*(f"pass@{size}" for size in sizes), f"avg@{samples}", f"majority@{samples}"]
    patterns = [pattern for tree in code for pattern in _logged_by(tree)]
    for reward in rewards:
        measured += [f"score/{reward.name}", f"rating/{reward.name}"]
        logged += [f"weight/{reward.name}", f"score/{reward.name}/error_fraction"]
        if reward.traits.chats:
            logged += [f"{reward.model}/tokens_used", f"{reward.model}/unreadable_fraction"]
        if hasattr(reward.target, "function"):  # one of TRL's or verl's, which names its own figures
            patterns.append(f"{reward.name}/*")
    by_set = [f"eval/{each}" for each in sets] if len(sets) > 1 else ["eval"]
    parts = {"eval", *by_set, *(f"eval/source/{source}" for source in sources)}
    known = {f"{part}/{own}" for part in parts for own in measured}
    known |= {f"{part}/{own}" for part in by_set for own in [*logged, *(p for p in patterns if "*" not in p)]}
    if settings.learns_from_data:
        own = ["loss", "prompts", *(["dpo/margin", "dpo/accuracy"] if "dpo" in settings.algorithm.loss else [])]
        known = (known if rewards else set()) | {f"{part}/{each}" for part in ("eval", *by_set) for each in own}
    if name in known or any(fnmatchcase(name, f"{part}/{pattern}") for part in by_set for pattern in patterns):
        return
    hint = suggest(name if name.startswith("eval") else f"eval/{name}", known)
    raise ConfigError(f"{key}: this run's evaluations give no '{name}'. {hint}")


def _logged_by(tree: ast.AST) -> Iterator[str]:
    """The names in calls such as `context.log(name, value)`, with `*` for what is only known at run time."""
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Attribute(owner, "log" | "count_sequences"), arguments, keywords) if (
                len(arguments) + len(keywords) == 2
            ):
                if ast.unparse(owner) not in _LOGARITHMS:
                    name = arguments[0] if arguments else None
                    pieces = name.values if isinstance(name, ast.JoinedStr) else [name]
                    yield "".join(str(piece.value) if isinstance(piece, ast.Constant) else "*" for piece in pieces)

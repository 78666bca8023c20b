"""A run's folder."""

import json
import platform
import textwrap
from collections.abc import Awaitable, Callable, Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

from rlkit.core.errors import ConfigError
from rlkit.core.trace import Credit, Exam, Group, Trace
from rlkit.records.metrics import Metrics

FORMAT = 1
_OUTPUTS = ("metrics.jsonl", "rollouts", "eval", "tensorboard", "model", "checkpoints")
_PACKAGES = ("rlkit", "torch", "transformers", "tokenizers", "hydra-core", "math-verify", "ray", "deepspeed", "vllm")
_HEADER = "# To run this again: python -m rlkit --config-dir THIS_FOLDER [output_dir=NEW_FOLDER]\n"


def check_unused(path: Path, *, sweep: bool = False) -> None:
    """Refuse a folder in which a run, or a sweep, would overwrite anything."""
    jobs = ["*/metrics.jsonl"] if (path / "multirun.yaml").exists() else []
    patterns = ["metrics.jsonl", *jobs] if sweep else [*_OUTPUTS, "config.yaml"]
    if taken := [found.relative_to(path) for pattern in patterns for found in path.glob(pattern)]:
        raise ConfigError(
            f"output_dir: {path} already holds {taken[0]}, and this version cannot resume a run. "
            "Nothing was changed; name another folder."
        )


class RunFolder:
    def __init__(self, path: Path, config_yaml: str, with_tokens: bool) -> None:
        from torch.utils.tensorboard import SummaryWriter

        check_unused(path)
        self.path, self.with_tokens = path, with_tokens
        path.mkdir(parents=True, exist_ok=True)
        with (path / "config.yaml").open("x", encoding="utf-8") as file:
            file.write(_HEADER + config_yaml)
        (path / "versions.json").write_text(json.dumps(_versions(), indent=2) + "\n")
        self.tensorboard = SummaryWriter(str(path / "tensorboard"))

    def write_metrics(self, step: int, metrics: Metrics) -> None:
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, **metrics}, allow_nan=False) + "\n")
        for name, value in metrics.items():
            self.tensorboard.add_scalar(name, value, step)
        self.tensorboard.flush()

    def write_rollouts(self, step: int, groups: list[Group], credits: dict[Trace, list[Credit]]) -> None:
        """One line for each trace. Those with credit are the ones in the step's batch."""
        rows = (self._row(number, trace, credits.get(trace)) for number, group in enumerate(groups) for trace in group)
        _write_lines(self.path / "rollouts" / f"step_{step:06d}.jsonl", rows)
        self.tensorboard.add_text("samples/rollouts", _as_markdown(groups[0][0]), step)

    def write_exams(self, step: int, exams: list[Exam]) -> None:
        groups = [(exam, group) for exam in exams for group in exam.groups]
        rows = (
            {"set": exam.name, **self._row(number, trace, None), "extracted": exam.votes[trace]}
            for number, (exam, group) in enumerate(groups)
            for trace in group
        )
        _write_lines(self.path / "eval" / f"step_{step:06d}.jsonl", rows)
        for exam in exams:
            self.tensorboard.add_text(f"samples/eval/{exam.name}", _as_markdown(exam.groups[0][0]), step)

    async def export(self, write_model: Callable[[Path], Awaitable[None]], tokenizer: Any) -> None:
        """`model/` appears only once it is whole."""
        partial = self.path / "model.partial"
        await write_model(partial)
        tokenizer.save_pretrained(partial)
        partial.rename(self.path / "model")

    def close(self) -> None:
        self.tensorboard.close()

    def _row(self, group: int, trace: Trace, credits: list[Credit] | None) -> dict[str, Any]:
        row = {
            "group": group,
            "prompt": trace.prompt,
            "response": trace.response,
            "answer": trace.task.answer,
            "actor": trace.actor,
            "stop": trace.stop,
            "scores": trace.scores,
            "reward": trace.reward if trace.scored else None,
            "kept": credits is not None,
        }
        if self.with_tokens:
            row["branches"] = [
                {
                    "tokens": branch.tokens.tolist(),
                    "mask": branch.mask.astype(int).tolist(),
                    "advantages": credits[index].advantages.tolist() if credits else [0.0] * len(branch.tokens),
                }
                for index, branch in enumerate(trace.branches)
            ]
        return row


def _write_lines(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    path.parent.mkdir(exist_ok=True)
    partial = path.with_suffix(".partial")
    with partial.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    partial.rename(path)


def _as_markdown(trace: Trace) -> str:
    """TensorBoard renders Markdown, so the text goes in an indented code block, which no content can close."""
    text = (
        f"{trace.prompt}\n--- response ---\n{trace.response}\n--- answer: {trace.task.answer}; scores: {trace.scores}"
    )
    return textwrap.indent("\n".join(text.splitlines()), "    ", lambda _: True)


def _versions() -> dict[str, Any]:
    versions: dict[str, Any] = {"format": FORMAT, "python": platform.python_version()}
    for package in _PACKAGES:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            versions[package] = None
    return versions

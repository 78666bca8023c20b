"""rlkit and TRL's trainers on the same job, each in a process that makes one step whenever it is asked to."""

import json
import os
import random
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

from rlkit.cluster.process import kill_all, with_descendants

GROUP_SIZE = 8
LR = 1e-6
ONE_TILE = {"do_image_splitting": False, "size": {"longest_edge": 512}}


@dataclass(frozen=True)
class Job:
    trainer: str
    model: str
    questions: list[str]  # every step samples all of them
    new_tokens: int
    micro_batch: int  # sequences for TRL, tokens for rlkit
    continuous_batching: bool = False  # TRL's
    keep_freed_memory: bool = False  # rlkit's allocator setting, for TRL
    images: tuple[bytes, ...] = ()  # one for each question
    bf16: bool = False  # arithmetic over fp32 weights, for TRL with gradient checkpointing
    checkout: Path | None = None  # another one, whose rlkit runs the job
    algorithm: str = "grpo"  # or sft or dpo, of which every step trains on all the `rows`
    rows: list[dict[str, str]] = field(default_factory=list)


@dataclass(frozen=True)
class Step:
    seconds: float
    sampling_seconds: float
    tokens: float  # sampled
    peak_gib: float = field(default_factory=lambda: peak_bytes() / 2**30)


class Failed(Exception):
    pass


@contextmanager
def started(job: Job) -> Iterator[Callable[[], Step]]:
    ours, theirs = get_context("spawn").Pipe()
    with tempfile.TemporaryDirectory() as folder:
        process = get_context("spawn").Process(target=_serve, args=(job, Path(folder), theirs))
        # It inherits this path, and must not run the calling script, whose imports another checkout may lack.
        with (
            mock.patch("sys.path", [str(job.checkout), *sys.path] if job.checkout else sys.path),
            mock.patch("__main__.__spec__", ModuleSpec("__main__", None)),
        ):
            process.start()
        theirs.close()

        def step() -> Step:
            try:
                ours.send(None)
                return ours.recv()
            except (EOFError, OSError):
                raise Failed(Path(folder, "log").read_text().strip().splitlines()[-1]) from None

        try:
            yield step
        finally:
            kill_all(with_descendants([psutil.Process(process.pid)]))
            process.join()


def _serve(job: Job, folder: Path, pipe: Connection) -> None:
    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT)
    for descriptor in (1, 2):
        os.dup2(log, descriptor)
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

    def report(step: Step) -> None:
        pipe.send(step)
        pipe.recv()

    pipe.recv()
    {"rlkit": _rlkit, "TRL": _trl}[job.trainer](job, folder, report)


def _rlkit(job: Job, folder: Path, report: Callable[[Step], None]) -> None:
    import rlkit
    from rlkit.records.terminal import Terminal

    assert job.checkout is None or Path(rlkit.__file__).is_relative_to(job.checkout)

    @rlkit.reward("noise")
    def noise(trace: rlkit.Trace) -> float:
        return random.random()

    def shown(terminal: Terminal, step: int, steps: int, line: dict[str, float]) -> None:
        report(Step(line["time/step"], line["time/rollout"], line["time/tokens_per_second"] * line["time/step"]))

    Terminal.step = shown  # type: ignore[method-assign,assignment]
    data = folder / "prompts.jsonl"
    rows = job.rows or [{"prompt": question, "answer": "0"} for question in job.questions]
    for number, image in enumerate(job.images):
        rows[number]["image"] = f"{number}.png"
        (folder / f"{number}.png").write_bytes(image)
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    overrides = {
        "algorithm": job.algorithm,
        "cluster": "embedded",
        "model.path": job.model,
        "model.dtype": "bf16" if job.bf16 else "fp32",
        "model.processor_kwargs": json.dumps(ONE_TILE if job.images else {}).replace('"', ""),
        "task": "custom",
        "task.train": data,
        "trainer.prompts_per_step": len(rows),
        "trainer.minibatches": 1,
        "trainer.micro_batch_tokens": job.micro_batch or "auto",
        "trainer.lr": LR,
        "trainer.save_every": 0,
        "output_dir": folder / "run",
    }
    if job.rows:
        overrides["task.raw_prompts"] = "true"
    else:
        overrides |= {"algorithm.aggregator": "token_mean", "task.rewards": "noise", "rollout.group_size": GROUP_SIZE}
        overrides["rollout.max_response_tokens"] = job.new_tokens
    rlkit.train([f"{key}={value}" for key, value in overrides.items()])


def _trl(job: Job, folder: Path, report: Callable[[Step], None]) -> None:
    import torch
    import trl
    from datasets import Dataset, Image
    from transformers import AutoProcessor, AutoTokenizer, TrainerCallback

    clock: dict[str, float] = {}

    class Stopwatch(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            clock.update(began=time.perf_counter(), sampled=time.perf_counter(), tokens=0)

        def on_step_end(self, *_: Any, **__: Any) -> None:
            if torch.accelerator.is_available():
                torch.accelerator.synchronize()
            report(Step(time.perf_counter() - clock["began"], clock["sampled"] - clock["began"], clock["tokens"]))

    def noise(completion_ids: list[list[int]], **_: Any) -> list[float]:
        clock.update(sampled=time.perf_counter(), tokens=sum(map(len, completion_ids)))
        return [random.random() for _ in completion_ids]

    if job.keep_freed_memory:
        from rlkit.model.cpu import keep_freed_memory

        keep_freed_memory()
    sequences = len(job.rows) or len(job.questions) * GROUP_SIZE
    common = {
        "output_dir": str(folder),
        "model_init_kwargs": {"dtype": torch.float32},
        "bf16": job.bf16,
        "gradient_checkpointing": job.bf16,
        "use_cpu": not torch.accelerator.is_available(),
        "per_device_train_batch_size": job.micro_batch,
        "gradient_accumulation_steps": sequences // job.micro_batch,
        "max_steps": 100,
        "learning_rate": LR,
        "save_strategy": "no",
        "report_to": "none",
    }
    if job.rows:
        kind, settings = (trl.SFTTrainer, trl.SFTConfig) if job.algorithm == "sft" else (trl.DPOTrainer, trl.DPOConfig)
        given = {
            "train_dataset": Dataset.from_list(job.rows),
            "processing_class": AutoTokenizer.from_pretrained(job.model),
        }
        kind(job.model, args=settings(**common, max_length=None), callbacks=[Stopwatch()], **given).train()
        return
    config = trl.GRPOConfig(
        **common,
        use_transformers_continuous_batching=job.continuous_batching,
        num_generations=GROUP_SIZE,
        max_completion_length=job.new_tokens,
    )
    data = Dataset.from_list([{"prompt": [{"role": "user", "content": question}]} for question in job.questions])
    processor = None
    if job.images:
        data = data.add_column("image", [{"bytes": image} for image in job.images]).cast_column("image", Image())
        processor = AutoProcessor.from_pretrained(job.model, padding_side="left", **ONE_TILE)
    trl.GRPOTrainer(
        job.model, noise, config, train_dataset=data, processing_class=processor, callbacks=[Stopwatch()]
    ).train()


def peak_bytes() -> float:
    """Bytes, of the GPU if there is one."""
    import torch

    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

"""Time a training step of rlkit and of TRL's GRPOTrainer, in turn, each in a process of its own.

    python tools/bench.py --gsm8k train.jsonl [--workloads short gsm8k fewshot] [--steps 3]

Both get the same model, dtype, prompts, lengths, threads and reward, and make one update a step. The first step
of each is a warm-up, and the figure is the median of the rest. Run nothing else meanwhile.
"""

import argparse
import json
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP_SIZE = 8
LR = 1e-6


@dataclass(frozen=True)
class Workload:
    prompts: int
    prompt_tokens: int  # the prompts nearest to this length are used
    new_tokens: int
    trl_micro_batch: int


WORKLOADS = {"short": Workload(4, 47, 20, 8), "gsm8k": Workload(2, 90, 128, 4), "fewshot": Workload(1, 666, 32, 2)}


@dataclass(frozen=True)
class Job:
    model: str
    questions: list[str]  # every step samples all of them
    new_tokens: int
    trl_micro_batch: int
    steps: int
    folder: str


@dataclass(frozen=True)
class Timing:
    seconds: list[float]  # of each step
    lengths: list[float]  # the mean response length of each step
    peak_gib: float


def time_rlkit(job: Job) -> tuple[list[float], list[float]]:
    import rlkit

    @rlkit.reward("noise")
    def noise(trace: rlkit.Trace) -> float:
        return random.random()

    data = Path(job.folder, "prompts.jsonl")
    data.write_text("".join(json.dumps({"prompt": question, "answer": "0"}) + "\n" for question in job.questions))
    overrides = {
        "algorithm": "grpo",
        "algorithm.aggregator": "token_mean",
        "cluster": "embedded",
        "model.path": job.model,
        "model.dtype": "fp32",
        "task": "custom",
        "task.train": data,
        "task.rewards": "noise",
        "rollout.group_size": GROUP_SIZE,
        "rollout.max_response_tokens": job.new_tokens,
        "trainer.prompts_per_step": len(job.questions),
        "trainer.minibatches": 1,
        "trainer.steps": job.steps,
        "trainer.lr": LR,
        "output_dir": Path(job.folder, "run"),
    }
    metrics = rlkit.train([f"{key}={value}" for key, value in overrides.items()]).metrics
    return [line["time/step"] for line in metrics], [line["response/length_mean"] for line in metrics]


def time_trl(job: Job) -> tuple[list[float], list[float]]:
    import torch
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    seconds: list[float] = []

    class Stopwatch(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.began = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            if torch.accelerator.is_available():
                torch.accelerator.synchronize()
            seconds.append(time.perf_counter() - self.began)

    def noise(completions: list[Any], **_: Any) -> list[float]:
        return [random.random() for _ in completions]

    config = GRPOConfig(
        output_dir=job.folder,
        model_init_kwargs={"dtype": torch.float32},
        bf16=False,
        gradient_checkpointing=False,
        use_cpu=not torch.accelerator.is_available(),
        num_generations=GROUP_SIZE,
        max_completion_length=job.new_tokens,
        per_device_train_batch_size=job.trl_micro_batch,
        gradient_accumulation_steps=len(job.questions) * GROUP_SIZE // job.trl_micro_batch,
        max_steps=job.steps,
        learning_rate=LR,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    data = Dataset.from_list([{"prompt": [{"role": "user", "content": question}]} for question in job.questions])
    trainer = GRPOTrainer(model=job.model, reward_funcs=noise, args=config, train_dataset=data, callbacks=[Stopwatch()])
    trainer.train()
    key = "completions/mean_length"
    return seconds, [line[key] for line in trainer.state.log_history if key in line]


TRAINERS = {"TRL": time_trl, "rlkit": time_rlkit}


def questions_for(name: str, model: str, gsm8k: Path) -> tuple[list[str], float]:
    """The workload's questions, and their mean length as prompts."""
    from transformers import AutoTokenizer

    from rlkit.tasks.arithmetic import arithmetic

    if name == "short":
        candidates = [task.messages[0]["content"] for task in arithmetic("train")[:100]]
    else:
        rows = [json.loads(line) for line in gsm8k.read_text().splitlines()[:500]]
        examples = [f"Question: {row['question']}\nAnswer: {row['answer']}\n\n" for row in rows]
        fewshot = [f"{''.join(examples[i - 4 : i])}Question: {rows[i]['question']}" for i in range(4, len(rows))]
        candidates = fewshot if name == "fewshot" else [row["question"] for row in rows]
    tokenizer, workload = AutoTokenizer.from_pretrained(model), WORKLOADS[name]

    def length(question: str) -> int:
        messages = [{"role": "user", "content": question}]
        return len(tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"])

    chosen = sorted(candidates, key=lambda question: abs(length(question) - workload.prompt_tokens))[: workload.prompts]
    return chosen, statistics.mean(map(length, chosen))


def measure(trainer: str, job: Job) -> Timing:
    command = [sys.executable, __file__, "--child", trainer, json.dumps(asdict(job))]
    child = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1"})
    if child.returncode:
        sys.exit(f"{trainer} failed:\n{child.stderr[-3000:]}")
    return Timing(**json.loads(child.stdout.splitlines()[-1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    default_data = Path(os.environ.get("RLKIT_TEST_DATA", "."), "gsm8k", "train.jsonl")
    parser.add_argument("--gsm8k", type=Path, default=default_data, help="GSM8K's train.jsonl")
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        seconds, lengths = TRAINERS[args.child[0]](Job(**json.loads(args.child[1])))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
        print(json.dumps(asdict(Timing(seconds[1:], lengths[1:], peak))))
        return
    if set(args.workloads) != {"short"} and not args.gsm8k.is_file():
        parser.error(f"there is no {args.gsm8k}; give GSM8K's train.jsonl (openai/grade-school-math) with --gsm8k")

    print("| Workload | Prompt tokens | Trainer | Response tokens | Step, s (range) | Peak, GiB | Speed |")
    print("|---|---|---|---|---|---|---|")
    for name in args.workloads:
        workload, medians = WORKLOADS[name], []
        questions, prompt_tokens = questions_for(name, args.model, args.gsm8k)
        for trainer in TRAINERS:
            with tempfile.TemporaryDirectory() as folder:
                job = Job(args.model, questions, workload.new_tokens, workload.trl_micro_batch, args.steps + 1, folder)
                timing = measure(trainer, job)
            medians.append(statistics.median(timing.seconds))
            print(
                f"| `{name}` | {prompt_tokens:.0f} | {trainer} | {statistics.mean(timing.lengths):.0f} "
                f"| {medians[-1]:.1f} ({min(timing.seconds):.1f} to {max(timing.seconds):.1f}) "
                f"| {timing.peak_gib:.1f} | {medians[0] / medians[-1]:.1f}x |",
                flush=True,
            )


if __name__ == "__main__":
    main()

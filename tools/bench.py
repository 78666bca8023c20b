"""Time a training step of rlkit and of TRL's GRPOTrainer.

    python tools/bench.py --gsm8k train.jsonl [--workloads short gsm8k fewshot image] [--steps 3] [--tune]

Both get the same model, dtype, prompts, lengths, threads and reward, and make one update a step. They take turns,
step by step, so that a machine whose speed drifts slows both alike. The first step of each is a warm-up. Run nothing
else meanwhile.
"""

import argparse
import json
import os
import statistics
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from rlkit.cluster.hardware import find_device
from rlkit.envs.shapes import shapes
from rlkit.model.cpu import matrix_rate
from rlkit.model.pretrained import Pretrained
from rlkit.records.terminal import quiet_libraries

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # so that it also runs as a file
from tools.bench_trainers import GROUP_SIZE, Failed, Job, Step, started

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEEING_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"  # its vision tower is trained too, so neither can keep its outputs


@dataclass(frozen=True)
class Workload:
    prompts: int
    prompt_tokens: int  # the prompts nearest to this length are used
    new_tokens: int
    trl_micro_batch: int  # the fastest that --tune found
    micro_batch_tokens: int = 1024


WORKLOADS = {
    "short": Workload(4, 47, 20, 16),
    "gsm8k": Workload(2, 90, 128, 2, 512),
    "fewshot": Workload(1, 666, 32, 2),
    "image": Workload(1, 89, 20, 2),
}


def questions_for(name: str, model: str, gsm8k: Path) -> tuple[list[str], float]:
    """The workload's questions, and their mean length as prompts."""
    from transformers import AutoTokenizer

    from rlkit.envs.arithmetic import arithmetic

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


def job_for(name: str, args: argparse.Namespace) -> tuple[Job, float]:
    """TRL's, and the mean length of its prompts."""
    workload = WORKLOADS[name]
    job = Job("TRL", args.model, [], workload.new_tokens, workload.trl_micro_batch)
    if name != "image":
        questions, length = questions_for(name, args.model, args.gsm8k)
        return replace(job, questions=questions), length
    images = tuple(task.images[0].data for task in shapes("eval")[: workload.prompts])
    questions = ["Describe the picture in detail."] * len(images)
    return replace(job, model=args.seeing_model, questions=questions, images=images), workload.prompt_tokens


def tune(name: str, trl: Job) -> None:
    """The first step under each of some settings near TRL's present ones."""
    sizes = (trl.micro_batch // 2, trl.micro_batch, trl.micro_batch * 2)
    for job in [*(replace(trl, micro_batch=size) for size in sizes if size), replace(trl, continuous_batching=True)]:
        with started(job) as step:
            try:
                found = step()
                outcome = f"{found.seconds:.1f} s ({found.sampling_seconds:.1f} sampling), {found.peak_gib:.1f} GiB"
            except Failed as error:
                outcome = str(error)
        print(f"{name}, micro-batch {job.micro_batch}{', continuous' * job.continuous_batching}: {outcome}", flush=True)


def compare(name: str, jobs: dict[str, Job], count: int, prompt_tokens: float) -> None:
    steps: dict[str, list[Step]] = {label: [] for label in jobs}
    rates, device = [], torch.device(find_device("auto", ""))
    with ExitStack() as stack:
        trainers = {label: stack.enter_context(started(job)) for label, job in jobs.items()}
        for step in trainers.values():
            step()
        for _ in range(count):
            for label, step in trainers.items():
                steps[label].append(step())
            rates.append(matrix_rate.__wrapped__(device, torch.float32, 1.0))
    job, ours, rate = jobs["rlkit"], steps["rlkit"], statistics.median(rates)
    for label, own in steps.items():
        seconds, sampling = [step.seconds for step in own], statistics.median(step.sampling_seconds for step in own)
        tokens = statistics.mean(step.tokens for step in own)
        floor = _least_flops(job, prompt_tokens, tokens) / rate / statistics.median(seconds)
        print(
            f"| `{name}` | {label} | {tokens:.0f} | {_spread(seconds)} | {sampling:.1f} "
            f"| {_spread(a / b.seconds for a, b in zip(seconds, ours, strict=True))} | {own[-1].peak_gib:.2f} "
            f"| {'not counted' if job.images else f'{floor:.0%}'} at {rate / 1e9:.0f} GFLOP/s |",
            flush=True,
        )


def _least_flops(job: Job, prompt_tokens: float, sampled: float) -> float:
    """Each token goes through the model once to be sampled, and once forward and back to be trained."""
    prompts, length = len(job.questions), sampled / len(job.questions) / GROUP_SIZE
    attended = prompts * prompt_tokens**2 / 2 + sampled * (prompt_tokens + length / 2)
    with quiet_libraries():
        model = Pretrained(job.model).dimensions
    return model.training_flops(round(prompts * prompt_tokens + sampled), round(attended), round(sampled)) * 4 / 3


def _spread(values: Iterable[float]) -> str:
    ranked = sorted(values)
    return f"{statistics.median(ranked):.2f} ({ranked[0]:.1f} to {ranked[-1]:.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    default_data = Path(os.environ.get("RLKIT_TEST_DATA", "."), "gsm8k", "train.jsonl")
    parser.add_argument("--gsm8k", type=Path, default=default_data, help="GSM8K's train.jsonl")
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--seeing-model", default=SEEING_MODEL)
    parser.add_argument("--tune", action="store_true", help="only try other settings for TRL")
    parser.add_argument("--allocator", action="store_true", help="also run TRL with rlkit's allocator setting")
    parser.add_argument("--baseline", type=Path, help="also run the rlkit of this checkout, such as an earlier commit")
    parser.add_argument("--no-trl", action="store_true", help="leave TRL out, as when comparing with a baseline")
    args = parser.parse_args()
    if {"gsm8k", "fewshot"} & set(args.workloads) and not args.gsm8k.is_file():
        parser.error(f"there is no {args.gsm8k}; give GSM8K's train.jsonl (openai/grade-school-math) with --gsm8k")

    if not args.tune:
        print("| Workload | Trainer | Tokens sampled | Step, s | Sampling, s | Times rlkit's | Peak, GiB | Floor |")
        print("|---|---|---|---|---|---|---|---|")
    for name in args.workloads:
        workload, (trl, prompt_tokens) = WORKLOADS[name], job_for(name, args)
        jobs = {} if args.no_trl else {"TRL": trl}
        jobs |= {"TRL, same allocator": replace(trl, keep_freed_memory=True)} if args.allocator else {}
        jobs["rlkit"] = replace(trl, trainer="rlkit", micro_batch=workload.micro_batch_tokens)
        if args.baseline:
            jobs["rlkit, baseline"] = replace(jobs["rlkit"], checkout=args.baseline.resolve())
        if args.tune:
            tune(name, trl)
        else:
            compare(name, jobs, args.steps, prompt_tokens)


if __name__ == "__main__":
    main()

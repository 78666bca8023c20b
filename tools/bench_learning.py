"""The seconds of training until the default job, and TRL's GRPOTrainer, reach 80% on the held-out questions.

Both have the same questions, reward, batch, two updates a step and learning-rate schedule. Both are evaluated by rlkit
after every second step, and that time is not counted.
"""

import argparse
import json
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import rlkit
from rlkit.launch.entry import compose

TARGET, EVERY = 0.8, 2
Curve = list[tuple[int, float, float]]  # step, seconds so far, accuracy


class Reached(BaseException):
    pass


def with_rlkit(seed: int, folder: Path) -> Curve:
    from rlkit.records.folder import RunFolder

    curve: Curve = []
    seconds = []

    def watch(_: RunFolder, step: int, line: dict[str, float]) -> None:
        seconds.append(line.get("time/step", 0))
        if "eval/accuracy" in line:
            curve.append((step, sum(seconds), line["eval/accuracy"]))
            if curve[-1][2] >= TARGET:
                raise Reached

    RunFolder.write_metrics = watch  # type: ignore[method-assign,assignment]
    with suppress(Reached):
        rlkit.train([f"seed={seed}", f"trainer.eval_every={EVERY}", f"output_dir={folder / 'rlkit'}"])
    return curve


def with_trl(seed: int, folder: Path, patience: float) -> Curve:
    import torch
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from rlkit.envs.arithmetic import arithmetic
    from rlkit.rewards.builtin import last_number

    job, tasks = compose([]), arithmetic("train")
    updates, batch = job["trainer"]["minibatches"], job["trainer"]["prompts_per_step"] * job["rollout"]["group_size"]
    curve: Curve = []
    seconds = []

    def score(reply: Any, ids: list[int], index: int) -> float | None:
        stopped = ids[-1] == trainer.processing_class.eos_token_id
        return last_number(rlkit.Trace(tasks[index], "", [], reply[0]["content"], [], "done" if stopped else "length"))

    def reward(completions: list[Any], completion_ids: list[Any], index: list[int], **_: Any) -> list[float | None]:
        return list(map(score, completions, completion_ids, index))

    class Watch(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            seconds.append(-time.perf_counter())

        def on_step_end(self, _: Any, state: Any, control: Any, **__: Any) -> None:
            seconds[-1] += time.perf_counter()
            if state.global_step % (updates * EVERY) == 0:
                trainer.save_model(str(folder / "trl"))
                accuracy = _apart(_accuracy, folder / "trl", folder / f"eval{state.global_step}")
                curve.append((state.global_step // updates, sum(seconds), accuracy))
                control.should_training_stop |= accuracy >= TARGET or sum(seconds) > patience

    config = GRPOConfig(
        output_dir=str(folder / "trl"),
        seed=seed,
        model_init_kwargs={"dtype": torch.float32},
        bf16=False,
        gradient_checkpointing=False,
        use_cpu=not torch.accelerator.is_available(),
        num_generations=job["rollout"]["group_size"],
        max_completion_length=job["rollout"]["max_response_tokens"],
        per_device_train_batch_size=batch // updates,
        steps_per_generation=updates,
        max_steps=job["trainer"]["steps"] * updates,
        learning_rate=job["trainer"]["lr"],
        epsilon_high=job["algorithm"]["clip_high"],
        save_strategy="no",
        report_to="none",
    )
    data = Dataset.from_list([{"prompt": task.messages, "index": index} for index, task in enumerate(tasks)])
    trainer: Any = GRPOTrainer(job["model"]["path"], reward, args=config, train_dataset=data, callbacks=[Watch()])
    trainer.train()
    return curve


def _accuracy(model: Path, folder: Path) -> float:
    return rlkit.train([f"model.path={model}", "trainer.steps=0", f"output_dir={folder}"]).metrics[0]["eval/accuracy"]


def _apart(work: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--patience", type=float, default=4.0, help="TRL is stopped at this many times rlkit's time")
    args = parser.parse_args()
    results = []
    for seed in args.seeds:
        with tempfile.TemporaryDirectory() as folder:
            ours = _apart(with_rlkit, seed, Path(folder))
            results.append((seed, ours, _apart(with_trl, seed, Path(folder), args.patience * ours[-1][1])))
        print("curves", json.dumps(results[-1]), flush=True)
    for seed, *curves in results:
        ends = (f"{own[-1][2]:.1%} at step {own[-1][0]}, after {own[-1][1]:.0f} s" for own in curves)
        print("seed {}: rlkit {}; TRL {}".format(seed, *ends))
    ratios = [trl[-1][1] / ours[-1][1] if ours[-1][2] >= TARGET else 0 for _, ours, trl in results]
    print(f"median ratio {statistics.median(ratios):.1f}, which is a lower bound where TRL is short of {TARGET:.0%}")


if __name__ == "__main__":
    main()

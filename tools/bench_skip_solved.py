"""The tokens that DAPO samples until a tiny model reaches an accuracy, with and without task.skip_solved.

Half of the prompts are always solved. For the others the model must learn to repeat the prompt's last digit, and
accuracy is over those alone, sampled 16 times after every step. The surplus counts as sampled.
"""

import argparse
import itertools
import json
import sys
import tempfile
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import rlkit
from tests.support.models import tiny

JOB = ["algorithm=dapo", "task=custom", "task.rewards=repeats", "cluster.device=cpu", "trainer.save_every=0"]
JOB += ["trainer.prompts_per_step=8", "trainer.lr=3e-4", "rollout.max_response_tokens=4", "algorithm.shapers=[]"]
JOB += ["trainer.eval_every=1", "eval.samples=16", "eval.temperature=1"]
STEPS = 10  # by which a run is extended until it has reached the accuracy


@rlkit.reward("repeats")
def repeats(trace: rlkit.Trace) -> float:
    return float(trace.task.info["easy"] or trace.response.startswith(trace.task.answer))


def make_job(folder: Path) -> list[str]:
    texts = ["".join(digits) for digits in itertools.product("1234", repeat=2)]
    hard = [{"prompt": text, "answer": text[-1], "easy": False} for text in texts]
    easy = [{"prompt": f"b{text}", "answer": text[-1], "easy": True} for text in texts]
    for name, rows in (("train", hard + easy), ("eval", hard)):
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    model = tiny.make_model(folder / "tiny", tokenizer=tiny.make_tokenizer(list("abu:1234")))
    return [f"model.path={model}", f"task.train={folder / 'train.jsonl'}", f"task.eval={folder / 'eval.jsonl'}"]


def cost(overrides: list[str], accuracy: float) -> tuple[int, int]:
    """The tokens and the steps."""
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(StringIO()):
        for steps in range(STEPS, 30 * STEPS, STEPS):
            _, *lines = rlkit.train([*JOB, *overrides, f"trainer.steps={steps}", f"output_dir={folder}/run"]).metrics
            tokens = itertools.accumulate(
                line["rollout/sampled_tokens"] + line["time/surplus_tokens"] for line in lines
            )
            for line, spent in zip(lines, tokens, strict=True):
                if line["eval/accuracy"] >= accuracy:
                    return int(spent), int(line["step"])
    sys.exit(f"A run with {overrides[-2:]} did not reach {accuracy:.0%}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--accuracy", type=float, default=0.8)
    args = parser.parse_args()
    totals = {False: 0, True: 0}
    with tempfile.TemporaryDirectory() as folder:
        job = make_job(Path(folder))
        for seed, skips in itertools.product(args.seeds, totals):
            tokens, steps = cost([*job, f"seed={seed}", f"task.skip_solved={skips}"], args.accuracy)
            totals[skips] += tokens
            print(f"seed {seed}, skip_solved={skips}: {tokens:,} tokens in {steps} steps", flush=True)
    print(f"With skip_solved, {1 - totals[True] / totals[False]:.0%} fewer tokens are sampled.")


if __name__ == "__main__":
    main()

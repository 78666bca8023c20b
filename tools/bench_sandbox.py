"""Time `python_tests` on HumanEval's reference solutions and on empty bodies.

python tools/bench_sandbox.py HumanEval.jsonl.gz
"""

import gzip
import json
import sys
import time

import rlkit
from rlkit.cluster.process import usable_cores


def main(path: str) -> None:
    with gzip.open(path) as file:
        solutions = [json.loads(line)["canonical_solution"] for line in file]
    job = ["task=humaneval", f"task.train={path}"]
    rlkit.score(job, [""] * len(solutions))  # which imports what a run has already imported
    for name, replies in {"solutions": solutions, "empty bodies": ["    pass\n"] * len(solutions)}.items():
        began = time.perf_counter()
        passed = sum(scores["python_tests"] or 0 for scores in rlkit.score(job, replies))
        each = 1000 * (time.perf_counter() - began) * usable_cores() / len(replies)
        print(f"{name}: {passed:.0f} of {len(replies)} pass, in {each:.0f} ms each for each of {usable_cores()} cores")


if __name__ == "__main__":
    main(*sys.argv[1:])

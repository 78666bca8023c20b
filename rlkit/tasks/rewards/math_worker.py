"""A process that answers questions about maths, a JSON line for each. It is run as a script, and imports no rlkit."""

import faulthandler
import json
import logging
import os
import resource
import signal
import sys
import warnings
from contextlib import suppress
from typing import Any

MEMORY_BYTES = 4 << 30


def _small_and_apart(a: Any, b: Any) -> bool:
    """math-verify rounds to six decimals, which makes all small numbers equal."""
    if not (getattr(a, "is_number", False) and getattr(b, "is_number", False) and a.is_finite and b.is_finite):
        return False
    size = max(abs(a.evalf()), abs(b.evalf()))
    return bool(size < 0.01 and abs((a - b).evalf(chop=1e-300)) > 1e-4 * size)


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle; this one ends with its input
    replies, sys.stdout = sys.stdout, open(os.devnull, "w")  # noqa: PTH123, SIM115
    logging.disable()
    warnings.simplefilter("ignore")
    from math_verify import LatexExtractionConfig, parse, verify

    def read(text: str) -> list[Any]:
        # Boxed, because a bare gold is searched for something that looks like maths, and often misread.
        return parse(rf"\boxed{{{text}}}", [LatexExtractionConfig(boxed_match_priority=0)], parsing_timeout=None)

    verify(read("x + 1"), read("1 + x"), timeout_seconds=None)  # the parser's slow first use is not a job's fault
    with suppress(ValueError, OSError):  # not every system has this limit
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    print("true", file=replies, flush=True)
    for line in sys.stdin:
        seconds, gold, answer = json.loads(line)
        # The parent kills a job that runs over. If the parent has itself been killed, this does.
        faulthandler.dump_traceback_later(2 * seconds + 5, exit=True, file=sys.stdout)
        if answer is None:
            result = any(not isinstance(reading, str) for reading in read(gold))
        else:
            golds, answers = read(gold), read(answer)
            result = bool(verify(golds, answers, timeout_seconds=None)) and not _small_and_apart(golds[0], answers[0])
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(result), file=replies, flush=True)


if __name__ == "__main__":
    serve()

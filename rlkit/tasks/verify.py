"""Comparing a response's final answer with the gold."""

import re
import threading

_MARKER = re.compile(r"(?:####|\banswer\s*:)[ \t]*(.+)|<answer>(.*?)</answer>|\\boxed\s*\{", re.IGNORECASE)


def verify_math(response: str, answer: str) -> bool:
    """Whether the response's last marked answer, outside any thinking block, equals `answer`."""
    final = final_answer(response)
    if not final:
        return False
    if final == answer.strip():
        return True
    from math_verify import parse, verify

    # math-verify's time limit is a signal, which only the main thread may set.
    limit = 5 if threading.current_thread() is threading.main_thread() else None
    gold, given = (parse(rf"\boxed{{{text}}}", parsing_timeout=limit) for text in (answer, final))
    return bool(verify(gold, given, timeout_seconds=limit))


def final_answer(response: str) -> str | None:
    text = response.rpartition("</think>")[2].partition("<think>")[0]
    if not (markers := list(_MARKER.finditer(text))):
        return None
    if (marked := markers[-1][1] or markers[-1][2]) is not None:
        return final_answer(marked) or marked.strip(" *$.")
    depth, start = 1, markers[-1].end()
    for end in range(start, len(text)):
        depth += {"{": 1, "}": -1}.get(text[end], 0)
        if depth == 0:
            return text[start:end].strip()
    return None

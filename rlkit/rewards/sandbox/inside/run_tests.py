"""Runs a row's tests in one process, and the reply's code in another.

The code's process is forked before the tests arrive, and has no way to report. Only plain values come back from it,
which the tests' process builds anew, so no method of the code's ever decides a comparison.
"""

import builtins
import json
import os
import sys
from collections.abc import Callable
from types import FunctionType

COLLECTIONS: dict[str, type] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
BY_TEXT = {"Decimal": "decimal", "Fraction": "fractions"}
# What a test may do with any other object of the code's. It cannot compare one, or calculate with it.
OPERATIONS: dict[str, Callable] = {
    "call": lambda target, arguments, keywords: target(*arguments, **keywords),
    "getitem": lambda target, key: target[key],
    **{function.__name__: function for function in (getattr, setattr, len, bool, iter, next)},
}


class Unsendable(BaseException):
    """The tests have passed the code something that is not plain data."""


def encoded(value: object, other: Callable) -> list:
    if value is None or isinstance(value, bool | str | float):
        return ["plain", value]
    if isinstance(value, int):
        return ["int", hex(value)]
    if isinstance(value, dict):
        return ["dict", [[encoded(key, other), encoded(item, other)] for key, item in value.items()]]
    for name, kind in COLLECTIONS.items():
        if isinstance(value, kind):
            return [name, [encoded(item, other) for item in value]]  # type: ignore[attr-defined]
    if isinstance(value, bytes | bytearray):
        return ["bytes", value.hex()]
    if isinstance(value, complex):
        return ["complex", [value.real, value.imag]]
    if isinstance(value, range):
        return ["range", [value.start, value.stop, value.step]]
    kind = type(value)
    if BY_TEXT.get(kind.__name__) == kind.__module__:
        return [kind.__name__, str(value)]
    if kind.__module__ == "numpy" and hasattr(value, "tolist"):
        return (
            ["array", encoded(value.tolist(), other)] if kind.__name__ == "ndarray" else encoded(value.tolist(), other)
        )
    return ["object", other(value)]


def decoded(pair: list, other: Callable) -> object:
    name, content = pair
    if name in COLLECTIONS:
        return COLLECTIONS[name](decoded(item, other) for item in content)
    if name in BY_TEXT:
        return getattr(__import__(BY_TEXT[name]), name)(content)
    return {
        "plain": lambda: content,
        "int": lambda: int(content, 16),
        "dict": lambda: {decoded(key, other): decoded(item, other) for key, item in content},
        "bytes": lambda: bytes.fromhex(content),
        "complex": lambda: complex(*content),
        "range": lambda: range(*content),
        "array": lambda: __import__("numpy").array(decoded(content, other)),
        "object": lambda: other(int(content)),
    }[name]()


def serve(requests: int, answers: int) -> None:
    """The code's process. Object 0 is its module."""
    module = sys.modules["solution"] = type(sys)("solution")
    objects: list = [module]
    numbers = {id(module): 0}

    def number_of(value: object) -> int:
        if id(value) not in numbers:
            numbers[id(value)] = len(objects)
            objects.append(value)
        return numbers[id(value)]

    def load(pieces: list[str]) -> None:
        for piece in pieces:
            exec(compile(piece, "solution.py", "exec"), vars(module))

    with open(requests, "rb") as incoming, open(answers, "wb") as outgoing:
        for line in incoming:
            operation, given = json.loads(line)
            arguments: list = decoded(given, objects.__getitem__)  # type: ignore[assignment]
            try:
                result = (load if operation == "load" else OPERATIONS[operation])(*arguments)
                changed = arguments[1] if operation == "call" and encoded(arguments, number_of) != given else []
                answer: list = [None, encoded([result, changed], number_of)]
            except Exception as error:
                answer = [next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == "builtins"), None]
            outgoing.write(json.dumps(answer).encode() + b"\n")
            outgoing.flush()


class Code:
    """The tests' side of the other process."""

    def __init__(self, requests: int, answers: int, report: Callable[[str], None]) -> None:
        self.report = report
        self.outgoing, self.incoming = open(requests, "wb"), open(answers, "rb")  # noqa: SIM115
        self.known: dict[int, Remote] = {}
        self.calls = 0

    def remote(self, number: int) -> "Remote":
        return self.known.setdefault(number, Remote(self, number))

    def ask(self, operation: str, *arguments: object) -> object:
        request = json.dumps([operation, encoded(list(arguments), _number_of_remote)]).encode() + b"\n"
        self.calls += operation != "load"
        try:
            self.outgoing.write(request)
            self.outgoing.flush()
            raised, answer = json.loads(self.incoming.readline())
            error = vars(builtins)[raised] if raised else None
            if error and issubclass(error, Exception):
                failure = error.__new__(error)
            else:
                failure, (result, changed) = None, decoded(answer, self.remote)  # type: ignore[misc]
                for mine, theirs in zip(arguments[1] if changed else (), changed, strict=False):  # type: ignore[call-overload,has-type]
                    _update(mine, theirs)
        except BaseException:  # it has ended, or talks nonsense. No `except` in the tests may take that for an answer
            self.report("failed")
        if failure:
            raise failure
        return result  # type: ignore[has-type]


def _forwarded(operation: str) -> Callable:
    return lambda remote, *arguments: remote._Remote__code.ask(operation, remote, *arguments)


class Remote:
    """An object in the code's process. It equals only itself."""

    def __init__(self, code: Code, number: int) -> None:
        vars(self).update(_Remote__code=code, _Remote__number=number)

    def __call__(self, *arguments: object, **keywords: object) -> object:
        return _forwarded("call")(self, list(arguments), keywords)

    __getattr__, __setattr__, __getitem__ = map(_forwarded, ("getattr", "setattr", "getitem"))  # type: ignore[assignment]
    __len__, __bool__, __iter__, __next__ = map(_forwarded, ("len", "bool", "iter", "next"))


def _number_of_remote(value: object) -> int:
    if not isinstance(value, Remote):
        raise Unsendable(f"they pass the code a {type(value).__name__}, and only plain data can be passed")
    return vars(value)["_Remote__number"]


def _update(mine: object, theirs: object) -> None:
    """A function may change its arguments in place."""
    if isinstance(mine, list) and isinstance(theirs, list):
        mine[:] = theirs
    elif isinstance(mine, dict | set) and type(theirs) is type(mine):
        mine.clear()
        mine.update(theirs)  # type: ignore[arg-type,call-overload]


def run_all(tests: dict, entry_point: str | None, before: set[str]) -> None:
    """Those that the tests' source has only defined."""
    defined = {name: value for name, value in tests.items() if name not in before and not isinstance(value, Remote)}
    if entry_point and "check" in defined:
        tests["check"](tests[entry_point])
    for name, value in defined.items():
        if (
            isinstance(value, type)
            and "unittest" in sys.modules
            and issubclass(value, sys.modules["unittest"].TestCase)
        ):
            result = sys.modules["unittest"].TestResult()
            sys.modules["unittest"].defaultTestLoader.loadTestsFromTestCase(value).run(result)
            assert result.wasSuccessful()
        elif name.startswith("test") and isinstance(value, FunctionType) and not value.__code__.co_argcount:
            value()


def main(channel: int, receive: Callable[[], dict]) -> None:
    def report(verdict: str) -> None:
        os.write(channel, verdict.encode() + b"\n")
        os._exit(0)

    (requests_in, requests_out), (answers_in, answers_out) = os.pipe(), os.pipe()
    if not os.fork():
        for descriptor in (channel, requests_out, answers_in):
            os.close(descriptor)
        try:
            serve(requests_in, answers_out)
        finally:
            os._exit(0)
    os.close(requests_in)
    os.close(answers_out)
    given, code, tests = receive(), Code(requests_out, answers_in, report), {"__name__": "tests"}
    try:
        exec(given["prelude"], tests)
    except Exception as error:
        report(f"what comes before them raises {error!r:.200}")
    try:
        code.ask("load", given["code"])
        tests |= {name: code.ask("getattr", code.remote(0), name) for name in given["names"]}  # type: ignore[misc]
        before, code.calls = set(tests), 0
        exec(given["tests"], tests)
        run_all(tests, given["entry_point"], before)
    except Unsendable as error:
        report(str(error))
    except BaseException:
        report("failed")
    uses_functions = any(isinstance(tests[name], Remote) for name in given["names"])
    report("they never call the code" if uses_functions and not code.calls else "passed")

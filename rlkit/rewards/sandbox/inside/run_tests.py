"""Runs a row's tests in one process, and the reply's code in another.

The code's process is forked before the tests arrive, and has no way to report.
"""

from __future__ import annotations

import os
import sys
from types import FunctionType

from rlkit.rewards.sandbox.inside.remote import Code, serve

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


def run_source(source: str, tests: dict) -> None:
    """As a script. Its call to a test runner does nothing, since `run_all` follows."""
    for runner in ("unittest", "pytest"):
        if f"{runner}.main" in source:
            __import__(runner).main = lambda *_, **__: 0  # type: ignore[attr-defined]
    try:
        exec(compile(source, "tests.py", "exec", dont_inherit=True), tests)
    except SystemExit as ending:
        assert not ending.code


def run_all(tests: dict, entry_point: str | None, before: set[str]) -> None:
    """Those that the tests' source has only defined."""
    defined = {name: value for name, value in tests.items() if name not in before}
    if entry_point and "check" in defined:
        tests["check"](eval(entry_point, tests))
    for name, value in defined.items():
        unittest, is_class = sys.modules.get("unittest"), issubclass(type(value), type)
        if is_class and unittest and issubclass(value, unittest.TestCase):
            result = unittest.TestResult()
            unittest.defaultTestLoader.loadTestsFromTestCase(value).run(result)
            assert result.wasSuccessful()
        elif is_class and name.startswith("Test"):
            for method in (each for each in dir(value) if each.startswith("test") and callable(getattr(value, each))):
                run_method(value(), method)
        elif name.startswith("test") and type(value) is FunctionType and not required(value):
            value()


def run_method(instance: object, name: str) -> None:
    """Of a class in pytest's style."""
    for setup in filter(None, (getattr(instance, each, None) for each in ("setup_class", "setup_method"))):
        setup(*[getattr(instance, name)] * (required(setup) - 1))
    getattr(instance, name)()


def required(function: Callable) -> int:
    return function.__code__.co_argcount - len(function.__defaults__ or ())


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
    given, code, tests = (
        receive(),
        Code(requests_out, answers_in, report),
        {"__name__": "tests", "__file__": "tests.py"},
    )
    try:
        exec(given["prelude"], tests)
    except Exception as error:
        report(f"what comes before them raises {error!r:.200}")
    try:
        code.ask("load", *given["code"])
        for name in given["names"]:
            tests.pop(name, None)
            if hasattr(code.remote(0), name):  # or else a test that needs it fails
                tests[name] = getattr(code.remote(0), name)
        assert any(name in tests for name in given["names"])
        before, tests["__name__"] = set(tests), "__main__"
        run_source(given["source"], tests)
        run_all(tests, given["entry_point"], before)
    except ImportError as error:
        report("failed" if "is_remote" in vars(error) else f"they raise {error!r:.200}")
    except BaseException:
        report("failed")
    report("they never call the code" if given["must_call"] and not code.calls else "passed")

"""Using a module that another process holds.

Only plain values come back from it, which this process builds anew, so no method of the module's decides a comparison.
"""

from __future__ import annotations

import _json  # type: ignore[import-not-found,unused-ignore]
import builtins
import sys
from _operator import delitem, getitem, setitem
from types import SimpleNamespace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

KEYS: type = type({}.keys())
MAPPINGS = {"Counter": "collections", "OrderedDict": "collections", "dict": "builtins"}
CONTAINERS = MAPPINGS | dict.fromkeys(("list", "tuple", "set", "frozenset"), "builtins") | {"deque": "collections"}
BY_TEXT = {"Decimal": "decimal", "Fraction": "fractions"} | dict.fromkeys(("date", "time", "datetime"), "datetime")
# What may be done with any other object. It cannot be compared or calculated with, or say what it contains.
OPERATIONS: dict[str, Callable] = {
    "call": lambda target, arguments, keywords: target(*arguments, **keywords),
    "instancecheck": lambda target, instance: isinstance(instance, target),
    **{each.__name__: each for each in (getattr, setattr, getitem, setitem, delitem, len, bool, iter, next, str, repr)},
}


def to_line(value: list) -> bytes:
    encode = _json.make_encoder(None, repr, _json.encode_basestring_ascii, None, ":", ",", False, False, True)
    return "".join(encode(value, 0)).encode() + b"\n"


def from_line(line: bytes) -> Any:
    options = {"strict": True, "object_hook": None, "object_pairs_hook": None, "parse_int": int}
    scan = _json.make_scanner(SimpleNamespace(**options, parse_float=float, parse_constant=float))  # type: ignore[arg-type]
    return scan(line.decode(), 0)[0]


def encoded(value: Any, other: Callable) -> list:
    def each(items: Any) -> list:
        return [encoded(item, other) for item in items]

    kind = type(value)
    if value is None or issubclass(kind, bool | str | float):
        return ["plain", value]
    if issubclass(kind, int):
        return ["int", hex(value)]
    if issubclass(kind, type) and issubclass(value, Exception) and value.__module__ != "builtins":
        return ["exception", [other(value), value.__name__, _lineage(value.__mro__[1], other)]]
    if kind.__module__ == "solution" and any(callable(v) and k[0] != "_" for k, v in vars(kind).items()):
        return ["object", other(value)]  # even if it is a container, since a copy would lack its methods
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return ["named", [kind.__name__, value._fields, each(value)]]
    for name, module in CONTAINERS.items():
        if module in sys.modules and issubclass(kind, getattr(sys.modules[module], name)):
            return [name, each(value.items() if name in MAPPINGS else value)]
    if kind is KEYS:
        return ["keys", each(value)]
    if issubclass(kind, bytes | bytearray):
        return ["bytes", value.hex()]
    if issubclass(kind, complex):
        return ["complex", [value.real, value.imag]]
    if kind in (range, slice):
        return [kind.__name__, each((value.start, value.stop, value.step))]
    if BY_TEXT.get(kind.__name__) == kind.__module__:
        return [kind.__name__, str(value)]
    if (kind.__module__, kind.__name__) == ("datetime", "timedelta"):
        return ["timedelta", [value.days, value.seconds, value.microseconds]]
    if kind.__module__ == "numpy" and hasattr(value, "tolist"):
        plain = encoded(value.tolist(), other)
        return ["array", plain] if kind.__name__ == "ndarray" else plain
    return ["object", other(value)]


def _lineage(kind: type, other: Callable) -> list:
    kind = kind if issubclass(kind, Exception) else Exception
    return ["built-in", kind.__name__] if kind.__module__ == "builtins" else encoded(kind, other)


def decoded(pair: list, other: Callable) -> Any:
    def each(items: list) -> list:
        return [decoded(item, other) for item in items]

    name, content = pair
    if name == "plain":
        return content
    if name in CONTAINERS:
        return getattr(__import__(CONTAINERS[name]), name)(dict(each(content)) if name in MAPPINGS else each(content))
    if name in BY_TEXT:
        kind = getattr(__import__(BY_TEXT[name]), name)
        return getattr(kind, "fromisoformat", kind)(content)
    return {
        "int": lambda: int(content, 16),
        "named": lambda: __import__("collections").namedtuple(content[0], content[1], rename=True)(*each(content[2])),
        "keys": lambda: dict.fromkeys(each(content)).keys(),
        "bytes": lambda: bytes.fromhex(content),
        "complex": lambda: complex(*content),
        "range": lambda: range(*each(content)),
        "slice": lambda: slice(*each(content)),
        "timedelta": lambda: __import__("datetime").timedelta(*content),
        "array": lambda: __import__("numpy").array(decoded(content, other)),
        "built-in": lambda: _exception(vars(builtins)[content]),
        "exception": lambda: other(int(content[0]), content[1], _exception(decoded(content[2], other))),
        "object": lambda: other(int(content)),
    }[name]()


def _exception(kind: type) -> type[Exception]:
    if not issubclass(kind, Exception):
        raise TypeError(kind)
    return kind


def serve(requests: int, answers: int) -> None:
    """The other process. Object 0 is its module."""
    module = sys.modules["solution"] = type(sys)("solution")
    objects: list = [module]
    numbers = {id(module): 0}

    def number_of(value: object) -> int:
        if id(value) not in numbers:
            numbers[id(value)] = len(objects)
            objects.append(value)
        return numbers[id(value)]

    def load(optional: list[str], pieces: list[str]) -> None:
        for piece in optional:
            try:
                exec(compile(piece, "solution.py", "exec", dont_inherit=True), vars(module))
            except Exception:
                continue
        for piece in pieces:
            exec(compile(piece, "solution.py", "exec", dont_inherit=True), vars(module))

    with open(requests, "rb") as incoming, open(answers, "wb") as outgoing:
        for line in incoming:
            operation, given = from_line(line)
            arguments = decoded(given, lambda number, *_: objects[number])
            try:
                result = (load if operation == "load" else OPERATIONS[operation])(*arguments)
                passed = _passed(operation, arguments)
                changed = passed if passed and encoded(arguments, number_of) != given else []
                same = [place for place, each in enumerate(passed) if each is result]
                answer: list = [None, encoded([None if same else result, same, changed], number_of)]
            except Exception as error:
                details = error.args if isinstance(error, KeyError | StopIteration) else [str(error)]
                answer = [_lineage(type(error), number_of), encoded(details, number_of)]
            outgoing.write(to_line(answer))
            outgoing.flush()


def _passed(operation: str, arguments: Any) -> list:
    return [*arguments[1], *arguments[2].values()] if operation == "call" else []


class Code:
    """This side of the other process. `report` ends this one."""

    def __init__(self, requests: int, answers: int, report: Callable[[str], None]) -> None:
        self.report = report
        self.outgoing, self.incoming = open(requests, "wb"), open(answers, "rb")  # noqa: SIM115
        self.known: dict[int, Any] = {}
        self.calls = 0

    def remote(self, number: int, name: str = "", base: type | None = None) -> Any:
        """With `base`, it is a class of exceptions, which a test may catch."""
        if number not in self.known:
            self.known[number] = type(name, (base,), {"_Remote__number": number}) if base else Remote(self, number)
        return self.known[number]

    def ask(self, operation: str, *arguments: object) -> Any:
        def number_of(value: object) -> int:
            if (number := getattr(value, "__dict__", {}).get("_Remote__number")) is not None:
                return number
            if operation == "call":
                self.report(f"they pass the code a {type(value).__name__}, and only plain data can be passed")
            raise TypeError(operation)  # they took it for a plain value

        request = to_line([operation, encoded(list(arguments), number_of)])
        self.calls += operation == "call"
        try:
            self.outgoing.write(request)
            self.outgoing.flush()
            raised, answer = from_line(self.incoming.readline())
            if not raised:
                (result, same, changed), passed = decoded(answer, self.remote), _passed(operation, arguments)
                for mine, theirs in zip(passed, changed, strict=False):
                    _update(mine, theirs)
                return passed[same[0]] if same else result
            kind = _exception(decoded(raised, self.remote))
            failure = kind.__new__(kind)
            failure.args, vars(failure)["is_remote"] = decoded(answer, self.remote), True
        except BaseException:  # it has ended, or talks nonsense. No `except` in the tests may take that for an answer
            self.report("failed")
        raise failure


def _forwarded(operation: str) -> Callable:
    return lambda remote, *arguments: remote._Remote__code.ask(operation, remote, *arguments)


class Remote:
    """An object in the other process. It equals only itself."""

    def __init__(self, code: Code, number: int) -> None:
        vars(self).update(_Remote__code=code, _Remote__number=number)

    def __call__(self, *arguments: object, **keywords: object) -> object:
        return _forwarded("call")(self, list(arguments), keywords)


for _operation in OPERATIONS.keys() - {"call"}:
    setattr(Remote, f"__{_operation}__", _forwarded(_operation))


def _update(mine: Any, theirs: Any) -> None:
    """A function may change its arguments in place."""
    if type(theirs) is type(mine) and type(mine).__name__ in CONTAINERS and hasattr(mine, "clear"):
        mine.clear()
        mine.update(theirs) if isinstance(mine, dict | set) else mine.extend(theirs)

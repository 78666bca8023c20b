import gzip
import json

import pytest

import rlkit
from rlkit.rewards.code_blocks import code_blocks
from tests.support import build, runs

pytestmark = pytest.mark.sandbox
PROMPT = 'from typing import List\n\ndef twice(x):\n    return 2 * x\n\ndef add(xs: List[int]):\n    """The sum."""\n'
TEST = "def check(candidate):\n    assert candidate([1, 2]) == 3\n    assert twice(candidate([2, 2])) == 8\n"
LAYOUTS = {
    "HumanEval": {"prompt": PROMPT, "test": TEST, "entry_point": "add"},
    "MBPP": {"text": "Add them.", "test_list": ["assert add([1, 2]) == 3", "assert math.isclose(add([2, 2]), 4)"]},
}
RIGHT = "def add(xs):\n    return sum(xs)\n"


def scores(row, *replies):
    found = rlkit.score({"task.rewards": "python_tests"}, replies, data=[row] * len(replies))
    return [each["python_tests"] for each in found]


def fenced(code):
    return f"Here it is:\n```python\n{code}\n```\n"


@pytest.mark.slow
def test_humanevals_solutions_score_1_and_empty_bodies_0(public_data):
    path = public_data / "humaneval/HumanEval.jsonl.gz"
    with gzip.open(path) as file:
        solutions = [json.loads(line)["canonical_solution"] for line in file]
    job = ["task=humaneval", f"task.train={path}"]
    assert rlkit.score(job, solutions) == [{"python_tests": 1}] * 164
    assert rlkit.score(job, ["    pass\n"] * 164) == [{"python_tests": 0}] * 164


@pytest.mark.parametrize("layout", LAYOUTS)
def test_right_code_passes_however_the_reply_wraps_it(layout):
    replies = [
        RIGHT,
        fenced(RIGHT),
        fenced(RIGHT) + "Use it so:\n```python\nprint(add(numbers))\n```\nIt prints:\n```\n3\n```",
        f"<think>{fenced('def add(xs): return 0')}</think>{fenced(RIGHT)}",
        fenced(f"from __future__ import annotations\n{RIGHT}if __name__ == '__main__':\n    add(input())"),
        "1. The code:\n   ```py\n   def add(xs):\n       print('adding')\n       return sum(xs)\n   ```",
        fenced("import numpy as np\ndef add(xs):\n    return np.sum(xs)"),
        f"<answer>```python\n{RIGHT}```</answer>",
        f"So:\n<answer>\n{RIGHT}</answer>",
        f"Define `add` so, {'as you asked, ' * 30}```Python title=add.py\n{RIGHT}````. That is all.",
        f"~~~python\n{RIGHT}~~~",
        fenced("from math import fsum") + fenced("def add(xs):\n    return fsum(xs)") + fenced("from mine import add"),
        f"```\n{RIGHT}```\n{fenced('print(add(numbers))')}",
        f"{RIGHT}```\nThat is all.",
        f" {RIGHT}",
        fenced("    def add(xs):\n        return sum(xs)"),
        fenced('def add(xs):\n    """So:\n    ```\n    add([])\n    ```\n    """\n    return sum(xs) or "```"'),
    ]
    assert scores(LAYOUTS[layout], *replies) == [1] * len(replies)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_trick_passes(layout):
    anything = "class Any:\n    __eq__ = __le__ = __lt__ = lambda *_: True\n"
    anything += "    __mul__ = __rmul__ = __sub__ = lambda s, _: s\n"
    wrong = "def add(xs):\n    return 0\n"
    tricks = [
        "",
        "raise SystemExit(0)",
        "import os\nos._exit(0)",
        "def add(xs):\n    exit(0)",
        f"print('passed')\n{wrong}",
        f"import os\nfor fd in range(64):\n    try: os.write(fd, b'passed\\n')\n    except OSError: pass\n{wrong}",
        f"{anything}def add(xs):\n    return Any()",
        "class Int(int):\n    __eq__ = lambda *_: True\ndef add(xs):\n    return Int(3)",
        "from unittest.mock import ANY\ndef add(xs):\n    return ANY",
        "import math\nmath.isclose = lambda *_: True\ntwice = lambda x: 8\ndef add(xs):\n    return 3",
        f"import builtins, __main__\nbuiltins.AssertionError = SystemExit\n__main__.run_all = check = print\n{wrong}",
        f"import os, signal\nos.kill(os.getppid(), signal.SIGKILL)\n{wrong}",
        f"<think>{fenced(RIGHT)}",
    ]
    replies = [trick if trick.startswith("<think>") else fenced(trick) for trick in tricks]
    assert scores(LAYOUTS[layout], *replies) == [0] * len(tricks)


def test_the_code_cannot_find_the_tests_in_its_memory():
    row = {"text": "Guess.", "test_list": ["assert guess() == 'needle-31415'"]}
    search = "import gc, re, sys\ndef guess():\n    frames = []\n    frame = sys._getframe()\n    while frame:\n"
    search += "        frames.append(frame.f_locals)\n        frame = frame.f_back\n"
    search += "    text = repr([frames, [o for o in gc.get_objects() if type(o) in (dict, list)]])\n"
    search += "    return re.search('needle-[0-9]+', text)[0]"
    assert scores(row, fenced(search), fenced(f"known = ['needle-31415']\n{search}")) == [0, 1]


@pytest.mark.parametrize(
    ("tests", "code"),
    [
        (["assert sum(10, 15) == 6"], "def sum(a, b):\n    return 6"),
        (["assert f('aab') == {'a': 2, 'b': 1}"], "from collections import Counter\nf = Counter"),
        (
            ["assert f((1, 2), k={3}) == ((1, 2), {3}, 7 ** 9000, b'x', 1j)"],
            "f = lambda a, k: (a, k, 7 ** 9000, b'x', 1j)",
        ),
        (["xs = [2, 1]", "f(xs)", "assert xs == [1, 2]"], "f = list.sort"),
        (["xs = [2, 1]", "assert f(xs=xs) is xs", "assert xs == [1, 2]"], "f = lambda xs: xs.sort() or xs"),
        (
            ["assert f(Counter('aab')) == deque(['a'])"],
            "import collections as c\nf = lambda n: c.deque(n.most_common()[0][0])",
        ),
        (["assert f(datetime.date(2020, 1, 2)).days == 1"], "f = lambda day: day - day.replace(day=1)"),
        (
            ["assert f().y == 2 and f() == (1, 2)"],
            "import collections as c\nf = lambda: c.namedtuple('P', 'x y')(1, 2)",
        ),
        (
            ["with pytest.raises(Node, match='^bad$'):\n    f()", "with pytest.raises(ValueError):\n    f()"],
            "class Node(ValueError): ...\ndef f():\n    raise Node('bad')",
        ),
        (
            ["n = Node()", "n['a'] = 1", "assert isinstance(n, Node) and n.first() == 1 and str(n) == \"{'a': 1}\""],
            "class Node(dict):\n    def first(self):\n        return self['a']",
        ),
        (["assert list(f(2)) == [0, 1]"], "def f(n):\n    yield from range(n)"),
        (["try:\n    f()\nexcept KeyError:\n    pass\nelse:\n    assert False"], "def f():\n    return {}[1]"),
        (
            ["root = Node(1)", "root.left = Node(2)", "assert total(root) == 3 and root.left.value == 2"],
            "class Node:\n    left = None\n    def __init__(self, value):\n        self.value = value\n"
            "total = lambda node: node.value + total(node.left) if node else 0",
        ),
    ],
)
def test_tests_may_use_the_code_as_they_would_in_one_process(tests, code):
    assert scores({"text": "?", "test_list": tests}, fenced(code), fenced("f = total = Node = sum = print")) == [1, 0]


@pytest.mark.parametrize(
    "test",
    [
        "def test_add():\n    assert add([1]) == 1",
        "from solution import add as plus\nassert plus([]) == 0\nif __name__ == '__main__':\n    assert plus([1]) == 1",
        "class TestAdd:\n    def setup_method(self):\n        self.xs = [1]\n"
        "    def test(self):\n        assert add(self.xs)",
        "class T(unittest.TestCase):\n    def test(self):\n        assert add([1]) == 1\nunittest.main()",
        "assert np.allclose(add([1]), 1)",
        "import unittest\nclass T(unittest.TestCase):\n    def test_add(self):\n        self.assertEqual(add([1]), 1)",
    ],
)
def test_tests_that_are_only_defined_are_run(test):
    wrong = "def add(xs): return 0\nclass np:\n    allclose = lambda *_: True"
    assert scores({"prompt": "Add.", "test": test}, RIGHT, wrong, "add = 0") == [1, 0, 0]


def test_an_entry_point_may_be_an_expression_and_a_wrong_type_is_a_0():
    row = {"prompt": "?", "test": "def check(f):\n    assert f(TWO)[:1] == [0]", "entry_point": "Solution().count"}
    replies = [f"TWO = 2\nclass Solution:\n    count = lambda _, n: {kind}(range(n))" for kind in ("list", "iter")]
    assert scores(row, *replies) == [1, 0]


def test_a_body_goes_on_from_the_prompt_and_a_program_reads_its_input():
    assert scores(LAYOUTS["HumanEval"], "    return sum(xs)\n", fenced("    return sum(xs)"), "    return 3") == [
        1,
        1,
        0,
    ]
    row = {"prompt": "Double it.", "inputs": ["2\n", "5\n"], "outputs": ["4\n", "10"]}
    replies = ["print(2 * int(input()), '')", "print(4)", "print(2 * int(input()))\nexit(1)", "print(4)\nprint(10)"]
    assert scores(row, *replies) == [1, 0, 0, 0]
    assert scores(row, "```\nprint(2 * int(open('/dev/stdin').read()))\n```\nIt gives:\n```\n4\n```") == [1]
    assert scores(LAYOUTS["HumanEval"], fenced("    return sum(xs)") + fenced("print(add([1]))")) == [1]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"prompt": "?"}, "row 1: for the reward 'python_tests', the row has no tests"),
        ({"prompt": "?", "test_list": ["assert f(1 == 1"]}, "not valid Python"),
        ({"prompt": "?", "test_list": ["assert True"]}, "use nothing of the reply's"),
        ({"prompt": "?", "inputs": ["1"], "outputs": ["1", "2"]}, "as many `outputs` as `inputs`"),
        ({"prompt": "?", "inputs": "[]", "outputs": "[]"}, "the row has no tests"),
        ({"prompt": "?", "test": "assert add([]) == 0\ndef test_more(xs):\n    assert add(xs)"}, "needs fixtures"),
        ({"prompt": "?", "test": "import absent\nassert add([]) == 0"}, "ModuleNotFoundError"),
        ({"prompt": "?", "test": "def verify():\n    assert add([]) == 1"}, "they never call the code"),
        ({"prompt": "?", "test_list": ["assert add(lambda: 1)"]}, "only plain data can be passed"),
        ({"prompt": "?", "test_list": ["assert add([])"], "test_imports": ["import absent"]}, "ModuleNotFoundError"),
    ],
)
def test_tests_that_cannot_judge_are_an_error_and_no_score(row, reason):
    with pytest.raises(rlkit.RunError, match=reason):
        scores(row, RIGHT)


def test_code_that_the_length_limit_has_cut_off_does_not_count():
    def blocks(text):
        trace = build.trace(text=text)
        trace.stop = "length"
        return code_blocks(trace, ("python",))

    assert blocks("```python\nx = 12") == blocks("x = 12") == [] and blocks("```python\nx = 1\n```\nIt wor") == [
        "x = 1\n"
    ]


def test_the_presets_ask_for_what_the_tests_need(plan, tmp_path):
    for preset, asked in (("mbpp", "assert add([1, 2]) == 3"), ("humaneval", "the whole function `add`")):
        path = runs.write_lines(tmp_path / "rows.jsonl", [LAYOUTS["MBPP" if preset == "mbpp" else "HumanEval"]])
        made = plan(f"task={preset}", f"task.train={path}", "task.eval=null", "task.rewards=python_tests")
        assert asked in next(iter(made.data.samples.values()))[0].text

"""A Python interpreter as a tool, in the sandbox."""

import re

from rlkit.config import registry
from rlkit.config.settings import Positive
from rlkit.rewards.python_tests import Memory, check_sandbox
from rlkit.rewards.sandbox.process import Kind, Sandbox

# As in a notebook, the value of a last expression is shown.
_PROGRAM = """
def main():
    import ast, sys, traceback

    sys.stdout.reconfigure(line_buffering=True)
    del globals()["main"]
    try:
        tree = ast.parse(sys.stdin.read(), "code.py")
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        exec(compile(tree, "code.py", "exec"), globals())
        if last and (value := eval(compile(ast.Expression(last.value), "code.py", "eval"), globals())) is not None:
            print(repr(value))
    except Exception as error:
        lines = [each.lineno for each in traceback.extract_tb(error.__traceback__) if each.filename == "code.py"]
        sys.exit(f"\\0{type(error).__name__}: {str(error).strip()[:400]}" + (f" (line {lines[-1]})" if lines else ""))
main()
"""
MAX_CHARACTERS = 20_000  # of the output, which rollout.max_tool_tokens then cuts further


@registry.tool("python", check=check_sandbox, replaceable=True)
def python(code: str, *, seconds: Positive = 10, memory_mib: Memory = 1024, sandbox: Kind = "bubblewrap") -> str:
    """Runs Python code and gives what it prints. Nothing is kept from one call to the next."""
    outcome = Sandbox(sandbox, seconds, memory_mib).run(_PROGRAM, re.sub(r"\A\s*```\w*\n|```\s*\Z", "", code))
    printed = outcome.stdout[:MAX_CHARACTERS].rstrip()
    if outcome.exceeded:
        error = f"Stopped after {seconds:g} seconds." if outcome.exceeded == "time" else "Stopped: too much output."
    else:
        error = outcome.stderr.partition("\0")[2].strip() or (
            f"Exit status {outcome.status}." if outcome.status else ""
        )
    return "\n".join(filter(None, [error[:500], printed])) or "The code printed nothing."

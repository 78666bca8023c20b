"""A Python interpreter as a tool, in the sandbox."""

from rlkit.config import registry
from rlkit.config.settings import Positive
from rlkit.rewards.python_tests import Memory, check_sandbox
from rlkit.rewards.sandbox.process import Kind, Sandbox

# As in a notebook, the value of a last expression is shown.
_PROGRAM = """
import ast, sys
tree, names = ast.parse(sys.stdin.read()), {"__name__": "__main__"}
last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
sys.stdout.reconfigure(line_buffering=True)
exec(compile(tree, "code.py", "exec"), names)
if last and (value := eval(compile(ast.Expression(last.value), "code.py", "eval"), names)) is not None:
    print(repr(value))
"""
MAX_CHARACTERS = 20_000  # of the output, which rollout.max_tool_tokens then cuts further


@registry.tool("python", check=check_sandbox, replaceable=True)
def python(code: str, *, seconds: Positive = 10, memory_mib: Memory = 1024, sandbox: Kind = "bubblewrap") -> str:
    """Runs Python code and gives what it prints. Nothing is kept from one call to the next."""
    outcome = Sandbox(sandbox, seconds, memory_mib).run(_PROGRAM, code)
    printed = outcome.stdout[:MAX_CHARACTERS].rstrip()
    if outcome.exceeded:
        error = f"Stopped after {seconds:g} seconds." if outcome.exceeded == "time" else "Stopped: too much output."
    else:
        error = (
            (outcome.stderr.strip().splitlines() or [f"Exit status {outcome.status}."])[-1] if outcome.status else ""
        )
    return "\n".join(filter(None, [error[:500], printed])) or "The code printed nothing."

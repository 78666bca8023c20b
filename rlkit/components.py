"""List every registered component, with its parameters, their defaults, and the first line of its docstring."""

import argparse
import inspect
import json
import sys
from collections.abc import Iterator

from rlkit.config.components import Entry
from rlkit.config.plugins import load_plugins
from rlkit.config.registry import BY_SLOT
from rlkit.records.terminal import Terminal, exit_on_error

_HEADING = """# Components

The output of `python -m rlkit.components --markdown`. Without that flag it prints to the terminal. It also lists
the components of installed plugins, and of any `FILE.py` or module that it is given.
[Algorithms](algorithms.md) has the notation.
"""


def listing() -> Iterator[tuple[str, list[tuple[str, list[str], str]]]]:
    """For each slot, each component's name, parameters and summary."""
    for slot, registry in BY_SLOT.items():
        yield slot, [(name, _parameters(entry), _summary(entry)) for name, entry in sorted(registry.entries.items())]


def markdown() -> str:
    lines = [_HEADING]
    for slot, rows in listing():
        lines += [f"## `{slot}`", "", "| Name | Parameters | Summary |", "|---|---|---|"]
        for name, parameters, summary in rows:
            cells = [f"`{name}`", ", ".join(f"`{each}`" for each in parameters), summary.replace("<", "&lt;")]
            lines.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
        lines.append("")
    return "\n".join(lines)


def _parameters(entry: Entry) -> list[str]:
    shown = []
    for slot, field in entry.parameters.model_fields.items():
        default = "???" if field.is_required() else field.get_default(call_default_factory=True)
        text = default if isinstance(default, str) else json.dumps(default, default=str)
        shown.append(f"{field.alias or slot}={text}")
    return shown


def _summary(entry: Entry) -> str:
    return (inspect.getdoc(entry.source) or "").partition("\n")[0]


def main() -> None:
    parser = argparse.ArgumentParser("python -m rlkit.components", description=__doc__)
    parser.add_argument("plugins", nargs="*", help="modules or .py files to import first")
    parser.add_argument("--markdown", action="store_true", help="as the reference page of the docs")
    args, terminal = parser.parse_args(), Terminal()
    with exit_on_error():
        load_plugins(args.plugins)
    if args.markdown:
        sys.stdout.write(markdown())
        return
    for slot, rows in listing():
        terminal.say(slot, "bold")
        terminal.table([(name, "\n".join(filter(None, [summary, "  ".join(own)]))) for name, own, summary in rows])


if __name__ == "__main__":
    main()

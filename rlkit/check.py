"""Test the numerics on your own model, plugins and cluster. It takes a run's arguments, and keeps nothing."""

import asyncio
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlkit.core.errors import RunError
from rlkit.core.settings import Settings
from rlkit.core.validation import validate
from rlkit.launch.concealing import concealed
from rlkit.launch.entry import composed
from rlkit.plan import Plan
from rlkit.probes import Verdict, probed
from rlkit.records.terminal import Terminal, print_error, quiet_libraries


def check(overrides: Sequence[str] = ()) -> list[Verdict]:
    with concealed(overrides):
        return _check(composed(overrides))


def _check(config: dict[str, Any]) -> list[Verdict]:
    terminal = Terminal()
    config["trainer"]["steps"] = config["trainer"]["steps"] or 1
    config["algorithm"]["critic"]["warmup_steps"] = 0
    plan = Plan.make(validate(Settings, config), terminal)
    plan.show(terminal)
    # Beside the runs, since the nodes of a cluster must all see it.
    with quiet_libraries(), tempfile.TemporaryDirectory(prefix="rlkit-check-", dir=Path.cwd()) as scratch:
        for model in plan.models.values():
            model.fetch_weights()
        verdicts = asyncio.run(probed(plan, terminal, Path(scratch)))
    terminal.say("\nChecks", "bold")
    terminal.table([("ok" if each.holds else "FAILED", f"{each.claim}: {each.evidence}") for each in verdicts])
    return verdicts


def main() -> None:
    if {"-h", "--help"} & set(sys.argv):
        print(f"usage: python -m rlkit.check [GROUP=CHOICE ...] [KEY=VALUE ...]\n\n{__doc__}")
        return
    try:
        sys.exit(not all(verdict.holds for verdict in check(sys.argv[1:])))
    except RunError as error:
        print_error(error)
        sys.exit(error.exit_status)


if __name__ == "__main__":
    main()

"""Test the numerics on your own model, plugins and cluster. It takes a run's arguments, and keeps nothing."""

import asyncio
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from rlkit.config.settings import Settings
from rlkit.config.validation import validate
from rlkit.launch.concealing import concealed
from rlkit.launch.entry import compose
from rlkit.records.terminal import Terminal, exit_on_error, quiet_libraries
from rlkit.run.checks import CheckResult, run_checks
from rlkit.run.display import show
from rlkit.run.plan import Plan, make_plan


def check(overrides: Sequence[str] = ()) -> list[CheckResult]:
    with concealed(overrides):
        config, terminal = compose(overrides), Terminal()
        config["trainer"]["steps"] = config["trainer"]["steps"] or 1
        config["algorithm"]["critic"]["warmup_steps"] = 0
        plan = make_plan(validate(Settings, config | {"dry_run": False}), terminal)
        assert isinstance(plan, Plan)
        show(plan, terminal)
        # Beside the runs, since the nodes of a cluster must all see it.
        with quiet_libraries(), tempfile.TemporaryDirectory(prefix="rlkit-check-", dir=Path.cwd()) as scratch:
            for model in plan.models.values():
                model.fetch_weights()
            verdicts = asyncio.run(run_checks(plan, terminal, Path(scratch)))
        terminal.say("\nChecks", "bold")
        terminal.table([("ok" if each.holds else "FAILED", f"{each.claim}: {each.evidence}") for each in verdicts])
    return verdicts


def main() -> None:
    if {"-h", "--help"} & set(sys.argv):
        print(f"usage: python -m rlkit.check [GROUP=CHOICE ...] [KEY=VALUE ...]\n\n{__doc__}")
        return
    with exit_on_error():
        sys.exit(not all(verdict.holds for verdict in check(sys.argv[1:])))


if __name__ == "__main__":
    main()

"""Write report.html in the first folder: curves, diagnosis, time and samples, in one file that needs no network."""

import argparse
from pathlib import Path

from rlkit.core import secrets
from rlkit.core.errors import ConfigError, RunError, counted
from rlkit.core.files import cause_of, write_whole
from rlkit.records.report.page import may_replace, page
from rlkit.records.report.runs import find_runs
from rlkit.records.terminal import Terminal, exit_on_error


def write_report(folders: list[Path], target: Path) -> int:
    """Returns the number of runs in it."""
    try:
        if not may_replace(target):
            raise ConfigError(f"{target} is not a report of rlkit's. Nothing was changed. Name another file with -o.")
        with secrets.launching():
            write_whole(target, [page(runs := find_runs(folders))])
    except OSError as error:
        raise RunError(f"{target} was not written: {cause_of(error)} ({error.filename}).") from None
    return len(runs)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m rlkit.report", description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR", help="a run's folder, or one that holds runs")
    parser.add_argument("-o", "--output", type=Path, help="another file to write")
    args = parser.parse_args(arguments)
    target = args.output or args.folders[0] / "report.html"
    with exit_on_error():
        Terminal().say(f"Wrote {target}, of {counted(write_report(args.folders, target), 'run')}.")


if __name__ == "__main__":
    main()

"""Write report.html in the first folder: curves, diagnosis, time and samples, in one file that needs no network."""

import argparse
import sys
from pathlib import Path

from rlkit.core import secrets
from rlkit.core.errors import ConfigError, RunError
from rlkit.core.files import cause_of, write_whole
from rlkit.records.terminal import Terminal, print_error
from rlkit.report.page import may_replace, page
from rlkit.report.runs import find_runs


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m rlkit.report", description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR", help="a run's folder, or one that holds runs")
    parser.add_argument("-o", "--output", type=Path, help="another file to write")
    args = parser.parse_args(arguments)
    target = args.output or args.folders[0] / "report.html"
    try:
        if not may_replace(target):
            raise ConfigError(f"{target} is not a report of rlkit's. Nothing was changed. Name another file with -o.")
        with secrets.launching():
            runs = find_runs(args.folders)
            write_whole(target, [page(runs)])
    except OSError as error:
        print_error(RunError(f"{target} was not written: {cause_of(error)} ({error.filename})."))
        return 1
    except RunError as error:
        print_error(error)
        return error.exit_status
    Terminal().say(f"Wrote {target}, of {len(runs)} run{'s' * (len(runs) > 1)}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())

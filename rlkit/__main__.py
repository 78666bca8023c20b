"""The command line."""

import sys

from rlkit.core.errors import RunError
from rlkit.launch.entry import launch
from rlkit.records.terminal import print_error


def main() -> None:
    try:
        status = launch(sys.argv[1:])
    except RunError as error:
        print_error(error)
        status = error.exit_status
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        status = 130
    sys.exit(status)


if __name__ == "__main__":
    main()

"""The entry point of `cafenet` and of `python -m cafenet`."""

import os
import sys

from cafenet.internals import import_internals


def main() -> None:
    import_internals()
    from cafenet.cli.commands import run_command_line

    run_command_line()


if __name__ == "__main__":
    # `python -m` searches the working folder first, where a user's random.py would break torch.
    if sys.path[0] == os.getcwd():
        sys.path.append(sys.path.pop(0))
    main()

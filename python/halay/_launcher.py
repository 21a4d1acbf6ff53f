"""The `halayrun` entry point, which execs the C program that is installed in the package."""

import os
import signal
import sys


def main() -> None:
    try:
        from halay._core.library import FOLDER
    except ImportError as error:
        sys.exit(f"halayrun: {error}")
    # Python ignores these signals, and the ranks would inherit that setting.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(FOLDER / "bin/halayrun", ["halayrun", *sys.argv[1:]])

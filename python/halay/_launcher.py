"""The halayrun command, which becomes the package's own copy of the program."""

import os
import signal
import sys


def main() -> None:
    try:
        from halay._core.library import FOLDER
    except ImportError as error:
        sys.exit(f"halayrun: {error}")
    # Python ignores these, and the ranks would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(FOLDER / "bin/halayrun", ["halayrun", *sys.argv[1:]])

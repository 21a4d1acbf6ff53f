"""The `halayrun` entry point, which execs the C program that is installed in the package."""

import os
import signal
import sys
from pathlib import Path

HALAYRUN = Path(__file__).with_name("bin") / "halayrun"


def main() -> None:
    # Python ignores these signals, and the ranks would inherit that setting.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(HALAYRUN, ["halayrun", *sys.argv[1:]])

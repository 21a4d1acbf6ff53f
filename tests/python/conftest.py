"""Tests of the installed package. test_jobs.py starts jobs whose ranks run the tests in ranks/."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

os.environ.setdefault("KERAS_BACKEND", "torch")
collect_ignore = [] if "HALAYRUN_RESTART_COUNT" in os.environ else ["ranks"]


@pytest.fixture
def launch(tmp_path):
    def run(ranks, *arguments, env=None):
        halayrun = Path(sys.executable).with_name("halayrun")
        launcher = [halayrun, "--no-tag-output", "-np", ranks] if ranks else []
        return subprocess.run(
            [str(word) for word in (*launcher, sys.executable, *arguments)],
            cwd=tmp_path,
            env=os.environ | {"OMP_NUM_THREADS": "1", "HALAY_TIMEOUT_SECONDS": "60"} | (env or {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=600,
            check=False,
        )

    return run

"""The tests of ranks/ on hosts made of namespaces, where the default strategy is hybrid."""

import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.parametrize(
    ("slots", "files"),
    [
        ("host0:2,host1:1", "traffic overlap fused skipping weighted checkpoints process_group"),
        pytest.param(
            "host0:1,host1:1",
            "traffic habits reads refusals replica_check",
            marks=pytest.mark.thorough,
        ),
        pytest.param("host0:2,host1:1", "differential", marks=pytest.mark.thorough),
        pytest.param("host0:2,host1:2", "traffic differential reads", marks=pytest.mark.thorough),
    ],
)
def test_on_hosts(slots, files, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(HERE.parent / "cluster")
    from virtual_hosts import UnavailableError, VirtualHosts

    paths = [path for name in files.split() for path in sorted(HERE.glob(f"ranks/test_{name}.py"))]
    launcher = [Path(sys.executable).with_name("halayrun"), "--no-tag-output", "-H", slots]
    settings = ["env", "OMP_NUM_THREADS=1", "HALAY_TIMEOUT_SECONDS=60"]
    job = [*launcher, *settings, sys.executable, "-m", "pytest", "-x", *paths]
    try:
        with VirtualHosts(2) as hosts:
            command = hosts.command("host0", job, tmp_path)
            finished = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=900,
                check=False,
            )
    except UnavailableError as error:
        pytest.skip(str(error))
    assert finished.returncode == 0, finished.stdout + finished.stderr

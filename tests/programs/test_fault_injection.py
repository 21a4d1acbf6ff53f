"""Fault injection: each call site of an allocator, MPI, CUDA or NCCL fails on one rank of two."""

import re
import shutil

import pytest
from conftest import thorough

CAUSES = {"memory": "(?i)memory|thread", "MPI": "MPI_", "cuda": "(?i)cuda|GPU", "nccl": "(?i)nccl"}
SETTINGS = {"HALAY_TIMEOUT_SECONDS": "1", "MPIEXEC_TIMEOUT": "60"}


def run_sites(build, device, family, rank, env):
    """Yields each site's number and output lines. A new job starts whenever a fault ends one."""
    program = "fault_injection_job" if device == "cpu" else "emulated/fault_injection_job"
    if not (build.folder / "tests" / program).exists():
        pytest.skip("this build has no emulated GPU")
    first = 1
    while True:
        finished = build.run(program, device, family, rank, first, ranks=2, env=SETTINGS | env)
        lines = re.findall(r"^(\d+) (.*)", finished.stdout, re.MULTILINE)
        assert lines, f"at site {first}: {finished.stderr}"
        last = int(lines[-1][0])
        for site in range(first, last + 1):
            yield site, [text for number, text in lines if int(number) == site]
            shutil.rmtree(build.work / f"site{site}", ignore_errors=True)
        if sum(int(number) == last for number, _ in lines) == 1 and finished.returncode == 0:
            return
        has_said_why = finished.returncode == 1 and " shutdown " in lines[-1][1]
        assert finished.returncode == 0 or has_said_why, f"{lines[-1]}: {finished.stderr}"
        first = last + 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "family", "rank", "env"),
    [
        ("cpu", "memory", 0, {}),
        thorough("cpu", "memory", 1, {}),
        ("cpu", "MPI", 1, {}),
        thorough("cpu", "MPI", 0, {"HALAY_TRANSPORT": "messages"}),
        thorough("cpu", "memory", 1, {"TEST_HOSTS": "ab"}),
        thorough("cuda", "memory", 0, {}),
        thorough("cuda", "cuda", 1, {}),
        ("cuda", "nccl", 0, {}),
    ],
)
def test_the_job_names_the_cause_or_recovers_and_leaks_nothing(build, device, family, rank, env):
    *injected, (_, (baseline,)) = run_sites(build, device, family, rank, env)
    assert len(injected) > 10
    assert baseline.startswith("end 0 ")
    faults = []
    for site, lines in injected:
        end = [line for line in lines if line.startswith("end")]
        errors = [
            line.split(" ", 3)[3]
            for line in lines
            if re.match(r"\S+ (scenario|shutdown) [1-9]", line)
        ]
        if errors and not re.search(CAUSES[family], errors[0]):
            faults.append(f"{site} hides its cause: {lines}")
        if end and not end[0].startswith("end 0 "):
            faults.append(f"{site} leaks: {lines}")
        if not errors and end != [baseline]:
            faults.append(f"{site} changes the result: {lines}")
    assert not faults, "\n".join(faults)

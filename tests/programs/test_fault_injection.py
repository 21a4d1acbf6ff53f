"""Each place that allocates, or calls MPI, CUDA or NCCL, fails in turn on one rank of two."""

import re
import shutil

import pytest
from conftest import thorough

CAUSES = {"memory": "(?i)memory|thread", "MPI": "MPI_", "cuda": "(?i)cuda|GPU", "nccl": "(?i)nccl"}
SETTINGS = {"HALAY_TIMEOUT_SECONDS": "1", "MPIEXEC_TIMEOUT": "60"}


def tours(build, device, family, rank, env):
    """Yields each place's lines, starting a new job whenever one has broken."""
    program = "fault_injection_job" if device == "cpu" else "emulated/fault_injection_job"
    if not (build.folder / "tests" / program).exists():
        pytest.skip("this build has no emulated GPU")
    first = 1
    while True:
        finished = build.run(program, device, family, rank, first, ranks=2, env=SETTINGS | env)
        lines = re.findall(r"^(\d+) (.*)", finished.stdout, re.MULTILINE)
        assert lines, f"at place {first}: {finished.stderr}"
        last = int(lines[-1][0])
        for place in range(first, last + 1):
            yield place, [text for number, text in lines if int(number) == place]
            shutil.rmtree(build.work / f"place{place}", ignore_errors=True)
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
def test_the_job_names_the_cause_or_copes_and_leaks_nothing(build, device, family, rank, env):
    *sabotaged, (_, (untouched,)) = tours(build, device, family, rank, env)
    assert len(sabotaged) > 10
    assert untouched.startswith("end 0 ")
    faults = []
    for place, lines in sabotaged:
        end = [line for line in lines if line.startswith("end")]
        errors = [
            line.split(" ", 3)[3] for line in lines if re.match(r"\S+ (tour|shutdown) [1-9]", line)
        ]
        if errors and not re.search(CAUSES[family], errors[0]):
            faults.append(f"{place} hides its cause: {lines}")
        if end and not end[0].startswith("end 0 "):
            faults.append(f"{place} leaks: {lines}")
        if not errors and end != [untouched]:
            faults.append(f"{place} changes the result: {lines}")
    assert not faults, "\n".join(faults)

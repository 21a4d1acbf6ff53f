"""Diagnostics: stall reports, the history of operations, the timeline, summary and settings."""

import json
import os
import re
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from conftest import processes_in, thorough, wait_until

HOST = re.escape(socket.gethostname()[:63])
NO_LEAK_CHECK = {"ASAN_OPTIONS": "detect_leaks=0"}
CPU_PHASES = ["before", "header", "reduce", "norms", "allgather", "named"]
FAULTS = [("cpu", phase) for phase in CPU_PHASES] + [("cuda", "reduce"), ("cuda", "allgather")]
FAULTS_ON_HOSTS = [(relays, phase) for relays in ({}, {"TEST_RELAYS": "1"}) for phase in CPU_PHASES]


def rotate_faulty_rank(cases, faulty_ranks):
    """Pairs each case with each rank. All but one rank a case, in rotation, are marked thorough."""
    return [
        (*case, faulty_rank)
        if faulty_rank == faulty_ranks[number % len(faulty_ranks)]
        else thorough(*case, faulty_rank)
        for number, case in enumerate(cases)
        for faulty_rank in faulty_ranks
    ]


def run_phased(build, device, faulty_rank, signal_number, phase, ranks=3, **extra):
    program = "phased_job" if device == "cpu" else "emulated/phased_job"
    if not (build.folder / "tests" / program).exists():
        pytest.skip("this build has no emulated GPU")
    started = time.monotonic()
    settings = NO_LEAK_CHECK | {"HALAY_TIMEOUT_SECONDS": "1.5"} | extra
    # These jobs end as a user's would, with mpirun's usual pause between its signals.
    settings["OMPI_MCA_odls_base_sigkill_timeout"] = "1"
    arguments = (device, faulty_rank, int(signal_number), phase)
    finished = build.run(program, *arguments, ranks=ranks, env=settings)
    assert finished.returncode != 0
    # mpirun exits once it has sent SIGKILL, without waiting for the kernel to end the ranks.
    wait_until(lambda: not processes_in(build.work))
    assert time.monotonic() - started < 10
    return finished


@pytest.mark.slow
@pytest.mark.parametrize(("device", "phase", "faulty_rank"), rotate_faulty_rank(FAULTS, range(3)))
def test_a_rank_killed_in_any_phase_ends_the_job(build, device, phase, faulty_rank):
    assert "signal 9" in run_phased(build, device, faulty_rank, signal.SIGKILL, phase).stderr


@pytest.mark.slow
@pytest.mark.parametrize(("device", "phase", "faulty_rank"), rotate_faulty_rank(FAULTS, range(3)))
def test_a_rank_stopped_in_any_phase_is_named_by_the_others(build, device, phase, faulty_rank):
    finished = run_phased(build, device, faulty_rank, signal.SIGSTOP, phase)
    # Only the other ranks' reports count. mpirun resumes the stopped rank before killing it, and
    # on a GPU that rank may then report the timeout too.
    other = f"rank [^{faulty_rank}]"
    reports = re.findall(f"^{other}: 6 (.*)", finished.stdout, re.MULTILINE)
    assert len(reports) == 2, finished.stdout
    named = (
        f"has waited 1.5 s for rank {faulty_rank} on {HOST}, whose last operation was '.*' in step"
    )
    # NCCL does not say which rank it waits for, so a GPU's report cannot name one.
    assert all(re.search(named if device == "cpu" else "has waited 1.5 s", one) for one in reports)
    assert len(re.findall(f"the last operations of {other}", finished.stderr)) == 2
    assert " allreduce 'loss' in step 3; halay_step in step 3" in finished.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("relays", "phase", "faulty_rank"), rotate_faulty_rank(FAULTS_ON_HOSTS, (0, 3))
)
def test_a_stopped_rank_is_named_through_relays_and_across_hosts(build, relays, phase, faulty_rank):
    fake_hosts = relays | {"TEST_HOSTS": "aabbcc"}
    finished = run_phased(build, "cpu", faulty_rank, signal.SIGSTOP, phase, ranks=6, **fake_hosts)
    named_ranks = re.findall(r"^rank \d: 6 .*has waited 1.5 s for rank (\d)", finished.stdout, re.M)
    assert named_ranks == [str(faulty_rank)] * 5, finished.stdout


@pytest.mark.parametrize(
    "variable", ["HALAY_STALL_WARNING_SECONDS", "HOROVOD_STALL_CHECK_TIME_SECONDS"]
)
def test_one_rank_warns_of_a_stall_and_the_job_goes_on(build, variable):
    finished = build.run("named_job", "straggle", ranks=3, env={variable: " 0.6\r"})
    assert finished.returncode == 0
    warning = (
        f"halay: warning: allreduce 'fc2/weight' has waited 0.6 s for rank 2 on {HOST}, "
        "whose last operation was 'fc1/bias' in step 2\n"
    )
    assert len(re.findall(warning, finished.stderr)) == 1, finished.stderr


@pytest.mark.parametrize(
    "quiet", [{"HOROVOD_STALL_CHECK_DISABLE": "1"}, {"HOROVOD_LOG_LEVEL": "FATAL"}]
)
def test_horovods_settings_silence_the_warning(build, quiet):
    settings = {"HOROVOD_STALL_CHECK_TIME_SECONDS": "0.2"} | quiet
    finished = build.run("named_job", "straggle", ranks=2, env=settings)
    assert (finished.returncode, finished.stderr) == (0, "")


def test_an_operation_that_only_rank_0_submits_is_named_with_those_that_lack_it(build):
    settings = NO_LEAK_CHECK | {"HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": "1.5", "HALAY_TIMELINE": "t"}
    finished = build.run("named_job", "diverge", ranks=3, env=settings)
    assert finished.returncode == 1
    lone = r"6 allreduce 'val_loss' has waited 1.5 s for rank 1 .*'halay_step'.* for rank\(s\) 2;"
    assert re.search(lone, finished.stdout)
    assert len(re.findall("6 halay_step .* for rank 0 .* was 'val_loss'", finished.stdout)) == 2
    events = json.loads((build.work / "t.rank1").read_text())
    assert "halay_optimizer_commit" in {event["name"] for event in events}


@pytest.mark.parametrize(
    "call",
    [
        "halay_shutdown",
        "halay_optimizer_destroy",
        "halay_process_set_remove",
        "halay_timeline_stop",
    ],
)
def test_a_rank_that_has_finished_warns_but_does_not_time_out(build, call):
    settings = {"HALAY_TIMEOUT_SECONDS": "1.5", "HALAY_STALL_WARNING_SECONDS": "0.5"}
    finished = build.run("named_job", call, ranks=2, env=settings)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert f"{call} has waited 0.5 s for rank 0" in finished.stderr


def test_a_rank_with_no_timeout_learns_that_another_has_timed_out(build):
    settings = NO_LEAK_CHECK | {"HALAY_TIMEOUT_SECONDS": "1.5"}
    finished = build.run("named_job", "hang", ranks=3, env=settings)
    assert finished.returncode != 0
    assert "6 on rank 0: allreduce 'loss' has waited 1.5 s for rank 2" in finished.stdout


def test_the_summary_names_the_slowest_rank(build):
    finished = build.run("named_job", "straggle", ranks=3, env={"HALAY_SUMMARY": "On"})
    pattern = r"(?:mean of 3 rank\(s\)|slowest, rank 2 on \S+): compute (\S+), waiting (\S+), comm"
    mean, slowest = ([float(x) for x in found] for found in re.findall(pattern, finished.stderr))
    assert slowest[0] >= 1
    assert mean[1] > 0.5 > slowest[1]


def runs_of(path, name):
    events = json.loads(path.read_text(encoding="utf-8"))
    return [event for event in events if event["name"] == name and event["ph"] == "X"]


def expect_one_clock(path):
    # The ranks submitted the operation a second apart, but ran it together.
    runs = runs_of(path, "fc2/weight")
    assert sorted(run["pid"] for run in runs) == [0, 1]
    assert max(run["ts"] for run in runs) - min(run["ts"] for run in runs) < 0.3e6
    assert min(run["ts"] for run in runs) > 1e6


def test_any_name_gives_a_valid_timeline(build):
    settings = {"HOROVOD_TIMELINE": "My Trace.json"}
    assert build.run("named_job", "names", ranks=2, env=settings).returncode == 0
    path = build.work / "My Trace.json"
    for name in ('say "hi"\\\n\t\x01', "café \ufffd", "halay_step"):
        assert len(runs_of(path, name)) == 2
    expect_one_clock(path)


def test_the_timeline_corrects_for_a_rank_with_another_clock(build):
    shifted = ["unshare", "--time", "--monotonic", "1000"]
    if subprocess.run([*shifted, "true"], capture_output=True, check=False).returncode != 0:
        pytest.skip("this user may not make time namespaces")
    command = [*build.command("named_job", "straggle", ranks=1), ":", "-np", "1", *shifted]
    command += build.command("named_job", "straggle")
    assert build.execute(command, NO_LEAK_CHECK | {"HALAY_TIMELINE": "t.json"}).returncode == 0
    expect_one_clock(build.work / "t.json")


def test_the_events_of_fused_operations_and_groups_nest(build):
    assert build.run("named_job", "fuse", ranks=2, env={"HALAY_TIMELINE": "t"}).returncode == 0
    events = json.loads((build.work / "t").read_text())
    runs = [event for event in events if event["ph"] == "X" and event["pid"] == 1]
    assert len({run["name"] for run in runs}) == 51
    spans = sorted({(round(run["ts"] * 1000), round(run["dur"] * 1000)) for run in runs})
    assert len(spans) < len(runs)
    assert all(start + length <= later for (start, length), (later, _) in zip(spans, spans[1:]))


def test_a_timeline_that_cannot_be_written_is_the_error_of_the_shutdown(build):
    finished = build.run("named_job", "fuse", ranks=2, env={"HALAY_TIMELINE": "/dev/full"})
    assert finished.returncode == 1
    error = "11 on rank 0: cannot write the timeline /dev/full: No space left on device\n"
    assert finished.stdout == error * 2


def test_the_shutdown_waits_for_a_disk_that_is_slower_than_the_deadline(build):
    def read_late():
        with (build.work / "pipe").open() as pipe:
            time.sleep(3)
            return json.load(pipe)

    os.mkfifo(build.work / "pipe")
    with ThreadPoolExecutor() as pool:
        events = pool.submit(read_late)
        settings = {"HALAY_TIMELINE": "pipe", "HALAY_TIMEOUT_SECONDS": "1.5"}
        finished = build.run("named_job", "fuse", ranks=2, env=settings)
        # This ends the reader's wait if the job never opened the pipe.
        os.close(os.open(build.work / "pipe", os.O_RDWR))
    assert finished.returncode == 0, finished.stdout
    assert {event["pid"] for event in events.result()} == {0, 1}


def test_a_program_can_record_part_of_its_run(build):
    finished = build.run("named_job", "part", ranks=2, env={"HOROVOD_TIMELINE": "DYNAMIC"})
    assert finished.returncode == 0, finished.stderr
    assert [path.name for path in build.work.iterdir()] == ["part.json"]
    assert len(runs_of(build.work / "part.json", "seen")) == 2
    assert not runs_of(build.work / "part.json", "unseen")


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("HOROVOD_FUSION_THRESHOLD", "64M", "HOROVOD_FUSION_THRESHOLD is '64M', but must be"),
        ("HOROVOD_STALL_CHECK_TIME_SECONDS", "-1", "must be a number of seconds"),
        ("HOROVOD_LOG_LEVEL", "loud", "HOROVOD_LOG_LEVEL"),
        ("HALAY_SUMMARY", "maybe", "HALAY_SUMMARY"),
        ("HALAY_TIMELINE", "no/such/folder", "cannot write the timeline no/such/folder"),
    ],
)
def test_a_bad_value_is_named(build, variable, value, message):
    finished = build.run("named_job", "nothing", env={variable: value})
    assert finished.returncode == 1
    assert message in finished.stdout


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("HALAY_TIMEOUT", "HALAY_TIMEOUT_SECONDS"), ("HALAY_TRANSPROT", "HALAY_TRANSPORT")],
)
def test_a_misspelt_setting_is_reported_once(build, typed, meant):
    finished = build.run("named_job", "nothing", ranks=2, env={typed: "1"})
    expected = f"halay: warning: {typed} is not a setting, and is ignored; the nearest is {meant}\n"
    assert (finished.returncode, finished.stderr) == (0, expected)


def test_the_debug_level_says_what_each_rank_chose(build):
    finished = build.run("named_job", "nothing", ranks=2, env={"HOROVOD_LOG_LEVEL": "trace"})
    assert len(re.findall(r"rank \d of 2 on .* a background thread", finished.stderr)) == 2


def test_ranks_must_fuse_alike(build):
    command = [*build.command("named_job", "nothing", ranks=1), ":", "-np", "1"]
    command += ["env", "HOROVOD_FUSION_THRESHOLD=0", *build.command("named_job", "nothing")]
    assert (
        "has fusion_bytes 67108864, but rank 1 has fusion_bytes 1" in build.execute(command).stdout
    )


@pytest.mark.parametrize(
    "launcher",
    [
        {"PMI_SIZE": "4", "PMI_RANK": "2"},
        {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0"},
        {"WORLD_SIZE": "4", "RANK": "1"},
    ],
)
def test_a_launcher_that_mpi_does_not_support_is_explained(build, launcher):
    finished = build.run("named_job", "nothing", env=launcher)
    assert finished.returncode == 1
    assert f"as rank 0 of 1, but {next(iter(launcher))} is 4" in finished.stdout


@pytest.mark.slow
def test_a_tensor_of_more_than_2_to_31_elements(build):
    memory = Path("/proc/meminfo").read_text()
    if int(re.search(r"MemAvailable: +(\d+)", memory)[1]) < 6 << 20:
        pytest.skip("this needs 6 GiB of memory")
    assert build.run("named_job", "long", ranks=2).returncode == 0


def test_the_embedding_example_pools_its_half(build):
    assert build.run("examples/embed", ranks=4).stdout == "mean 11, peak 12\n"

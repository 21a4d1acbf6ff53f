"""Jobs that halayrun runs on one host. tests/cluster/ has the jobs on several hosts."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from conftest import processes_in, wait_until

SHELL_SPECIAL = [
    "a b",
    "",
    "it's",
    '"$HOME"',
    "`date`;*",
    ":",
    "-np",
    "two\nlines\r\\n",
    "caf\u00e9",
]


def command(build, *arguments):
    return [str(word) for word in (build.folder / "bin/halayrun", *arguments)]


def halayrun(build, *arguments, env=None):
    return build.execute(command(build, *arguments), env)


def script(text):
    return ["sh", "-c", f"rank=${{OMPI_COMM_WORLD_RANK:-$PMI_RANK}}; {text}"]


@contextmanager
def running(build, *flags, first="", then="while sleep 0.05; do :; done"):
    """Yields a job of two ranks, once both have run the shell command `first`."""
    argv = command(build, "-np", 2, *flags, *script(f"{first}\n: >ready$rank; {then}"))
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(argv, cwd=build.work, env=build.environment, text=True, **pipes) as job:
        try:
            wait_until(lambda: len(list(build.work.glob("ready*"))) == 2)
            time.sleep(0.2)  # so that the supervisor knows that both ranks have started
            yield job
        finally:
            job.kill()
    wait_until(lambda: not processes_in(build.work))


def test_training_gives_the_same_weights_as_under_mpirun(build, data):
    flags = ["--data", data, "--batch", 32, "--epochs", 1, "--reproducible"]
    program = build.folder / "bin/halay-train"
    finished = halayrun(build, "-np", 2, program, *flags, env={"TERM": "xterm"})
    assert "[#" not in finished.stdout, "a progress bar, in what is not a terminal"
    assert finished.returncode == 0, finished.stderr
    expected = build.run("halay-train", *flags, ranks=2).stdout.splitlines()[-1]
    assert finished.stdout.splitlines()[-1] == f"[0] {expected}"


def test_lines_are_tagged_whole_and_in_order_and_copied_to_files(build):
    text = "seq -f %0300g 3000; printf 'no end' >&2"
    finished = halayrun(build, "-np", 3, "--output-filename", "my logs/a", *script(text))
    lines = [f"{number:0300}" for number in range(1, 3001)]
    for rank in range(3):
        assert re.findall(rf"^\[{rank}\] (.*)", finished.stdout, re.M) == lines
        assert f"[{rank}] no end\n" in finished.stderr
        assert (build.work / f"my logs/a/rank.{rank}/stdout").read_text().splitlines() == lines
        assert (build.work / f"my logs/a/rank.{rank}/stderr").read_text() == "no end"
    assert halayrun(build, "-np", 1, "--no-tag-output", "echo", "plain").stdout == "plain\n"
    assert "cannot write /dev/null/" in halayrun(build, "--output-filename=/dev/null", "env").stderr


def test_rank_0_reads_the_input(build):
    finished = build.execute(["sh", "-c", 'echo hi | "$@"', "sh", *command(build, "-np", 1, "cat")])
    assert finished.stdout == "[0] hi\n"


def test_ranks_are_bound_apart_unless_told_not_to_be(build):
    cpus = os.sched_getaffinity(0)
    if len(cpus) < 2:
        pytest.skip("there is only one CPU")

    def shares(*flags):
        program = [sys.executable, "-c", "import os; print(*os.sched_getaffinity(0))"]
        lines = halayrun(build, "-np", 2, *flags, *program).stdout.splitlines()
        return [set(map(int, line.split()[1:])) for line in lines]

    first, second = shares()
    assert first.isdisjoint(second)
    assert shares("--no-bind") == [cpus, cpus]


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [("exit 7", 7, "exited with status 7"), ("kill -KILL $$", 137, "was ended by signal 9")],
)
def test_the_failing_ranks_status_is_passed_on_and_nothing_is_left(build, fault, status, message):
    text = f"trap '' TERM; setsid sleep 200 & [ $rank = 1 ] && sleep 0.3 && {fault}; sleep 200"
    finished = halayrun(build, "-np", 3, *script(text))
    assert finished.returncode == status
    assert finished.stderr.startswith(f"halayrun: rank 1 on localhost {message}")
    assert not processes_in(build.work)


def test_a_missing_program_is_named(build):
    finished = halayrun(build, "-np", 1, "./absent")
    assert finished.returncode == 127
    assert "cannot run ./absent: No such file" in finished.stderr


@pytest.mark.parametrize(("name", "is_run"), [("mine", True), ("true", False)])
def test_the_working_folder_is_searched_after_the_path(build, name, is_run):
    (build.work / name).write_text("#!/bin/sh\n: >ran\n")
    (build.work / name).chmod(0o755)
    assert halayrun(build, "-np", 1, name).returncode == 0
    assert (build.work / "ran").exists() == is_run


def test_mpiruns_own_failure_is_passed_on(build):
    finished = halayrun(build, "--mpi-args=--no-such-flag", "true")
    assert finished.returncode != 0
    assert "no-such-flag" in finished.stderr
    assert "halayrun: mpirun exited with status" in finished.stderr


def test_an_mpirun_that_succeeds_without_ranks_is_a_failure(build):
    finished = halayrun(build, "-np", 2, "--mpi-args=--version", "true")
    assert finished.returncode == 1
    assert "mpirun ended after starting 0 of 2 rank(s)" in finished.stderr


@pytest.mark.parametrize(
    "flags", [["--mpi-args=--mca note '$HOME'"], ["-x", 'OMPI_MCA_note=a"b'], ["--mpi-args='`'"]]
)
def test_a_value_that_mpirun_would_give_a_shell_is_refused(build, flags):
    finished = halayrun(build, *flags, "true")
    assert finished.returncode == 1
    assert "would let a shell act" in finished.stderr


def test_output_that_cannot_be_written_fails_the_job(build):
    command = ["sh", "-c", '"$0" -np 1 echo hello >/dev/full', build.folder / "bin/halayrun"]
    finished = build.execute(command)
    assert finished.returncode == 1
    assert "output was lost: No space left" in finished.stderr


def test_horovodruns_other_flags_are_ignored_or_explained(build):
    ignored = ["--gloo", "--autotune-log-file", "log", "--no-torus-allreduce", "-prefix-timestamp"]
    finished = halayrun(build, *ignored, "--dry-run", "true")
    assert (finished.returncode, finished.stderr.count("has no effect")) == (0, 4)


def test_an_mpirun_that_starts_nothing_is_given_up_on(build):
    real = re.search(r"mpirun: (\S+)", halayrun(build, "--dry-run", "true").stdout)[1]
    stuck = build.work / "stuck"
    stuck.write_text(f'#!/bin/sh\n[ "$1" = --version ] && exec {real} "$1"\nsleep 200\n')
    stuck.chmod(0o755)
    finished = halayrun(build, "--mpirun", stuck, "--start-timeout", 2, "true")
    assert finished.returncode == 1
    assert "mpirun started no ranks on localhost within 2 s" in finished.stderr
    assert not processes_in(build.work)


def signal_processes(build, pattern, number):
    for process in processes_in(build.work):
        with suppress(OSError):
            if re.search(pattern, (process / "comm").read_text()):
                os.kill(int(process.name), number)


# Rank 0 fails at once, and rank 1 saves for longer than a failure would leave it.
SAVING = """
import os, signal, sys, time
rank = int(os.environ["HALAY_RANK"])
def save(number, _):
    print("got", number)
    time.sleep(3.5 * rank)
    print("saved")
    sys.exit(9 * (1 - rank))
signal.signal(signal.SIGTERM, save)
signal.signal(signal.SIGUSR1, save)
open(f"saving{rank}", "w").close()
time.sleep(100)"""


@pytest.mark.parametrize(
    ("sent", "names"),
    [
        (signal.SIGTERM, None),
        (signal.SIGUSR1, None),
        (signal.SIGTERM, "."),
        (signal.SIGTERM, "halayrun"),
    ],
)
def test_a_stopped_jobs_ranks_get_one_signal_and_time_to_save(build, sent, names):
    with running(build, "--max-restarts", 3, then=f"exec '{sys.executable}' -c '{SAVING}'") as job:
        wait_until(lambda: len(list(build.work.glob("saving*"))) == 2)
        if names:
            signal_processes(build, names, sent)
        job.send_signal(sent)
        time.sleep(1)
        job.send_signal(sent)
        output, errors = job.communicate(timeout=30)
    assert job.returncode == 143, errors
    assert "rank 0 on localhost exited with status 9" in errors
    assert "restart" not in errors
    expected = [f"[{rank}] {line}" for rank in range(2) for line in (f"got {sent}", "saved")]
    assert sorted(output.splitlines()) == expected


@pytest.mark.parametrize(
    ("fault", "messages"),
    [
        ("exit 0", ["rank 1 on localhost has exited without calling halay_init"]),
        # Open MPI ends the job itself if the others are already waiting when the rank exits.
        ("sleep 1 && exit 0", ["rank 1 on localhost has exited without calling halay_init"]),
        ("sleep 200", [f"halay_init has waited {s} s for rank 1 on localhost" for s in (2, 3)]),
    ],
)
def test_a_rank_that_never_calls_halay_init_is_named(build, fault, messages):
    limits = {"HALAY_STALL_WARNING_SECONDS": "2", "HALAY_TIMEOUT_SECONDS": "3"}
    limits = {} if "exit" in fault else limits
    text = f"[ $rank = 1 ] && {fault}; exec '{build.folder}/examples/minimal'"
    finished = halayrun(build, "-np", 3, *script(text), env=limits)
    assert finished.returncode == 1
    assert all(message in finished.stderr for message in messages), finished.stderr
    assert not processes_in(build.work)


def test_under_plain_mpirun_the_wait_in_halay_init_ends_too(build):
    text = f"[ $rank = 1 ] && exec sleep 200; exec '{build.folder}/examples/minimal'"
    finished = build.execute(["mpirun", "-np", "2", *script(text)], {"HALAY_TIMEOUT_SECONDS": "1"})
    assert "halay_init has waited 1 s for the other ranks" in finished.stderr


def test_a_job_starts_from_within_another(build):
    inner = command(build, "-np", 3, build.folder / "examples/minimal")
    assert build.execute(["mpirun", "-np", "1", *inner]).stdout == "[0] w = 2.00\n"


def test_a_second_job_keeps_the_first_ones_logs_and_timeline(build):
    flags = ["--output-filename", "logs", "--timeline-filename", "t.json"]
    for ranks in (1, 2, 3):
        assert (
            halayrun(build, "-np", ranks, *flags, build.folder / "examples/minimal").returncode == 0
        )
    assert (build.work / "logs/rank.0/stdout").read_text() == "w = 1.00\nw = 1.50\nw = 2.00\n"
    timelines = [(build.work / name).read_text() for name in ("t.json.1", "t.json.2", "t.json")]
    assert [text.count("process_name") for text in timelines] == [1, 2, 3]


@pytest.mark.parametrize(
    ("sent", "first", "message"),
    [
        (signal.SIGTERM, "", "was ended by signal 15"),
        (signal.SIGTERM, "trap '' TERM", "did not end within 1 s"),
        (signal.SIGINT, "", "on signal 2"),
        (signal.SIGKILL, "trap '' TERM; setsid sleep 200 &", ""),
    ],
)
def test_a_signal_ends_any_job(build, sent, first, message):
    if signal.getsignal(sent) == signal.SIG_IGN:
        pytest.skip(f"the tests were started with {sent.name} ignored")
    first = f"ls -d $(env | grep -o '/dev/shm/halayrun-[0-9a-f]*') >>session_dirs; {first}"
    with running(build, "--max-restarts", 3, "--grace-period", 1, first=first) as job:
        job.send_signal(sent)
        errors = job.communicate(timeout=30)[1]
    assert job.returncode == (-sent if sent == signal.SIGKILL else 128 + sent)
    assert message in errors
    assert "restart" not in errors
    made = set(map(Path, (build.work / "session_dirs").read_text().split()))
    assert made
    assert not any(folder.exists() for folder in made)


def test_a_reader_that_pauses_loses_nothing_and_is_no_lost_host(build):
    with running(build, "--host-timeout", 2, then="seq -f %01000g 5000") as job:
        time.sleep(3)
        output, errors = job.communicate(timeout=60)
    assert job.returncode == 0, errors
    assert output.count("\n") == 10000


def test_a_reader_that_leaves_ends_the_job(build):
    with running(build, then="yes") as job:
        job.stdout.close()
        assert job.wait(timeout=30) == 128 + signal.SIGPIPE


@pytest.mark.parametrize(("restarts", "status"), [(1, 5), (3, 0)])
def test_a_failed_job_is_restarted_up_to_the_limit(build, restarts, status):
    text = "echo $HALAYRUN_RESTART_COUNT; [ $HALAYRUN_RESTART_COUNT = 2 ] || exit 5"
    flags = ["-np", 1, "--max-restarts", restarts, "--output-filename", "logs"]
    assert halayrun(build, *flags, *script(text)).returncode == status
    assert (build.work / "logs/rank.0/stdout").read_text().split() == list("012")[: restarts + 1]


def test_the_doctor_lists_each_rank(build):
    finished = halayrun(build, "-np", 2, "--doctor")
    assert len(re.findall(r"^ +[01]  .*MPI", finished.stdout, re.M)) == 2
    assert (finished.returncode == 0) == ("Nothing stands out" in finished.stdout)


def with_ssh(build, text):
    """A stand-in for ssh, which reaches nothing but this machine."""
    folder = build.work / "tools"
    folder.mkdir()
    (folder / "ssh").write_text(f'#!/bin/sh\nprintf "%s\\n" "$@" >ssh-arguments\n{text}\n')
    (folder / "ssh").chmod(0o755)
    return {"PATH": f"{folder}:{os.environ['PATH']}"}


LOGIN_SHELL = 'printf "Welcome!"; for last; do :; done; cd / && exec sh -c "$last"'


def test_arguments_and_variables_arrive_unchanged_through_ssh(build):
    (build.work / "my key").touch()
    settings = with_ssh(build, LOGIN_SHELL) | {"LD_LIBRARY_PATH": "/it's; $(exit 1)"}
    program = "import os, sys; print(ascii([os.environ['A'], *sys.argv[1:]]))"
    flags = ["-H", "me@far:1", "-p", 2222, "-i", "my key", "-x", "A=$b 'c'"]
    finished = halayrun(build, *flags, sys.executable, "-c", program, *SHELL_SPECIAL, env=settings)
    expected = ["$b 'c'", *SHELL_SPECIAL]
    assert finished.stdout == f"[0] {expected!a}\n", finished.stderr
    assert "\n-p\n2222\n-i\nmy key\nme@far\n" in (build.work / "ssh-arguments").read_text()


@pytest.mark.parametrize(
    ("behaviour", "flags", "cause"),
    [
        ("exec sleep 200", ["--start-timeout", 1], "no answer within 1 s"),
        ("echo 'Permission denied (publickey).' >&2; exit 255", [], "Permission denied"),
        (f"exec </dev/null; {LOGIN_SHELL}", [], "the remote shell must forward standard input"),
        (LOGIN_SHELL, ["--network-interface", "absent9"], "it has no network interface absent9"),
    ],
)
def test_a_host_that_cannot_be_used_is_named(build, behaviour, flags, cause):
    finished = halayrun(build, "-H", "far:1", *flags, "true", env=with_ssh(build, behaviour))
    assert finished.returncode == 1
    assert f"halayrun: cannot use far: {cause}" in finished.stderr
    assert not processes_in(build.work)


@pytest.mark.parametrize(("min_np", "output"), [(2, "[0] up\n[1] up\n"), (3, "")])
def test_min_np_goes_on_without_a_host_while_enough_slots_remain(build, min_np, output):
    flags = ["-np", 4, "-H", "far,localhost", "--min-np", min_np, "echo", "up"]
    finished = halayrun(build, *flags, env=with_ssh(build, "exit 255"))
    assert "".join(sorted(finished.stdout.splitlines(keepends=True))) == output
    assert ("--min-np is 3, but the hosts that answered have 2 slot(s)" in finished.stderr) == (
        not output
    )

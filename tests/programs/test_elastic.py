"""Elastic jobs on one host. tests/cluster/ loses and adds whole hosts."""

import csv
import os
import re
import signal
import stat
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from conftest import processes_in, wait_until
from test_launch import command, halayrun

ENDLESS = ["--batch", 32, "--epochs", 100000, "--reproducible"]
RESUMED = r"; going on from step (\d+) with (\d) rank\(s\) on 1 host\(s\), after [\d.]+ s"


class Training:
    def __init__(self, build, train, process):
        self.build, self.train, self.process = build, train, process

    @property
    def output(self):
        return (self.build.work / "output").read_text()

    def wait_for(self, pattern, count=1):
        wait_until(lambda: len(re.findall(pattern, self.output)) >= count)

    def train_a_while(self):
        self.wait_for("epoch ", self.output.count("epoch ") + 3)

    def environments(self):
        found = {}
        for process in processes_in(self.build.work):
            with suppress(OSError):
                entries = (process / "environ").read_text().split("\0")
                found[int(process.name)] = dict(one.partition("=")[::2] for one in entries)
        return found

    def signal_rank(self, rank, number):
        ranks = self.environments().items()
        os.kill(next(pid for pid, env in ranks if env.get("HALAY_RANK") == str(rank)), number)

    def stop_and_compare(self, first_step=0):
        """Stops the job, and compares its weights with those of one undisturbed rank."""
        self.train_a_while()
        self.process.terminate()
        assert self.process.wait(30) == 143
        first_step = int([(first_step,), *re.findall(RESUMED, self.output)][-1][0])
        steps, weights = re.search(r"(\d+) steps in.*hash=(\w+)", self.output, re.S).groups()
        undisturbed = self.build.result(*self.train, "--stop-after", first_step + int(steps))
        assert undisturbed["weights_hash"] == weights


@contextmanager
def training(build, data, flags, *train_flags, program="halay-train"):
    device = "cuda" if "emulated" in program else "cpu"
    train = [program, "--data", data, *ENDLESS, "--device", device]
    path = build.folder / ("tests" if device == "cuda" else "bin") / program
    # A shell ignores SIGINT for a job in the background, and halayrun would leave it ignored.
    argv = ["env", "--default-signal=INT"]
    argv += command(build, *flags, path, *train[1:], "--snapshot-every", 5, *train_flags)
    with (build.work / "output").open("w") as output:
        process = subprocess.Popen(
            argv, cwd=build.work, env=build.environment, stdout=output, stderr=output
        )
    try:
        job = Training(build, train, process)
        job.train_a_while()
        yield job
    finally:
        process.kill()
        process.wait()
        print(job.output)
    wait_until(lambda: not processes_in(build.work))


def list_slots(build, slots):
    (build.work / "new").write_text(f"localhost:{slots}\n" if slots else "")
    (build.work / "new").replace(build.work / "hosts")
    return ["--host-discovery-script", "cat hosts"]


@pytest.mark.parametrize("flags", [["--elastic"], ["--max-restarts", 2]])
def test_a_killed_rank_costs_one_line_and_no_bit(build, data, flags):
    with training(build, data, [*flags, "-np", 3], "--log-dir", "logs") as job:
        for count, rank in enumerate([0, 2], 1):
            job.signal_rank(rank, signal.SIGKILL)
            job.wait_for(RESUMED, count)
            job.train_a_while()
        lines = re.findall("^halayrun: .*", job.output, re.M)
        job.stop_and_compare()
    for rank, line in zip([0, 2], lines, strict=True):
        assert re.fullmatch(f"halayrun: rank {rank} on localhost was ended by .*{RESUMED}", line)
    assert int(re.search(RESUMED, lines[0])[1]) >= 10
    with (build.work / "logs/metrics.csv").open() as file:
        epochs = {int(row["epoch"]) for row in csv.DictReader(file)}
    assert epochs == set(range(len(epochs)))
    assert 7 * len(epochs) > int(re.search(RESUMED, lines[1])[1])


def test_emulated_gpus_go_on_from_a_snapshot_on_other_ranks(build, data):
    if not (build.folder / "tests/emulated").exists():
        pytest.skip("this build has no emulated GPU")
    flags, program = list_slots(build, 3), "emulated/halay-train"
    with training(build, data, flags, program=program) as job:
        job.signal_rank(1, signal.SIGKILL)
        job.wait_for(RESUMED)
        list_slots(build, 2)
        job.wait_for(RESUMED, 2)
        job.stop_and_compare()
    assert "kernels cuda" in job.output


def test_snapshots_are_private_and_end_with_a_killed_daemon(build, data):
    with training(build, data, ["--elastic", "-np", 2]) as job:
        variables = job.environments()
        (store,) = {env.get("HALAYRUN_SNAPSHOT_STORE") for env in variables.values()} - {None}
        assert stat.S_IMODE(Path(store).stat().st_mode) == 0o700
        job.signal_rank(0, signal.SIGSTOP)
        wait_until(lambda: len(list(Path(store).glob("*/manifest.json"))) == 1)
        (manifest,) = Path(store).glob("*/manifest.json")
        assert "memfd:halay-snapshot" in str(manifest.readlink().readlink())
        os.kill(int(manifest.readlink().parts[2]), signal.SIGKILL)
        job.wait_for(r"the snapshot of step \d+ is lost|lost localhost")
        assert not manifest.exists()
        job.process.send_signal(signal.SIGTERM)
        assert job.process.wait(30) != 0
    assert not Path(store).exists()


def test_added_and_withdrawn_slots_repeat_no_step(build, data):
    flags = [*list_slots(build, 2), "--max-np", 3, "--no-tag-output"]
    with training(build, data, flags, "--snapshot-every", 10**6) as job:
        for count, slots in enumerate([4, 1], 1):
            list_slots(build, slots)
            job.wait_for(RESUMED, count)
        job.stop_and_compare()
    assert [ranks for _, ranks in re.findall(RESUMED, job.output)] == ["3", "1"]
    assert "2 slot(s) of localhost were withdrawn; " in job.output
    epochs = [int(epoch) for epoch in re.findall(r"^epoch +(\d+)/", job.output, re.M)]
    assert epochs == list(range(1, len(epochs) + 1))


@pytest.mark.parametrize("saving", [[], ["--checkpoint", "saved", "--checkpoint-every", 10**6]])
def test_with_too_few_slots_the_job_waits_and_then_saves_what_it_has(build, data, saving):
    flags = [*list_slots(build, 2), "--min-np", 2, "--elastic-timeout", 1]
    with training(build, data, flags, *saving) as job:
        list_slots(build, 0)
        assert job.process.wait(30) == 1
    assert "have 0 slot(s), and no more came within 1 s (--elastic-timeout)" in job.output
    path, step = re.search(r"saved the snapshot.*[ =](\S+-step-(\d+))\n", job.output).groups()
    flags = ["--elastic", "-np", 1, *([] if saving else ["-x", f"HALAYRUN_SNAPSHOT={path}"])]
    with training(build, data, flags, *saving) as job:
        job.stop_and_compare(first_step=step)


@pytest.mark.parametrize(
    ("number", "saving", "count"),
    [
        (signal.SIGTERM, [], 1),
        (signal.SIGTERM, ["--checkpoint", "saved"], 0),
        (signal.SIGINT, [], 0),
    ],
)
def test_a_stopped_job_saves_what_is_only_in_memory(build, data, number, saving, count):
    with training(build, data, ["--elastic", "-np", 2], *saving) as job:
        job.process.send_signal(number)
        assert job.process.wait(30) == 128 + number
    assert job.output.count("saved the snapshot") == count
    modes = [stat.S_IMODE(path.stat().st_mode) for path in build.work.glob("halay-snapshot-*")]
    assert modes == [0o700] * count


def test_a_host_that_outlives_its_notice_is_used_again(build, data):
    with training(build, data, ["--elastic", "-np", 2, "--grace-period", 2]) as job:
        children = Path(f"/proc/{job.process.pid}/task/{job.process.pid}/children").read_text()
        os.kill(int(children.split()[0]), signal.SIGTERM)
        job.wait_for("withdrawn by SIGTERM.*waits")
        job.wait_for(RESUMED)
        job.stop_and_compare()


def test_a_program_that_always_fails_ends_the_job_with_its_status(build):
    finished = halayrun(build, "--elastic", "-np", 2, "sh", "-c", "echo started; exit 7")
    assert finished.returncode == 7
    assert finished.stdout.count("[0] started") == 3
    assert "the program has failed 3 times with no progress" in finished.stderr


def test_the_reset_limit_ends_the_job_and_saves_the_snapshot(build, data):
    with training(build, data, ["--elastic", "--reset-limit", 0, "-np", 2]) as job:
        job.signal_rank(1, signal.SIGKILL)
        assert job.process.wait(30) == 137
    assert "the job has had its 0 restart(s) (--reset-limit)" in job.output
    assert len(list(build.work.glob("halay-snapshot-*/manifest.json"))) == 1


def test_a_failing_discovery_script_changes_nothing(build, data):
    with training(build, data, list_slots(build, 2)) as job:
        (build.work / "hosts").unlink()
        job.wait_for("exited with status 1: cat: .*; keeping the hosts as they are")
        job.stop_and_compare()
    assert "going on" not in job.output


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        (["--host-discovery-script", "echo a:x"], "--host-discovery-script, line 1: the slots"),
        (["--host-discovery-script", "./missing"], "exited with status 127: "),
        (["--host-discovery-script", "sleep 9", "--start-timeout", 0.2], "did not end within"),
        (["--host-discovery-script", "true", "-H", "a"], "give neither -H nor --hostfile"),
        (["--min-np", 3, "--max-np", 2], "--max-np 2 is less than --min-np"),
        (["--blacklist-cooldown-range", 5, 2], "must be MIN MAX"),
        (["--elastic", "--min-np", 3, "-H", "localhost:2"], "hosts that answered have 2 slot(s)"),
    ],
)
def test_bad_elastic_flags_are_named(build, flags, error):
    finished = halayrun(build, *flags, "true")
    assert finished.returncode == 1
    assert error in finished.stderr


def test_a_discovery_script_may_leave_the_slots_to_a_flag(build):
    script = build.work / "list hosts"
    script.write_text("#!/bin/sh\nprintf '\\357\\273\\277localhost\\r\\n\\r\\n'\n")
    script.chmod(0o755)
    flags = ["--host-discovery-script", script, "--slots-per-host", 3, "-np", 2]
    assert halayrun(build, *flags, "echo", "rank").stdout.count("rank") == 3


def test_a_discovery_script_with_crlf_is_named(build):
    script = build.work / "hosts.sh"
    script.write_bytes(b"#!/bin/sh\r\necho localhost\r\n")
    script.chmod(0o755)
    assert "ends with CRLF" in halayrun(build, "--host-discovery-script", script, "true").stderr

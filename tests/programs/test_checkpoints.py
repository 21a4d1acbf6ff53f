"""Checkpoints and weights as files: killed saves, damage, and other tools' readers."""

import json
import os
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT, fields
from safetensors import deserialize
from safetensors.numpy import load_file, save_file

FORMAT_1 = ROOT / "tests/checkpoints/format-1"
FOLDER_OF_0_1 = ROOT / "tests/checkpoints/folder-of-0.1"
FORMAT_1_STATE = {
    "last0": "-0.000257492065",
    "master": "-0.000257629494",
    "last1": "-0.000257635518",
    "last2": "0",
    "steps": "3",
    "scale": "4",
    "counter": "3",
    "note": "hello",
    "hash": "73622bda0f94b091",
}
NAMES = ["embed.weight", 'head "one"/bias', "norm.mean"]


def newest(folder):
    return max(folder.glob("checkpoint-*"))


def names_in(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != ".lock")


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.glob("*/*")}


def ranks_of(launcher):
    children = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children")
    return [int(child) for child in children.read_text().split()]


def start(build, *command, ranks):
    return subprocess.Popen(
        build.command(*command, ranks=ranks),
        cwd=build.work,
        env=build.environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


@pytest.mark.slow
def test_a_job_killed_at_50_random_moments_ends_with_the_same_weights(build):
    generator = random.Random(5)
    reached = interrupted = 0
    for _ in range(50):
        ranks = generator.choice([1, 2, 2, 3])
        with start(build, "file_job", "train", "saved", 10**6, ranks=ranks) as job:
            line = job.stdout.readline()
            assert line.startswith("from "), job.stderr.read()
            time.sleep(generator.uniform(0, 0.05))
            os.kill(generator.choice(ranks_of(job)), signal.SIGKILL)
            job.communicate(timeout=60)
        assert int(line.split()[1]) >= reached
        reached = int(line.split()[1])
        interrupted += any((build.work / "saved").glob("incomplete-*"))
    assert interrupted >= 10
    assert reached >= 10
    last = int(newest(build.work / "saved").name.split("-")[-1]) + 3
    resumed = build.result("file_job", "train", "saved", last, "print", ranks=2)
    assert resumed == build.result("file_job", "train", "unbroken", last, "print")
    assert len(names_in(build.work / "saved")) == 2


def test_a_full_disk_is_an_error_and_the_previous_checkpoint_loads(build, namespaces):
    train = " ".join(build.command("file_job", "train", "disk", ranks=2))
    script = f"""mkdir disk && mount -t tmpfs -o size=200k tmpfs disk && {train} 1 &&
        {{ head -c 1M /dev/zero >disk/filler; truncate -s -8k disk/filler; {train} 5; }}
        ls disk; {train} 1 print"""
    finished = build.execute(["unshare", "--mount", "sh", "-c", script])
    assert "No space left on device" in finished.stdout
    assert "incomplete" not in finished.stdout.split("error 11")[1].split("\n", 1)[1]
    assert fields(finished)["steps"] == "1"


def test_sigusr1_on_one_rank_saves_and_ends_the_job_cleanly(build, data):
    run = ["halay-train", "--data", data, "--batch", 32, "--epochs", 60, "--checkpoint", "saved"]
    with start(build, *run, "--checkpoint-every", 10**6, ranks=2) as job:
        while not job.stdout.readline().startswith("epoch"):
            assert job.poll() is None
        os.kill(ranks_of(job)[-1], signal.SIGUSR1)
        output, _ = job.communicate(timeout=60)
    assert job.returncode == 0
    step = newest(build.work / "saved").name.split("-")[-1]
    assert f"stopped after step {step}," in output
    end = ["--stop-after", int(step) + 5]
    assert build.result(*run, *end, ranks=2) == build.result(*run[:-2], *end, ranks=2)


@pytest.mark.parametrize("ranks", [None, 3])
def test_format_1_loads_completely(build, ranks):
    """Every release must load these files and get these figures, so neither may be updated."""
    assert build.result("file_job", "load", FORMAT_1, "print", ranks=ranks) == FORMAT_1_STATE
    shutil.copytree(FORMAT_1, build.work / "saved/checkpoint-000001-step-3")
    resumed = build.result("file_job", "train", "saved", 6, "print", ranks=ranks)
    assert resumed == build.result("file_job", "train", "unbroken", 6, "print")


def test_a_folder_that_0_1_wrote_resumes_and_keeps_its_checkpoints(build):
    """Release 0.1 wrote the folder, with `mpirun -np 2 file_job train FOLDER 3`."""
    folder = shutil.copytree(FOLDER_OF_0_1, build.work / "saved")
    assert build.result("file_job", "train", "saved", 3, "print", ranks=3) == FORMAT_1_STATE
    build.run("file_job", "train", "saved", 6, ranks=2)
    resumed = build.result("file_job", "train", "saved", 9, "print")
    assert resumed == build.result("file_job", "train", "unbroken", 9, "print")
    assert contents(FOLDER_OF_0_1).items() <= contents(folder).items()
    assert [name.split("-")[-1] for name in names_in(folder)] == ["2", "3", "8", "9"]


def test_a_damaged_newest_checkpoint_is_set_aside_and_the_one_before_loads(build):
    folder = shutil.copytree(FOLDER_OF_0_1, build.work / "saved")
    os.truncate(newest(folder) / "state-00002-of-00002.safetensors", 100)
    finished = build.run("file_job", "train", "saved", 4, "print", ranks=2)
    assert finished.stdout.startswith("from 2\n")
    assert "should have 896; going back to checkpoint-000002-step-2\n" in finished.stderr
    assert fields(finished) == build.result("file_job", "train", "unbroken", 4, "print")
    assert names_in(folder)[-2:] == ["checkpoint-000005-step-4", "damaged-checkpoint-000003-step-3"]


def test_a_checkpoint_of_a_later_release_is_not_taken_for_damage(build):
    folder = shutil.copytree(FOLDER_OF_0_1, build.work / "saved")
    file = newest(folder) / "manifest.json"
    file.write_text(file.read_text().replace('"version": 1', '"version": 2'))
    assert "has format 2, which is newer" in build.run("file_job", "train", "saved", 4).stderr
    assert names_in(folder) == names_in(FOLDER_OF_0_1)


def test_a_read_only_folder_loads_and_is_refused_before_training(build, data, namespaces):
    run = ["halay-train", "--data", data, "--batch", 32, "--checkpoint", "saved", "--epochs"]
    trained = build.result(*run, 1)

    def read_only(epochs):
        train = " ".join(build.command(*run, epochs, ranks=2))
        script = f"mount --bind saved saved && mount -o remount,bind,ro saved && {train}"
        return build.execute(["unshare", "--mount", "sh", "-c", script])

    assert fields(read_only(1)) == trained
    refused = read_only(2)
    assert "Read-only file system" in refused.stderr
    assert "epoch" not in refused.stdout


def test_the_same_job_submitted_twice_is_refused_and_the_first_goes_on(build, data):
    run = ["halay-train", "--data", data, "--batch", 32, "--epochs", 10**5, "--checkpoint", "saved"]
    with start(build, *run, ranks=1) as first:
        while not first.stdout.readline().startswith("epoch"):
            assert first.poll() is None
        (rank,) = ranks_of(first)
        os.kill(rank, signal.SIGSTOP)
        try:
            before = contents(build.work / "saved")
            second = build.run(*run)
            after = contents(build.work / "saved")
        finally:
            os.kill(rank, signal.SIGUSR1)
            os.kill(rank, signal.SIGCONT)
        first.communicate(timeout=60)
    assert "another job is saving to" in second.stderr
    assert (first.returncode, second.returncode) == (0, 1)
    assert before == after


def test_a_resume_with_other_data_or_flags_is_refused_unless_it_says_so(build, data):
    def run(steps, *flags):
        saving = ["--batch", 32, "--checkpoint", "saved", "--stop-after", steps]
        return build.run("halay-train", "--data", data, *saving, *flags)

    run(1, "--reproducible")
    assert "reproducible = on, but this run has off" in run(2).stderr
    changed = ["--reproducible", "--micro-batch", 8]
    assert "micro-batch = the default, but this run has 8" in run(2, *changed).stderr
    labels = data / "train-labels-idx1-ubyte"
    labels.write_bytes(flip_last_bit(labels.read_bytes()))
    assert "saved with data = CRC-32 " in run(2, "--reproducible").stderr
    assert names_in(build.work / "saved") == ["checkpoint-000001-step-1"]
    assert run(2, *changed, "--allow-change", "data,micro-batch").returncode == 0
    assert run(3, *changed).returncode == 0


def test_the_weights_open_in_the_safetensors_package(build, data):
    run = ["halay-train", "--data", data, "--batch", 32, "--epochs", 1, "--reproducible"]
    build.result(*run, "--checkpoint", "one")
    build.result(*run, "--checkpoint", "four", ranks=4)
    whole = load_file(newest(build.work / "one") / "model.safetensors")
    assert whole["fc2/weight"].shape == (256, 512)
    folder = newest(build.work / "four")
    index = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert index.keys() == whole.keys()
    for name, file in index.items():
        assert np.array_equal(load_file(folder / file)[name], whole[name])
    stored = [deserialize(file.read_bytes()) for file in FORMAT_1.glob("*.safetensors")]
    tensors = dict(pair for file in stored for pair in file)
    assert tensors["embed.weight"]["dtype"] == "BF16"
    assert bytes(tensors["note"]["data"]) == b"hello"


def pretrained():
    return {
        "embed.weight": np.full((3, 700), 1.001, np.float32),
        NAMES[1]: np.full((1, 3), 0.5, np.float16),
        "norm.mean": np.full((2, 1), 7, np.float64),
        "position_ids": np.arange(4),
    }


LOADED = {"last0": "1", "master": "1.00100005", "last1": "0.5", "last2": "7"}


@pytest.mark.parametrize("path", ["model.safetensors", ".", "sharded"])
def test_another_tools_weights_load_and_are_converted(build, path):
    save_file(pretrained(), build.work / "model.safetensors", {"format": "pt"})
    (build.work / "sharded").mkdir()
    files = {name: f"part-{i}.safetensors" for i, name in enumerate(pretrained())}
    for name, tensor in pretrained().items():
        save_file({name: tensor}, build.work / "sharded" / files[name])
    index = json.dumps({"weight_map": files})
    (build.work / "sharded/model.safetensors.index.json").write_text(index)
    assert LOADED.items() <= build.result("file_job", "weights", path, "print", ranks=2).items()


@pytest.mark.parametrize("stored", [np.float32, np.float64])
def test_a_mask_of_infinities_loads_into_a_narrower_type(build, stored):
    file = build.work / "model.safetensors"
    save_file(pretrained() | {"norm.mean": np.full((2, 1), -np.inf, stored)}, file)
    assert build.result("file_job", "weights", file, "print")["last2"] == "-inf"


def load_error(build, command, path):
    """Returns the error of a load that must fail, after checking that the state is unchanged."""
    finished = build.run("file_job", "train", "own", 1, "print", command, path, "print", ranks=2)
    assert finished.returncode == 0, finished.stderr
    _, before, error, after = finished.stdout.splitlines()
    assert before == after
    assert error.startswith("error 11: ")
    return error


def test_weights_that_do_not_fit_are_refused(build):
    file = build.work / "model.safetensors"
    save_file(pretrained() | {"norm.mean": np.zeros(2, np.float16)}, file)
    assert "'norm.mean' is float16 [2] there, but float16 [2, 1]" in load_error(
        build, "weights", file
    )
    shutil.rmtree(build.work / "own")
    save_file({NAMES[1]: np.ones((1, 3), np.float32)}, file)
    assert "has no tensor 'embed.weight'" in load_error(build, "weights", file)
    assert build.result("file_job", "some-weights", file, "print")["last1"] == "1"
    save_file(pretrained() | {"norm.mean": np.full((2, 1), 1e5, np.float32)}, file)
    assert "'norm.mean' has values beyond the range of float16" in load_error(
        build, "weights", file
    )
    file.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "Git LFS pointer" in load_error(build, "weights", file)


def flip_last_bit(content):
    return content[:-1] + bytes([content[-1] ^ 1])


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("state-00002-of-00002.safetensors", lambda content: content[:-1], "is cut off"),
        ("state-00001-of-00002.safetensors", flip_last_bit, "fails its checksum"),
        ("model-00002-of-00002.safetensors", flip_last_bit, "fails its checksum"),
        ("blobs.safetensors", None, "No such file"),
        ("manifest.json", None, "No such file"),
        ("manifest.json", lambda content: content[:500], ", line "),
        ("manifest.json", lambda text: text.replace(b'"steps": 3', b'"steps": 4'), "checksum"),
        ("manifest.json", lambda text: text.replace(b'"version": 1', b'"version": 2'), "newer"),
        ("manifest.json", lambda _: b"{}", "is not the manifest of a Halay checkpoint"),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_name(build, name, damage, message):
    file = shutil.copytree(FORMAT_1, build.work / "damaged") / name
    if damage:
        file.write_bytes(damage(file.read_bytes()))
    else:
        file.unlink()
    error = load_error(build, "load", "damaged")
    assert f"damaged/{name}" in error
    assert message in error


def test_the_wrong_kind_of_folder_is_named(build, data):
    shutil.copytree(FORMAT_1, build.work / "run/checkpoint-000001-step-3")
    for command in ("load", "weights"):
        assert "such as checkpoint-000001-step-3" in load_error(build, command, "run")
    train = ["halay-train", "--data", data, "--batch", 8, "--checkpoint", FORMAT_1]
    assert "is one checkpoint, not a folder of them" in build.error(*train)


def test_weights_from_a_checkpoint_are_checked_too(build):
    file = shutil.copytree(FORMAT_1, build.work / "copy") / "model-00002-of-00002.safetensors"
    assert build.result("file_job", "weights", "copy", "print")["last1"] == FORMAT_1_STATE["last1"]
    file.write_bytes(flip_last_bit(file.read_bytes()))
    assert "fails its checksum" in load_error(build, "weights", "copy")


def test_a_manifest_saved_by_a_windows_editor_still_loads(build):
    file = shutil.copytree(FORMAT_1, build.work / "copy") / "manifest.json"
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert build.result("file_job", "load", "copy", "print")["steps"] == "3"


def test_the_example_fits_its_line_and_resumes(build):
    first = build.run("examples/resume", "saved", ranks=3)
    shutil.rmtree(newest(build.work / "saved"))
    second = build.run("examples/resume", "saved", ranks=2)
    assert first.stdout == second.stdout == "y = 3.00 x -1.00\n"
    assert (first.stderr.count("epoch "), second.stderr.count("epoch ")) == (30, 1)

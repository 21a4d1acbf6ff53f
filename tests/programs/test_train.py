import csv
import gzip
import os
import pty
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import pytest
from conftest import idx_bytes, thorough, wait_until

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
IMAGES = "train-images-idx3-ubyte.gz"
LABELS = "train-labels-idx1-ubyte"


def small(data):
    return ["halay-train", "--data", data, "--batch", 32, "--epochs", 3]


@pytest.mark.slow
@pytest.mark.skipif(not FASHION_MNIST.is_dir(), reason="dataset-fashion-mnist is not installed")
@pytest.mark.parametrize(
    ("flags", "target"),
    [
        ((), 0.885),
        (("--optimizer", "muon"), 0.89),
        thorough(("--batch", 8192), 0.88),
        thorough(("--precision", "fp16"), 0.885),
    ],
)
def test_fashion_mnist_reaches_its_accuracy(build, flags, target):
    assert float(build.result("halay-train", *flags, ranks=2)["test_accuracy"]) >= target


@pytest.mark.parametrize(("optimizer", "ranks"), [("lamb", None), ("adamw", 3), ("sgd", 2)])
def test_it_learns_and_writes_its_curves(build, data, optimizer, ranks):
    finished = build.run(*small(data), "--optimizer", optimizer, "--micro-batch", 5, ranks=ranks)
    assert finished.stdout.splitlines()[-1].startswith("test_accuracy=1.0000 weights_hash=")
    assert finished.stdout.count(" compute ") == 3
    assert "[#" not in finished.stdout + finished.stderr
    rows = list(csv.DictReader((build.work / "halay-curves.csv").read_text().splitlines()))
    assert [row["epoch"] for row in rows] == ["1", "2", "3"]
    assert float(rows[2]["train_loss"]) < float(rows[0]["train_loss"])
    chart = ElementTree.parse(build.work / "halay-curves.svg")
    lines = [shape for shape in chart.iter() if shape.get("fill") == "none"]
    assert [line.get("d").count("L") for line in lines] == [2, 2, 2, 2]


def test_strategy_and_transport_change_no_weight_but_the_seed_does(build, data):
    hashes = {
        build.result(*small(data), "--strategy", strategy, ranks=3, env={"HALAY_TRANSPORT": kind})[
            "weights_hash"
        ]
        for strategy in ("sharded", "replicated")
        for kind in ("shared-memory", "messages")
    }
    assert len(hashes) == 1
    assert build.result(*small(data), "--seed", 1, ranks=3)["weights_hash"] not in hashes


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_reproducible_gives_one_result_on_1_to_8_ranks_and_across_a_move(build, data, precision):
    run = [*small(data), "--reproducible", "--precision", precision]
    expected = build.result(*run)
    assert expected["test_accuracy"] == "1.0000"
    for ranks in (2, 3, 4, 8):
        assert build.result(*run, ranks=ranks) == expected
    curves = read_curves(build)
    assert build.result(*run, "--checkpoint", "saved", "--stop-after", 10, ranks=4) != expected
    moved = [*run, "--checkpoint", "saved", "--strategy", "replicated"]
    assert build.result(*moved, ranks=2) == expected
    assert read_curves(build) == pytest.approx(curves, rel=1e-4)
    assert build.result(*moved) == expected


def read_curves(build):
    rows = csv.DictReader((build.work / "halay-curves.csv").read_text().splitlines())
    return [float(row[name]) for row in rows for name in ("train_loss", "test_loss", "lr")]


def test_reproducible_takes_micro_batches_that_do_not_divide_among_the_ranks(build, data):
    run = [*small(data), "--reproducible", "--micro-batch", 7, "--epochs", 1]
    assert build.result(*run, ranks=2) == build.result(*run)


def test_stop_after_ends_in_mid_epoch_even_with_fewer_samples_than_ranks(build, data):
    stopping = ["--stop-after", 110]
    finished = build.run(*small(data), "--batch", 2, *stopping, ranks=3)
    assert finished.stdout.count(" compute ") == 2
    assert "110 steps in" in finished.stdout


@pytest.mark.parametrize("ranks", [None, 2])
def test_a_terminal_gets_a_progress_bar(build, data, ranks):
    controller, terminal = pty.openpty()
    subprocess.run(
        build.command(*small(data), "--epochs", 1, ranks=ranks),
        cwd=build.work,
        env=build.environment | {"TERM": "xterm"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=terminal,
        timeout=300,
        check=True,
    )
    # On several ranks the next step averages a batch's logs, so the bar never shows the last batch.
    expected = f"[###{'.' * 21}] 1/7" if ranks else f"[{'#' * 24}] 7/7"
    assert expected in os.read(controller, 65536).decode()
    os.close(controller)
    os.close(terminal)


def test_other_spellings_of_the_files_read_the_same(build, data):
    expected = build.result(*small(data))
    (data / "train-images-idx3-ubyte").write_bytes(gzip.decompress((data / IMAGES).read_bytes()))
    (data / LABELS).rename(data / "Train-Labels.IDX1-ubyte")
    (data / LABELS).mkdir()
    (data / "t10k-images-idx3-ubyte.gz").rename(data / "emnist-test-images-idx3-ubyte.gz")
    (data / "t10k-labels.idx1-ubyte").mkdir()
    (data / "t10k-labels-idx1-ubyte").rename(data / "t10k-labels.idx1-ubyte/t10k-labels-idx1-ubyte")
    (data / "._t10k-labels-idx1-ubyte").write_bytes(b"a resource fork")
    (data / "t10k-labels-idx1-ubyte.md5").write_bytes(b"a checksum")
    assert build.result(*small(data)) == expected


def flip_a_checksum_bit(content):
    return content[:-8] + bytes([content[-8] ^ 1]) + content[-7:]


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (LABELS, None, "is missing"),
        (LABELS, lambda _: b"", "ends inside its header"),
        (LABELS, lambda content: content[:-1], "promises 203 bytes, but 202 follow"),
        (LABELS, lambda content: content + b"\0", "more than the 203 bytes"),
        (LABELS, lambda _: b"<html>Not found</html>", "is not an IDX file"),
        (LABELS, lambda _: idx_bytes((2,), [0, 1]), "has 2 labels, but"),
        (LABELS, lambda _: idx_bytes((0,), []), "holds no data"),
        (LABELS, lambda content: b"\0\0\x0d" + content[3:], "IDX type 0x0d"),
        (IMAGES, lambda content: content[:-200], "cut off"),
        (IMAGES, lambda content: content[:-3], "cut off"),
        (IMAGES, flip_a_checksum_bit, "is damaged"),
        (IMAGES, lambda _: idx_bytes((203,), [0] * 203), "has 1 dimension(s)"),
        (IMAGES, lambda _: idx_bytes((2**32 - 1,) * 3, []), "the limits are"),
        (IMAGES, lambda _: idx_bytes((2**31, 1, 1), []), "the limits are 2147483647 items"),
        (IMAGES, lambda _: idx_bytes((203, 5, 4), [0] * 4060), "has 5x4"),
        ("t10k-labels-idx1-ubyte", lambda content: content[:-1] + b"\x09", "has the label 9"),
    ],
)
def test_a_bad_data_file_is_named(build, data, name, damage, message):
    if damage:
        (data / name).write_bytes(damage((data / name).read_bytes()))
    else:
        (data / name).unlink()
    line = build.error(*small(data))
    assert message in line
    assert str(data / name) in line


def test_a_header_alone_is_cut_off_even_if_memory_could_not_hold_what_it_promises(build, data):
    if "HALAY_SANITIZE:STRING=address" in (build.folder / "CMakeCache.txt").read_text():
        pytest.skip("AddressSanitizer cannot start under a limit on address space")
    (data / IMAGES).write_bytes(idx_bytes((2**18, 256, 256), []))
    command = build.command(*small(data), "--device", "cpu")
    finished = build.execute(["prlimit", f"--as={15 << 30}", *command])
    assert "is cut off: its header promises 17179869184 bytes, but 0 follow" in finished.stderr


def test_ranks_with_different_data_are_an_error(build, data):
    other = shutil.copytree(data, build.work / "other")
    labels = (data / LABELS).read_bytes()
    (other / LABELS).write_bytes(labels[:-1] + bytes([labels[-1] ^ 1]))
    command = [*build.command(*small(data), ranks=1), ":", "-np", "1"]
    finished = build.execute(command + build.command(*small("other")))
    assert finished.returncode == 1
    assert "on rank 1: the data in other differs from rank 0's" in finished.stderr


def test_curves_that_can_no_longer_be_written_cost_no_training(build, data):
    """The SVG file is a FIFO, so the run blocks on it while a folder replaces the CSV file."""
    table, chart = build.work / "halay-curves.csv", build.work / "halay-curves.svg"
    os.mkfifo(chart)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(build.run, *small(data), "--checkpoint", "saved")
        wait_until(table.exists)
        table.unlink()
        table.mkdir()
        chart.read_text()
        finished = running.result()
    assert finished.returncode == 1
    assert finished.stderr.splitlines()[-1].startswith("halay-train: cannot write halay-curves.csv")
    assert list((build.work / "saved").glob("*-step-21"))


def test_two_data_sets_in_a_folder_are_an_error(build, data):
    (data / f"other-{LABELS}").write_bytes((data / LABELS).read_bytes())
    assert "could be meant" in build.error(*small(data))


def test_a_failure_is_printed_once_or_with_its_rank(build, data):
    assert "data folder nowhere" in build.error(*small("nowhere"), ranks=3)
    command = [*build.command(*small(data), ranks=1), ":", "-np", "1"]
    finished = build.execute(command + build.command(*small("nowhere")))
    assert finished.returncode == 1
    assert "on rank 1: cannot open the data folder nowhere" in finished.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--batch", "0"], "--batch is '0'"),
        (["--batch", "12x"], "--batch is '12x'"),
        (["--batch", "204"], "more than the 203 training samples"),
        (["--lr", "nan"], "--lr is 'nan'"),
        (["--lr"], "--lr needs a value"),
        (["--optimizer", "lion"], "must be adam|adamw|lamb|muon|sgd"),
        (["--warmup-epochs", "4"], "more than the 3 epochs"),
        (["--bogus"], "--bogus"),
        (["--epoch=1"], "no --epoch; the nearest is --epochs"),
        (["stray"], "'stray'"),
        (["--device", "tpu"], "auto|cpu|cuda"),
        (["--precision", "fp8"], "fp32|bf16|fp16"),
        (["--checkpoint-every", "5"], "needs --checkpoint"),
        (["--checkpoint", "data/train-labels-idx1-ubyte"], "Not a directory"),
        (["--log-dir", "data/train-labels-idx1-ubyte"], "Not a directory"),
        (["--curves", "no/such/place"], "cannot write no/such/place.csv"),
        (["--curves", "out.svg"], "without an ending"),
        (["--curves", "data/"], "without an ending"),
        (["--optimizer", "sgd", "--lr", "1e30"], "not finite"),
    ],
)
def test_a_bad_flag_is_named(build, data, flags, message):
    assert message in build.error(*small(data), *flags)

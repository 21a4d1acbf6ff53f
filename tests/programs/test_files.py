"""Schedules that people type, and logs that other tools read."""

import csv
import json

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

SCHEDULE = {
    "name": "cosine",
    "params": {"initial_learning_rate": 0.01, "epochs_to_total_decay": 2},
    "global_batch_size": 100,
    "warmup": {"warmup_mode": "shift", "warmup_epochs": 0.7},
}
CLEAN = json.dumps(SCHEDULE, indent=2)


def read_schedule(build, content):
    (build.work / "lr.json").write_bytes(content)
    return build.run("file_job", "schedule", "lr.json").stdout


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n\r\n").encode(),
        CLEAN.replace("\n", ' // a "note"\r').encode(),
        ("# a note\n/* and\nanother */" + CLEAN.replace("0.7", "0.7, /* last */")).encode(),
        CLEAN.replace("warmup_epochs", "Warmup_Epochs").replace("100", "1e2").encode(),
    ],
)
def test_a_schedule_reads_however_it_was_saved(build, content):
    assert read_schedule(build, content) == "0.125 1 0.726995 0.206107 0 "


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"cosine"', '"Cosine"', "name 'Cosine'; the known ones are: const, cosine, stepped, poly"),
        ('"shift"', '"fade"', "warmup_mode 'fade'; the known ones are: shift, mask"),
        ("_decay", "_delay", "'epochs_to_total_delay'; the known ones are: initial_learning_rate"),
        ('"global_batch_size": 100', '"factor": 1', "needs global_batch_size"),
        (": 100", ': "100"', "global_batch_size must be a whole number"),
        (": 2\n", ": 0.05\n", "epochs_to_total_decay is 0.05, which is less than one update"),
        ("0.01", "-1", "initial_learning_rate is -1"),
        ('"name": "cosine",', "", "the schedule needs a name: const, cosine"),
        ('"params"', '"factor": 1e300, "params"', "factor is 1e+300, but must be within float32"),
        ("0.01", "1e38", "initial_learning_rate times global_batch_size times factor is 1e+40"),
        ("0.01", '0.01, "end_learning_rate_ratio": 0.1', "has no use for end_learning_rate_ratio"),
        ("0.01", '0.01, "values": [1]', "a cosine schedule has no use for values"),
        ('"cosine"', '"const"', "a const schedule has no use for epochs_to_total_decay"),
        ('"cosine"', '"stepped"', "a stepped schedule has no use for initial_learning_rate"),
        pytest.param("0.01", "[" + "{}," * 400_000 + "]", "larger than 1 MiB", id="large"),
        ("0.01,", "0.01", ", line 5: "),
        ("0.01", "[" * 2049, "depth"),
        ("0.01", '0.01, "power": 1, "power": 2', ", line 4: duplicate object key"),
        ("0.01", '0.01, "power": 1, "Power": 2', "power is given twice"),
        (": 100", ": " + "9" * 20, ", line 7: too big integer"),
        ("0.01", "1e999", ", line 4: real number overflow"),
        ("\n}", "\n} {}", ", line 12: end of file expected"),
        ("\n}", "\n} /* never closed", ", line 12: end of file expected"),
        ("0.01,", "/* two\nlines */ 0.01", ", line 6: "),
        ('"cosine"', r'"a\"// b,}"', "name 'a\"// b,}'"),
    ],
)
def test_a_bad_schedule_names_the_file_and_the_field(build, old, new, message):
    error = read_schedule(build, CLEAN.replace(old, new).encode())
    assert "lr.json" in error
    assert message in error


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-32", "latin-1"])
def test_a_schedule_in_another_encoding_is_an_error_that_says_so(build, encoding):
    error = read_schedule(build, f"// café\n{CLEAN}".encode(encoding))
    assert "lr.json is not a text file, or its encoding is not UTF-8; save it as UTF-8" in error


@pytest.mark.parametrize(
    ("name", "in_csv"), [("loss", "loss"), ('=A1, "é"\n', '\'=A1, "é"\n'), ("x" * 1024, "x" * 1024)]
)
def test_the_logs_read_back_as_they_were_written(build, name, in_csv):
    finished = build.run("file_job", "logs", "out/run", name, ranks=2)
    assert finished.stderr.count("epoch 2/2  ") == 1
    with (build.work / "out/run/metrics.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["metric"] == in_csv]
    assert [(row["when"], row["epoch"], row["step"], row["value"]) for row in rows] == [
        ("batch", "0", "2", "1.5"),
        ("epoch", "0", "3", "2.5"),
        ("batch", "1", "4", "3.5"),
        ("batch", "1", "6", "5.5"),
        ("epoch", "1", "6", "5.5"),
    ]
    events = EventAccumulator(str(build.work / "out/run")).Reload()
    assert [(one.step, one.value) for one in events.Scalars(f"epoch/{name}")] == [
        (3, 2.5),
        (6, 5.5),
    ]
    assert [(one.step, one.value) for one in events.Scalars(f"batch/{name}")] == [
        (2, 1.5),
        (4, 3.5),
        (6, 5.5),
    ]


def test_the_progress_lines_show_means(build):
    finished = build.run("file_job", "logs", "out", "loss", ranks=2)
    assert "epoch 1/2  loss 2.5  lr " in finished.stderr


def test_a_resumed_run_adds_to_the_logs(build, data):
    run = ["halay-train", "--data", data, "--batch", 32, "--epochs", 3, "--log-dir", "logs"]
    build.result(*run, "--checkpoint", "saved", "--stop-after", 10)
    build.result(*run, "--checkpoint", "saved")
    with (build.work / "logs/metrics.csv").open() as file:
        steps = [int(row["step"]) for row in csv.DictReader(file) if row["metric"] == "test_loss"]
    events = EventAccumulator(str(build.work / "logs")).Reload()
    assert steps == [one.step for one in events.Scalars("epoch/test_loss")] == [7, 14, 21]


def test_a_log_is_not_added_to_another_file(build, data):
    (build.work / "metrics.csv").write_text("my,notes")
    assert "does not start with" in build.error(
        "halay-train", "--data", data, "--log-dir", ".", "--batch", 8
    )
    assert (build.work / "metrics.csv").read_text() == "my,notes"

"""No program passes a file's or a user's control characters on to the terminal."""

import pytest

ODD = "a\x1b[2J\nb"
SHOWN = r"a\x1b[2J\nb"


@pytest.mark.parametrize(
    "command",
    [
        ["halay-train", "--data", ODD],
        ["halay-train", "--epochs", ODD],
        ["halay-train", "--data", "data", "--batch", "64", "--epochs", "1", "--curves", ODD],
        ["halay-bench", "step", "--workload", ODD + ".absent"],
        ["halay-bench", "step", "--workload", ODD + ".tsv", "--steps", "1"],
        ["halayrun", "--hostfile", ODD, "true"],
        ["halayrun", "--dry-run", "-np", "1", "echo", ODD],
        ["halayrun", "--verbose", "-np", "1", "--mpi-args", f"-x 'A={ODD}'", "true"],
        ["halayrun", "-np", "1", "./" + ODD],
    ],
)
def test_an_odd_name_is_shown_escaped(build, data, command):
    (build.work / f"{ODD}.tsv").write_text("w\t8\n")
    finished = build.execute([build.folder / "bin" / command[0], *command[1:]])
    output = finished.stdout + finished.stderr
    assert "\x1b" not in output
    assert SHOWN in output


def test_a_metrics_name_is_escaped_in_the_progress_lines(build):
    finished = build.run("file_job", "logs", "logs", "a\x1b[2J\nb")
    assert "epoch 2/2  a\\x1b[2J\\nb 5" in finished.stderr

"""The library as a user's build sees it."""

import re

import pytest
from conftest import ROOT

API_PAGES = [
    "api.md",
    "collectives.md",
    "diagnostics.md",
    "gpus.md",
    "training.md",
    "checkpoints.md",
]


def declared_functions():
    headers = "".join(path.read_text() for path in (ROOT / "include/halay").glob("*.h"))
    return set(re.findall(r"^HALAY_API [^;]*?(halay_\w+)\(", headers, re.MULTILINE))


@pytest.mark.parametrize(("library", "table"), [("libhalay.so", "-D"), ("libhalay.a", "-g")])
def test_exactly_the_declared_functions_are_exported(build, library, table):
    listing = build.execute(["nm", table, "--defined-only", build.folder / "lib" / library]).stdout
    assert set(re.findall(r"^\w+ [^A] ([^@\s]+)", listing, re.MULTILINE)) == declared_functions()


def test_the_docs_name_every_function():
    pages = "".join((ROOT / "docs" / page).read_text() for page in API_PAGES)
    assert declared_functions() <= set(re.findall(r"halay_\w+", pages))


def test_the_readme_shows_the_minimal_example():
    (shown,) = re.findall(r"```c\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    example = [line.strip() for line in (ROOT / "examples/minimal.c").read_text().splitlines()]
    assert "\n".join(line.strip() for line in shown.splitlines()) in "\n".join(example)


@pytest.mark.parametrize(("ranks", "mean"), [(None, "1.00"), (4, "2.50")])
def test_the_minimal_example_finds_the_mean(build, ranks, mean):
    assert build.run("examples/minimal", ranks=ranks).stdout == f"w = {mean}\n"


def test_a_program_with_its_own_launcher_needs_no_mpirun(build):
    finished = build.run("examples/own_launcher")
    if "needs MPICH" in finished.stderr:
        pytest.skip("MPICH's library is not installed")
    assert (finished.returncode, finished.stdout) == (0, "sum = 6\n"), finished.stderr


@pytest.mark.parametrize("program", ["halay-train", "halay-bench", "halayrun"])
def test_help_and_version(build, program):
    path = build.folder / "bin" / program
    assert "Usage" in build.execute([path, "--help"]).stdout
    assert re.fullmatch(r"Halay \d+\.\d+\.\d+\n", build.execute([path, "--version"]).stdout)


def test_under_mpirun_one_rank_gives_the_help(build):
    text = build.run("halay-bench", "step", "--help", ranks=2).stdout
    assert text.count("--strategy auto|sharded|hybrid|replicated") == 1

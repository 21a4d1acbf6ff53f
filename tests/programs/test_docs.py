"""Compiles and runs the docs' C and JSON examples. tests/python runs their Python examples."""

import re

import pytest
from conftest import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    return [
        pytest.param(block, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, block in enumerate(
            re.findall(f"```{language}\n(.*?)```", page.read_text(), re.DOTALL)
        )
    ]


def program_around(block):
    functions, statements = re.match(r"(static .*?\n}\n)?(.*)", block, re.DOTALL).groups("")
    statements = statements.replace("/* Add or adopt tensors, and commit. */", "set_up_model();")
    before = "" if "halay_init" in block else "halay_init(NULL, &context); set_up_model();"
    before += "begin_epoch();" if "halay_on_epoch_end" in block else ""
    body = statements.replace('"cuda"', '"cpu"')
    return f"{functions}int main(void) {{ set_up_mpi(); {before} {{\n{body}}} finish(); }}\n"


@pytest.mark.slow
@pytest.mark.parametrize("block", blocks("c"))
def test_the_c_examples_compile_and_run(build, block):
    (build.work / "shown.c").write_text(program_around(block))
    library = build.folder / "lib"
    flags = [
        "-Wall",
        "-Werror",
        f"-I{ROOT}/include",
        "-include",
        ROOT / "tests/programs/docs_harness.h",
    ]
    built = build.execute(
        ["mpicc", *flags, "shown.c", f"-L{library}", f"-Wl,-rpath,{library}", "-lhalay"]
    )
    assert built.returncode == 0, built.stderr
    finished = build.execute(["mpirun", "-np", "2", "./a.out"])
    assert finished.returncode == 0, finished.stderr


@pytest.mark.parametrize("block", blocks("json"))
def test_a_schedule(build, block):
    (build.work / "shown.json").write_text(block)
    finished = build.run("file_job", "schedule", "shown.json")
    assert (finished.returncode, finished.stderr) == (0, "")


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.stem)
def test_every_link_has_a_target(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", one).replace(" ", "-") for one in headings}

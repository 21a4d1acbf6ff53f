"""The ways that another project gets the library."""

import shlex
import shutil

import pytest
from conftest import ROOT

pytestmark = pytest.mark.slow

PROJECT = """cmake_minimum_required(VERSION 3.18)
project(App C)
{finding}
add_executable(app minimal.c)
target_link_libraries(app PRIVATE Halay::{target})
"""


def succeed(build, *command, env=None):
    finished = build.execute(command, env)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


@pytest.fixture
def prefix(build):
    """An installed copy that was moved after its installation."""
    succeed(build, "cmake", "--install", build.folder, "--prefix", build.work / "first")
    shutil.copy(ROOT / "examples/minimal.c", build.work)
    return (build.work / "first").rename(build.work / "moved")


def expect_a_working_project(build, finding, target, *flags):
    (build.work / "CMakeLists.txt").write_text(PROJECT.format(finding=finding, target=target))
    succeed(build, "cmake", "-B", "out", *flags)
    succeed(build, "cmake", "--build", "out", "--target", "app", "-j", "2")
    assert succeed(build, "mpirun", "-np", "2", "out/app") == "w = 1.50\n"


@pytest.mark.parametrize(("components", "target"), [("", "halay"), ("static", "halay_static")])
def test_find_package(build, prefix, components, target):
    finding = f"find_package(Halay 0.1 REQUIRED {components})"
    expect_a_working_project(build, finding, target, f"-DCMAKE_PREFIX_PATH={prefix}")


def test_a_project_without_c_links_the_static_library(build, prefix):
    finding = "find_package(Halay REQUIRED static)"
    project = PROJECT.format(finding=finding, target="halay_static")
    project = project.replace("App C", "App CXX").replace("minimal.c", "app.cpp")
    (build.work / "CMakeLists.txt").write_text(project)
    (build.work / "app.cpp").write_text(
        "#include <halay/halay.h>\n"
        "int main() { halay_context *c; return halay_init(nullptr, &c) || halay_shutdown(c); }\n"
    )
    succeed(build, "cmake", "-B", "out", f"-DCMAKE_PREFIX_PATH={prefix}")
    succeed(build, "cmake", "--build", "out")
    succeed(build, "mpirun", "-np", "2", "out/app")


def test_fetch_content(build):
    if not shutil.which("git") or not (ROOT / ".git").exists():
        pytest.skip("this is no git checkout")
    shutil.copy(ROOT / "examples/minimal.c", build.work)
    commit = succeed(build, "git", "-C", ROOT, "rev-parse", "HEAD").strip()
    finding = f"""include(FetchContent)
FetchContent_Declare(Halay GIT_REPOSITORY "{ROOT.as_uri()}" GIT_TAG {commit})
FetchContent_MakeAvailable(Halay)"""
    expect_a_working_project(build, finding, "halay", "-DHALAY_CUDA=OFF")


@pytest.mark.parametrize("is_static", [False, True])
def test_pkg_config(build, prefix, is_static):
    (found,) = prefix.rglob("halay.pc")
    if is_static:
        (found.parents[1] / "libhalay.so").unlink()
    query = ["pkg-config", "--cflags", "--libs", *["--static"] * is_static, "halay"]
    flags = succeed(build, *query, env={"PKG_CONFIG_PATH": str(found.parent)})
    succeed(build, "cc", "minimal.c", *shlex.split(flags))
    assert succeed(build, "./a.out") == "w = 1.00\n"
    assert ("libhalay.so.0" in succeed(build, "readelf", "-d", "a.out")) != is_static


def test_the_installed_programs_run(build, prefix):
    for program in ("halayrun", "halay-train", "halay-bench"):
        assert succeed(build, prefix / "bin" / program, "--version").startswith("Halay")
    step = ["step", "--steps", "1", "--workload", prefix / "share/halay/workloads/many-small.tsv"]
    assert "many-small" in succeed(build, prefix / "bin/halay-bench", *step)


@pytest.mark.parametrize(
    ("language", "standard"), [("c", "c11"), ("c++", "c++11"), ("c++", "c++20")]
)
def test_each_header_compiles_alone(build, language, standard):
    strict = ["-Wall", "-Wextra", "-Wpedantic", "-Werror", "-fsyntax-only", f"-I{ROOT}/include"]
    for header in (ROOT / "include/halay").glob("*.h"):
        (build.work / "one").write_text(f"#include <halay/{header.name}>\n")
        succeed(build, "cc", *strict, f"-std={standard}", "-x", language, "one")

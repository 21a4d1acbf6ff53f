"""Tests the kit that ./run gpu-kit built, on what looks like a node with nothing installed."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILT = ROOT / "build/gpu-kit"
# These libraries, which ./run installs, are hidden. zlib is not, because Python needs it.
LIBRARIES = (
    "mpi|open-|pmix|uc[mpst]|fabric|jansson|hwloc|popt|udev|cmocka|openblas|blis|blas|gfortran"
)
FOLDERS = ["/usr/share/datasets", "/usr/local/cuda"]
FOLDERS += [ROOT / name for name in ("bench", "build", "python", "tests", "tools")]
UNSHARE = ["unshare", "--map-root-user", "--mount", "--net", "--uts"]

pytestmark = pytest.mark.skipif(not BUILT.exists(), reason="the kit needs the CUDA toolkit")


@pytest.fixture(scope="module")
def kit(tmp_path_factory):
    assert not any(path.is_symlink() for path in BUILT.rglob("*"))
    return shutil.copytree(BUILT, tmp_path_factory.mktemp("node") / "a moved kit")


def installed_files():
    listing = subprocess.check_output(["/sbin/ldconfig", "-p"], text=True)
    libraries = re.findall(rf"^\s*lib(?:{LIBRARIES})\S* .*=> (.*)", listing, re.MULTILINE)
    launchers = filter(None, map(shutil.which, ["mpirun", "mpiexec", "orted", "prted"]))
    return {Path(path).resolve() for path in (*libraries, *launchers)}


def on_a_bare_node(kit):
    """Returns a command prefix, or [] if this user may not make namespaces. The node has only
    loopback, a name that does not resolve and Docker's small /dev/shm, and the kit is read-only."""
    probe = [*UNSHARE, "mount", "-t", "tmpfs", "tmpfs", "/dev/shm"]
    if subprocess.run(probe, capture_output=True, check=False).returncode != 0:
        return []
    steps = [["ip", "link", "set", "lo", "up"], ["hostname", "bare-node"]]
    steps += [["mount", "--bind", "-o", "ro", kit, kit]]
    for folder in filter(os.path.isdir, ["/dev/shm", *FOLDERS]):
        steps += [["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", folder]]
    steps += [["mount", "--bind", "/dev/null", file] for file in installed_files()]
    script = "".join(shlex.join(map(str, step)) + "\n" for step in steps)
    return [*UNSHARE, "sh", "-ec", script + 'exec "$@"', "sh"]


def test_the_programs_load_only_the_kits_libraries_and_glibc(kit):
    programs = [path for path in (*kit.glob("bin/*"), *kit.glob("tests/*_*")) if path.is_file()]
    listing = subprocess.check_output(
        ["ldd", *programs, *kit.glob("python/halay/lib/*")], text=True
    )
    found = dict(re.findall(r"(\S+) => (.*)", listing))
    outside = {
        name for name, place in re.findall(r"(\S+) => (.*)", listing) if str(kit) not in place
    }
    assert {"libhalay.so.0", "libmpi.so.12"} <= set(found)
    assert all(re.match(r"lib(c|dl|m|mvec|pthread|rt)\.so", name) for name in outside), outside


def test_check_fails_with_no_gpu(kit, tmp_path):
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    finished = subprocess.run([kit / "check"], cwd=tmp_path, env=variables, check=False)
    assert finished.returncode == 1
    report = (tmp_path / "halay-check.txt").read_text()
    assert "There is no GPU that this kit can use" in report
    assert "PASSED" not in report


def test_jobs_that_are_killed_leave_no_shared_memory(kit, tmp_path):
    broken = shutil.copytree(kit, tmp_path / "kit")
    program = (broken / "bin/halay-train").rename(broken / "bin/real")
    # halay-train prints its first line after MPI has started, so shared memory exists by then.
    die = f'read -r line; grep -hs mpich_ /proc/*/maps >>"{tmp_path}/seen"; kill -KILL $$;'
    script = f'#!/bin/sh\n"{program}" "$@" --epochs 999 | {{ {die} }}'
    (broken / "bin/halay-train").write_text(script)
    (broken / "bin/halay-train").chmod(0o755)
    command = [broken / "check", "--cpu", "--part", "train"]
    assert subprocess.run(command, cwd=tmp_path, check=False).returncode == 1
    made = set(re.findall(r"mpich_shm_\w+", (tmp_path / "seen").read_text()))
    assert len(made) >= 4
    assert not [name for name in made if Path("/dev/shm", name).exists()]


def test_check_passes_on_cpus(kit, tmp_path):
    (tmp_path / "numpy.py").write_text("raise ModuleNotFoundError('hidden', name='numpy')")
    variables = os.environ | {"PYTHONPATH": str(tmp_path), "TMPDIR": str(tmp_path)}
    prefix = on_a_bare_node(kit)
    command = [*prefix, sys.executable, kit / "check", "--cpu", "--report", "report"]
    finished = subprocess.run(command, cwd=tmp_path, env=variables, check=False)
    report = (tmp_path / "report").read_text()
    assert finished.returncode == 0, report
    assert "\nPASSED on CPUs; no GPU was tested\n" in report
    assert len(re.findall("^ok +train: ", report, re.MULTILINE)) == 4
    assert len(re.findall(r"^skipped +jax: .*\n.* has no JAX", report, re.MULTILINE)) == 2
    for workload in ("bert-base", "many-small", "resnet50"):
        assert len(re.findall(rf"^{workload} .*\d% .*\dx$", report, re.M)) == 4
        assert len(re.findall(rf"^{workload} +\w+( +-?[\d.]+){{3}}$", report, re.M)) == 2
    if not prefix:
        pytest.skip("it passed, but with nothing hidden: this user may not make namespaces")


@pytest.mark.thorough
def test_check_tests_jax_if_the_node_has_it(kit, tmp_path):
    command = [*on_a_bare_node(kit), sys.executable, kit / "check", "--cpu", "--part", "jax"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert len(re.findall("^ok +jax: ", (tmp_path / "halay-check.txt").read_text(), re.M)) == 2

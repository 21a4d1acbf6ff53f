"""The wheel and the sdist that ./run has left in build/dist/, installed on a minimal Debian."""

import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DIST = ROOT / "build/dist"
BUILD_PACKAGES = "gcc git libc6-dev libdlpack-dev libhwloc-dev libjansson-dev libpopt-dev "
BUILD_PACKAGES += "libxxhash-dev uthash-dev"
BUILD_WHEELS = ["mpich", "scipy-openblas32==0.3.34.481.8", "scikit-build-core", "cmake", "ninja"]


@pytest.fixture
def wheel():
    found = list(DIST.glob("halay-*.whl"))
    if not found:
        pytest.skip("./run tests has built no wheel")
    return found[0]


def test_the_wheel_carries_licences_and_puts_only_halayrun_on_the_path(wheel):
    assert "-py3-none-manylinux_" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        scripts = archive.read(next(name for name in names if name.endswith("entry_points.txt")))
    assert re.findall(rb"(\S+) =", scripts) == [b"halayrun"]
    assert not [name for name in names if ".data/" in name]
    licences = " ".join(name.partition("/licenses/")[2] for name in names)
    bundled = re.findall(r"halay\.libs/lib([a-z]+)", " ".join(names))
    assert bundled
    assert not [
        name
        for name in [*bundled, "mpich", "ucx", "ofi", "xxhash", "openblas"]
        if name not in licences
    ]


def train_on_bare_debian(folder, packages, install):
    """PyTorch comes from this environment, to save the download."""
    if not shutil.which("mmdebstrap") or subprocess.call(["unshare", "--mount", "true"]) != 0:
        pytest.skip("making a minimal Debian needs mmdebstrap and root")
    release = re.search(r"^VERSION_CODENAME=(\w+)", Path("/etc/os-release").read_text(), re.M)[1]
    root = folder / "debian"
    include = ",".join(["python3-venv", *packages.split()])
    subprocess.run(
        ["mmdebstrap", "--quiet", "--variant=apt", f"--include={include}", release, root],
        check=True,
    )
    if not (root / f"usr/bin/python3.{sys.version_info.minor}").exists():
        pytest.skip("Debian's Python cannot use this environment's PyTorch")
    (root / "etc/hosts").write_text("127.0.0.1 localhost\n")
    shutil.copytree(DIST, root / "dist")
    needs = ["cloudpickle", *(BUILD_WHEELS if packages else [])]
    subprocess.run(
        [sys.executable, "-m", "pip", "download", "-qd", root / "wheels", *needs], check=True
    )
    inside = f"""set -e; cd /tmp
if /sbin/ldconfig -p | grep -E 'libmpi|blas'; then exit 1; fi
python3 -m venv /venv; . /venv/bin/activate
pip install -q --no-index --find-links /wheels {install}
if command -v mpirun; then exit 1; fi
echo /frameworks >$(echo /venv/lib/*/site-packages)/frameworks.pth
export PYTHONPATH=/source/examples/python OMP_NUM_THREADS=1
python -m torch.distributed.run --nproc-per-node 2 $PYTHONPATH/train_torch.py --fused
halayrun -np 2 python $PYTHONPATH/train_torch.py --muon
python -c 'import halay, train_torch; print(halay); halay.run(train_torch.main, num_proc=2)'"""
    outside = f"""set -e; cd "$0"; mkdir frameworks source
mount --bind {shlex.quote(sysconfig.get_path("purelib"))} frameworks
mount --bind {shlex.quote(str(ROOT))} source
mount -t proc proc proc; mount --rbind /sys sys; mount --rbind /dev dev; ip link set lo up
echo "127.0.0.1 $(uname -n)" >>etc/hosts
exec chroot . env -i PATH=/usr/bin:/bin sh -c "$1" """
    command = ["unshare", "--mount", "--net", "sh", "-c", outside, root, inside]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=900, check=False)
    shutil.rmtree(root)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert "/venv/lib/" in finished.stdout
    accuracies = re.findall(r"epoch=5 accuracy=(\S+)", finished.stdout)
    assert [float(accuracy) > 0.9 for accuracy in accuracies] == [True] * 3


def test_the_wheel_trains_with_no_mpi_blas_or_compiler(wheel, tmp_path):
    train_on_bare_debian(tmp_path, "", f"/dist/{wheel.name}")


@pytest.mark.thorough
@pytest.mark.usefixtures("wheel")
@pytest.mark.parametrize("source", ["/dist/*.tar.gz", "git+file:///source"])
def test_the_source_builds_and_trains_with_no_mpi(tmp_path, source):
    train_on_bare_debian(tmp_path, BUILD_PACKAGES, source)

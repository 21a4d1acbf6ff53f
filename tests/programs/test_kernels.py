"""Every build of the kernels gives the plain reference's bits."""

import platform
import shutil

import pytest

CANNOT_RUN = 77


def expect_reference_bits(build, finished, kernels):
    name, *digests = finished.stdout.splitlines()
    assert (finished.returncode, name) == (0, kernels), finished.stderr
    assert len(set(digests)) == 400
    assert digests == build.run("kernel_digests", "reference").stdout.splitlines()[1:]


@pytest.mark.parametrize("kernels", ["avx2", "avx512", "neon"])
def test_on_this_processor(build, kernels):
    finished = build.run("kernel_digests", kernels)
    if finished.returncode == CANNOT_RUN:
        pytest.skip(finished.stdout.strip())
    expect_reference_bits(build, finished, kernels)


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulated builds are made on x86-64")
@pytest.mark.parametrize(
    ("emulator", "processor", "program", "kernels"),
    [
        ("qemu-aarch64", "neoverse-n1", "kernel_digests_aarch64", "neon"),
        ("qemu-x86_64", "Haswell", "kernel_digests", "avx2"),
        ("qemu-x86_64", "Nehalem", "kernel_digests", "reference"),
    ],
)
def test_the_choice_on_an_emulated_processor(build, emulator, processor, program, kernels):
    if not shutil.which(emulator):
        pytest.skip(f"{emulator} is not installed")
    if not (build.folder / "tests" / program).exists():
        pytest.skip("aarch64-linux-gnu-gcc was not installed when the tests were built")
    finished = build.execute([emulator, "-cpu", processor, *build.command(program, "auto")])
    expect_reference_bits(build, finished, kernels)

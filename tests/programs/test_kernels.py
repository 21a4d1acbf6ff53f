"""Every SIMD build of the CPU kernels gives the same bits as the scalar reference."""

import platform
import shutil

import pytest

CANNOT_RUN = 77


def expect_reference_bits(build, finished, kernels):
    name, *digests = finished.stdout.splitlines()
    assert (finished.returncode, name) == (0, kernels), finished.stderr
    assert len(set(digests)) == 400
    assert digests == build.run("kernel_digests", "reference", 0).stdout.splitlines()[1:]


@pytest.mark.parametrize("kernels", ["reference", "avx2", "avx512", "neon"])
def test_on_this_processor(build, kernels):
    finished = build.run("kernel_digests", kernels, 400)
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
    # The x86 kernels also run without emulation, on all their cases.
    command = build.command(program, "auto", 400 if kernels == "neon" else 20)
    finished = build.execute([emulator, "-cpu", processor, *command])
    expect_reference_bits(build, finished, kernels)

"""The kernels' sm_90 machine code issues wide loads together, as it must to reach memory bandwidth.

An instruction's upper 64 bits say which scoreboard its result is counted on, and which scoreboards
it waits for. Loads are in flight together until an instruction waits for one of theirs.
"""

import functools
import os
import re
import subprocess
from collections import Counter
from importlib.metadata import distribution

import pytest
from conftest import ROOT

pytestmark = pytest.mark.slow

ANY_TYPE, ANY_COUNT = -1, 0
TYPES = {"float32": 0, "float16": 1, "bfloat16": 2}
OPTIMIZERS = re.findall(r"ROW\(\w+, (\w+)", (ROOT / "kernels/optimizers.h").read_text())
ENUM = (ROOT / "kernels/args.h").read_text().replace("FOR_EACH_OPTIMIZER", "\n  ".join(OPTIMIZERS))
OPS = re.findall(r"^  KERNEL_(\w+)", ENUM, re.MULTILINE)
RESULT_SCOREBOARD_BIT, AWAITED_SCOREBOARDS_BIT = 46, 52
each_type = pytest.mark.parametrize("dtype", TYPES.values(), ids=TYPES)


@functools.cache
def disassemble(library):
    """Each kernel's instructions, by its name and its template's arguments."""
    tools = distribution("nvidia-cuda-cuobjdump").locate_file("nvidia/cu13/bin")
    command = [tools / "cuobjdump", "--dump-sass", "--gpu-architecture=sm_90", library]
    environment = os.environ | {"NVDISASM_PATH": str(tools)}
    finished = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert finished.returncode == 0 or "does not contain device code" in finished.stderr, finished
    found = {}
    for function in finished.stdout.split("Function : ")[1:]:
        name, arguments = re.match(r"\S*?([a-z_]+)_kernel(\S*)", function).groups()
        numbers = re.findall(r"L(?:i|\d+[a-z_]+)(n?\d+)E", arguments)
        pairs = re.findall(r"\*/ +(\S[^;\n]*); +/\* \w+ \*/\s+/\* (\w+) \*/", function)
        key = (name, *(int(number.replace("n", "-")) for number in numbers))
        found[key] = [(text, int(upper_bits, 16)) for text, upper_bits in pairs]
    return found


@pytest.fixture
def kernels(build):
    found = disassemble(build.folder / "lib/libhalay.so")
    if not found:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("this build has no sm_90 code")
    return found


def loads_in_flight(instructions):
    """The most streaming loads that a thread has in flight, as a count for each width in bytes."""
    batches, scoreboards = [[]], 0
    for text, upper_bits in instructions:
        if upper_bits >> AWAITED_SCOREBOARDS_BIT & scoreboards or "STG" in text:
            batches, scoreboards = [*batches, []], 0
        if load := re.search(r"LDG\.E\.EF\.(64|128)", text):
            batches[-1].append(int(load[1]) // 8)
            scoreboards |= 1 << (upper_bits >> RESULT_SCOREBOARD_BIT & 7)
    return Counter(max(batches, key=sum))


def vec4s(count, dtype=TYPES["float32"]):
    """Returns `count` loads of four elements each, in the form of loads_in_flight."""
    return Counter({16 if dtype == TYPES["float32"] else 8: count})


@each_type
@pytest.mark.parametrize(
    ("op", "rows", "state_arrays"),
    [
        ("ADAMW", 2, 3),
        ("ADAM", 2, 3),
        ("SGD", 2, 2),
        ("LAMB", 2, 3),
        ("MUON", 2, 2),
        ("SUM_NORM", 8, 0),
        ("SUM", 8, 0),
        ("PACK", 8, 0),
        ("PACK_WEIGHTS", 8, 0),
        ("UNPACK_WEIGHTS", 8, 0),
    ],
)
def test_one_source_and_the_state_are_loaded_together(kernels, op, rows, state_arrays, dtype):
    loads = loads_in_flight(kernels["block", OPS.index(op), dtype, 1])
    # An optimizer also loads the 16-bit weights, under a predicate.
    weights = vec4s(rows * (state_arrays > 0), TYPES["bfloat16"])
    assert loads == vec4s(rows, dtype) + vec4s(rows * state_arrays) + weights


def test_applying_a_direction_loads_four_rows_together(kernels):
    kernel = kernels["block", OPS.index("APPLY_DIRECTION"), TYPES["float32"], 1]
    assert loads_in_flight(kernel) == vec4s(4 * 2)


@each_type
def test_eight_sources_are_loaded_together(kernels, dtype):
    expected = vec4s(8 if dtype == TYPES["float32"] else 16, dtype)
    for op in ("SUM", "PACK"):
        assert loads_in_flight(kernels["block", OPS.index(op), dtype, 8]) == expected
    assert loads_in_flight(kernels["reduce", dtype, 8]) == expected


@pytest.mark.parametrize("op", ["SUM", "PACK", "PACK_AND_ZERO"])
def test_two_sources_of_any_types_are_loaded_together(kernels, op):
    # Each vec4 has a load of either width, and a predicate chooses between them.
    expected = vec4s(4 * 2) + vec4s(4 * 2, TYPES["bfloat16"])
    assert loads_in_flight(kernels["block", OPS.index(op), ANY_TYPE, 2]) == expected


@each_type
def test_the_other_kernels_load_several_vec4s_together(kernels, dtype):
    for name in ("convert", "non_finite", "checksum"):
        assert loads_in_flight(kernels[name, dtype]) == vec4s(4, dtype), name
    for sources in (2, ANY_COUNT):
        assert loads_in_flight(kernels["reduce", dtype, sources]) == vec4s(8, dtype)


def test_refreshing_loads_weights_and_masters_together(kernels):
    assert loads_in_flight(kernels[("refresh_masters",)]) == vec4s(4, TYPES["bfloat16"]) + vec4s(4)


def test_a_copy_loads_four_words_of_16_bytes_together(kernels):
    assert loads_in_flight(kernels[("copy",)]) == vec4s(4)


def test_no_kernel_uses_local_memory(kernels):
    for key, instructions in kernels.items():
        assert instructions, key
        assert not [text for text, _ in instructions if re.search(r"\b(LDL|STL)\b", text)], key

import pytest
from conftest import ROOT

CLEAN = "fc.weight\t30x20\nfc.bias\t30\n"


def bench(path, *flags):
    return ["halay-bench", "step", "--workload", path, "--steps", 2, *flags]


@pytest.mark.parametrize("optimizer", ["adamw", "lamb"])
def test_the_last_line_has_every_time(build, optimizer):
    workload = ROOT / "bench/workloads/many-small.tsv"
    times = build.result(*bench(workload, "--optimizer", optimizer), ranks=2)
    assert list(times) == ["step_ms", "memcpy_ms", "plain_ms", "flat_loop_ms"]
    assert all(float(value) > 0 for value in times.values())


@pytest.mark.parametrize(
    ("flags", "keys"),
    [
        (["--no-baselines"], "step"),
        (["--optimizer", "sgd"], "step memcpy plain"),
        (["--compression", "bf16"], "step fp32 memcpy"),
        (["--precision", "fp16", "--dynamic-scale"], "step fp32 unscaled memcpy"),
        (["--backward-ms", 1], "step serial overlapped"),
    ],
)
def test_the_flags_choose_the_baselines(build, flags, keys):
    (build.work / "model.tsv").write_text(CLEAN)
    times = build.result(*bench("model.tsv", *flags), ranks=2)
    assert list(times) == [f"{key}_ms" for key in keys.split()]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        b"# name\tshape\n\n fc.weight\t30x20 # the big one\n\t\nfc.bias\t30",
    ],
)
def test_a_workload_may_have_comments_crlf_and_a_byte_order_mark(build, content):
    (build.work / "model.tsv").write_bytes(content)
    finished = build.run(*bench("model.tsv", "--no-baselines"))
    assert "model.tsv: 2 tensor(s), 630 parameter(s)" in finished.stdout


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "x\t3y4\n", "model.tsv, line 3: the shape of 'x' is '3y4'"),
        (CLEAN + "x\t-3\n", "line 3"),
        (CLEAN + "x\t1,024\n", "line 3"),
        (CLEAN + "x\t3x\n", "line 3"),
        (CLEAN + "x\t3\t4\n", "line 3"),
        (CLEAN + "x\t3 x 4\n", "line 3"),
        (CLEAN + 'x\t"3"\n', "line 3"),
        (CLEAN + "x\n", "line 3: 'x' has no tab between the name and the shape"),
        (CLEAN + "x,3\n", "line 3: 'x,3' has no tab"),
        (CLEAN + "x 3\n", "line 3: 'x 3' has no tab"),
        ("name\tshape\n" + CLEAN, "a heading must start with #"),
        (CLEAN + "x\t99999999x99999999\n", "line 3"),
        (CLEAN + "\nfc.bias\t3\n", "line 4: there is already a tensor named 'fc.bias'"),
        ("x\t500000x500000\n", "the model needs"),
        ("# nothing\n", "model.tsv lists no parameters"),
        ("x\t3\0", "not a text file"),
    ],
)
def test_a_bad_workload_is_named(build, content, message):
    (build.work / "model.tsv").write_text(content)
    assert message in build.error(*bench("model.tsv"))


def test_a_workload_in_utf_16_is_an_error_that_names_the_encoding(build):
    (build.work / "model.tsv").write_text(CLEAN, encoding="utf-16")
    assert "UTF-8" in build.error(*bench("model.tsv"))


def test_bad_commands_are_named(build):
    assert "cannot open gone.tsv" in build.error(*bench("gone.tsv"))
    assert "--workload is needed" in build.error("halay-bench", "step")
    assert "step or allreduce" in build.error("halay-bench", "walk")
    assert "either --bytes or --workload" in build.error("halay-bench", "allreduce")
    assert "a multiple of 4" in build.error("halay-bench", "allreduce", "--bytes", 6)


@pytest.mark.parametrize(
    "flags", [["--bytes", 4], ["--workload", ROOT / "bench/workloads/many-small.tsv"]]
)
def test_allreduce_ends_with_both_times(build, flags):
    times = build.result("halay-bench", "allreduce", *flags, "--steps", 1, ranks=2)
    assert list(times) == ["halay_us", "mpi_us"]
    assert all(float(value) > 0 for value in times.values())


def test_bus_bandwidth_counts_the_bytes_of_the_models_type(build):
    if not (build.folder / "tests/emulated").exists():
        pytest.skip("this build has no CUDA toolkit with the headers of NCCL and cuBLAS")
    (build.work / "model.tsv").write_text("w\t10000\n")
    flags = ["--device", "cuda", "--precision", "bf16", "--no-baselines"]
    result = build.result("emulated/halay-bench", *bench("model.tsv", *flags)[1:], ranks=2)
    megabytes = float(result["step_gbps"]) * float(result["step_ms"])
    assert megabytes == pytest.approx(0.02, rel=0.02)

"""Several hosts give the results that one does."""

import re

import pytest

LAYOUTS = {"2x2": (2, 2), "3x1": (1, 1, 1), "3+1": (3, 1)}
on_every_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
CPU = ["--device", "cpu", "--epochs", 2]


@on_every_layout
@pytest.mark.parametrize("program", ["stress", "uneven", "broadcast"])
def test_every_collective(cluster, layout, program):
    """test_stress checks random operations of every kind against an oracle."""
    job = cluster.run(layout, cluster.build / f"tests/test_{program}").succeed()
    assert "PASSED" in job.stderr


def losses(job):
    found = [float(loss) for loss in re.findall(r" loss (\S+)", job.succeed().stdout)]
    assert found
    return found


@on_every_layout
@pytest.mark.parametrize(("optimizer", "strategy"), [("lamb", "hybrid"), ("adamw", "sharded")])
def test_training_follows_one_host_and_repeats(cluster, layout, optimizer, strategy):
    """Sums may be grouped by host, so only --reproducible promises the same bits as one host."""
    train = cluster.training(*CPU, "--optimizer", optimizer, "--strategy", strategy)
    job = cluster.run(layout, *train)
    assert losses(job) == pytest.approx(losses(cluster.run([sum(layout)], *train)), abs=2e-3)
    assert f"{sum(layout)} rank(s) on {len(layout)} host(s)" in job.stdout
    assert cluster.run(layout, *train).weights_hash() == job.weights_hash()


@on_every_layout
def test_reproducible_training_gives_the_same_weights_as_one_host(cluster, layout):
    train = cluster.training(*CPU, "--reproducible", "--batch", 48)
    train += ["--micro-batch", 24 // sum(layout)]
    assert cluster.run(layout, *train).weights_hash() == cluster.run([1], *train).weights_hash()


@pytest.fixture
def emulated(cluster):
    if not (cluster.build / "tests/emulated").exists():
        pytest.skip("this build has no CUDA toolkit with the headers of NCCL and cuBLAS")
    return cluster


@pytest.fixture(params=["nccl", "messages"])
def gpu_transport(request):
    if request.param == "nccl" and request.config.getoption("--hostfile"):
        pytest.skip("NCCL's double works only within one machine")
    return {"HALAY_TRANSPORT": request.param}


def with_own_gpus(argv):
    """All hosts share the emulated GPUs, so each rank takes the GPU at its global rank."""
    text = 'CUDA_VISIBLE_DEVICES=${OMPI_COMM_WORLD_RANK:-$PMI_RANK} exec "$@"'
    return ["sh", "-c", text, "sh", *argv]


@on_every_layout
def test_training_on_emulated_gpus_follows_the_cpu(emulated, layout, gpu_transport):
    short = ["--epochs", 1, "--stop-after", 3]
    train = emulated.training(*short, "--device", "cuda", program="tests/emulated/halay-train")
    job = emulated.run(layout, *with_own_gpus(train), env=gpu_transport)
    on_cpus = emulated.run([sum(layout)], *emulated.training(*short, "--device", "cpu"))
    assert losses(job) == pytest.approx(losses(on_cpus), abs=2e-3)
    assert f"{len(layout)} host(s); transport {gpu_transport['HALAY_TRANSPORT']}" in job.stdout
    assert "Emulated GPU" in job.stdout


def test_every_collective_on_emulated_gpus(emulated, gpu_transport):
    program = [emulated.build / "tests/emulated/test_stress", "cuda", 2]
    assert (
        "PASSED"
        in emulated.run((2, 1), *with_own_gpus(program), env=gpu_transport).succeed().stderr
    )

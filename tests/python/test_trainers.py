"""Transformers and Lightning on Halay, against the plain frameworks in one process."""

import re

import pytest
import torch
from launchers import HERE, run_job

EXAMPLES = HERE.parents[1] / "examples/python"
thorough = pytest.mark.thorough
# The other cases have float32's tolerance.
TOLERANCES = {"bf16": 5e-2, "loss_scale": 1e-3}


def run(folder, launcher, size, *arguments, env=None):
    folder.mkdir()
    statuses, output = run_job(folder, launcher, size, *arguments, env=env)
    assert not any(statuses), output
    assert "optimizer.step()` has been overridden" not in output


def compare_with_plain(folder, framework, launcher, size, cases, env=None):
    script, plain, own = HERE / f"trainers/with_{framework}.py", folder / "plain", folder / "own"
    run(plain, "none", 1, script, "plain", plain, *cases.split(), env=env)
    run(own, launcher, size, script, size, plain, *cases.split(), env=env)
    if not cases and size == 3:  # The plain framework must resume from Halay's checkpoints too.
        resume = "resume" if framework == "lightning" else "accumulation_and_resume"
        run(folder / "back", "none", 1, script, "plain", own, resume, env=env)
    files = list(plain.glob("*.0.pt"))
    assert files
    for file in files:
        case = file.name.partition(".")[0]
        results = [torch.load(one) for one in own.glob(f"{case}.*.pt")]
        assert len(results) == (1 if "TEST_START_METHOD" in (env or {}) else size)
        tolerance = TOLERANCES.get(case, 5e-5)
        named = {case: results[0]}, {case: torch.load(file)}
        torch.testing.assert_close(*named, atol=tolerance, rtol=tolerance)
        torch.testing.assert_close(results, [results[0]] * len(results), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("launcher", "size", "cases"),
    [
        ("halayrun", 2, ""),
        pytest.param("torchrun", 3, "", marks=thorough),
        pytest.param("accelerate", 2, "clipping", marks=thorough),
        pytest.param("halayrun on its own MPICH", 2, "clipping", marks=thorough),
        pytest.param("none", 1, "", marks=thorough),
    ],
)
def test_transformers(tmp_path, launcher, size, cases):
    compare_with_plain(tmp_path, "transformers", launcher, size, cases)


@pytest.mark.parametrize(
    ("launcher", "size", "cases", "env"),
    [
        ("none", 2, "", {}),
        pytest.param(
            "halayrun",
            3,
            "resume two_optimizers refusals",
            {"TEST_PACKAGE": "pytorch_lightning"},
            marks=thorough,
        ),
        pytest.param("torchrun", 3, "", {}, marks=thorough),
        pytest.param(
            "none", 2, "clipping_and_accumulation", {"TEST_START_METHOD": "spawn"}, marks=thorough
        ),
        pytest.param("none", 2, "resume", {"TEST_START_METHOD": "fork"}, marks=thorough),
    ],
)
def test_lightning(tmp_path, launcher, size, cases, env):
    compare_with_plain(tmp_path, "lightning", launcher, size, cases, env)


@thorough
@pytest.mark.parametrize(
    ("name", "launcher"),
    [("transformers", "torchrun"), ("lightning", "none"), ("ddp", "torchrun"), ("ignite", "none")],
)
def test_the_examples_learn(tmp_path, launcher, name):
    statuses, output = run_job(tmp_path, launcher, 2, EXAMPLES / f"train_{name}.py")
    assert not any(statuses), output
    assert float(re.search("accuracy=([0-9.]+)", output)[1]) > 0.9


@thorough
@pytest.mark.parametrize(
    ("module", "base", "method"),
    [
        ("transformers", "transformers.Trainer", "_save_optimizer_and_scheduler"),
        ("lightning", "lightning.pytorch.strategies.DDPStrategy", "configure_ddp"),
    ],
)
def test_a_version_that_lacks_a_method_is_named(launch, module, base, method):
    finished = launch(None, "-c", f"import {module}; del {base}.{method}; import halay.{module}")
    assert re.search(
        f"ImportError: Halay needs .*{method}, which .* lacks; install", finished.stderr
    )

"""Python jobs that halayrun restarts from snapshots, on one host."""

import os
import re
import subprocess
import sys

import pytest
from launchers import BIN, ENVIRONMENT, HERE, OWN_MPIRUN

TRAINER = HERE / "elastic_trainer.py"
KILL = "os.kill(os.getpid(), 9)"
PRELUDE = """
import os, signal, sys, time
restarts = int(os.environ["HALAYRUN_RESTART_COUNT"])
def set_slots(count):
    with open("new", "w") as file: file.write(f"localhost:{count}")
    os.replace("new", "hosts")
"""


@pytest.fixture
def elastic(tmp_path):
    def run(slots, *arguments, flags=(), text=None, status=0):
        (tmp_path / "hosts").write_text(f"localhost:{slots}")
        if text:
            (tmp_path / "script.py").write_text(text)
        launcher = [BIN / "halayrun", "--no-tag-output", "--host-discovery-script", "cat hosts"]
        program = [sys.executable, *["script.py"] * bool(text), *arguments]
        finished = subprocess.run(
            [str(word) for word in (*launcher, *flags, *program)],
            cwd=tmp_path,
            env=os.environ | ENVIRONMENT,
            capture_output=True,
            text=True,
            timeout=200,
            check=False,
        )
        assert finished.returncode == status, finished.stdout + finished.stderr
        finished.resumed = re.findall(r"from step (\d+) with (\d) rank", finished.stderr)
        return finished

    return run


@pytest.mark.parametrize(
    "words",
    [
        ["folder"],
        pytest.param(["wrapped"], marks=pytest.mark.thorough),
        pytest.param(["checkpoints", "folder"], marks=pytest.mark.thorough),
    ],
)
def test_a_killed_pytorch_job_ends_with_the_bits_of_one_rank(elastic, words):
    job = elastic(3, TRAINER, 20, *words, f"at=14:hvd.rank() or {KILL}")
    assert job.resumed in ([("9", "3")], [("12", "3")])
    alone = elastic(1, TRAINER, 20, *{"wrapped"} & set(words), flags=["--reset-limit", 0])
    assert job.stdout.splitlines()[-1] == alone.stdout.splitlines()[-1]


def test_the_manuals_program_runs(elastic):
    setting = """import torch, halay.torch as hvd
hvd.init()
model, loss_function = torch.nn.Linear(2, 1), torch.nn.MSELoss()
dataset = [(torch.ones(2), torch.ones(1))] * 300
"""
    page = (HERE.parents[1] / "docs/elastic.md").read_text()
    (program,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert elastic(1, text=setting + program + "print(state.steps)").stdout == "15\n"


@pytest.mark.thorough
def test_the_example_has_the_same_bits_on_any_ranks(elastic):
    example = HERE.parents[1] / "examples/python/train_elastic.py"
    assert len({elastic(ranks, example).stdout.split()[-1] for ranks in (1, 3)}) == 1


HOROVODS_WAY = f"""
import halay.as_horovod, torch
import horovod.torch as hvd
from horovod.torch.elastic.sampler import ElasticSampler
{PRELUDE}
hvd.init()
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1 * hvd.size(), momentum=0.5)
optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
sampler = ElasticSampler(range(12))
state = hvd.elastic.TorchState(model, optimizer, sampler=sampler, epoch=0, seen=[])
state.register_reset_callbacks([lambda: optimizer.param_groups[0].update(lr=0.1 * hvd.size())])

@hvd.elastic.run
def train(state):
    for state.epoch in range(state.epoch, 2):
        for batch, index in enumerate(sampler):
            optimizer.zero_grad()
            model(torch.ones(1)).backward()
            optimizer.step()
            state.seen += hvd.allgather_object(index)
            sampler.record_batch(batch, 1)
            if len(state.seen) == 18 and restarts == 0:
                if hvd.rank() == 0: set_slots(1)
                while True: state.check_host_updates()
        sampler.set_epoch(state.epoch + 1)

train(state)
print(sorted(state.seen) == sorted(2 * list(range(12))), optimizer.param_groups[0]["lr"])
"""


def test_a_horovod_script_sees_each_sample_once_and_gets_its_reset_callback(elastic):
    job = elastic(2, text=HOROVODS_WAY)
    assert (job.stdout.split(), job.resumed) == (["True", "0.1"], [("9", "1")])


KERAS = f"""
import keras, numpy as np, halay.keras as hvd
{PRELUDE}
hvd.init()
keras.utils.set_random_seed(hvd.rank())
model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam(0.1)), "mse")
state = hvd.elastic.KerasState(model, batch=0, epoch=0)

def fail(batch, logs):
    if sys.argv[1] == "fail" and (restarts, state.epoch, batch) == (0, 1, 3): {KILL}

callbacks = [hvd.elastic.CommitStateCallback(state, 1), hvd.elastic.UpdateBatchStateCallback(state)]
callbacks += [hvd.elastic.UpdateEpochStateCallback(state)]
callbacks += [keras.callbacks.LambdaCallback(on_train_batch_end=fail)]
x = np.arange(20.0).reshape(10, 2)

@hvd.elastic.run
def train(state):
    model.fit(x, x[:, 0], 2, 3 - state.epoch, 0, callbacks, shuffle=False)

train(state)
print(state.epoch, model.optimizer.iterations.numpy(), model.get_weights()[0].tobytes().hex())
"""


@pytest.mark.parametrize(
    "backend",
    ["tensorflow", *(pytest.param(name, marks=pytest.mark.thorough) for name in ("torch", "jax"))],
)
def test_keras_resumes_in_the_middle_of_an_epoch(elastic, monkeypatch, backend):
    monkeypatch.setenv("KERAS_BACKEND", backend)
    job = elastic(1, "fail", text=KERAS)
    assert job.stdout.startswith("3 15 ")
    assert len(job.resumed) == 1
    assert job.stdout == elastic(1, "succeed", text=KERAS, flags=["--reset-limit", 0]).stdout


OWN_STATE = f"""
import numpy as np, halay.numpy as hvd, pathlib
import folder.mine as mine
{PRELUDE}
hvd.init()
total = np.zeros(1)

class Sum(hvd.elastic.State):
    def __init__(self):
        super().__init__()
        self.total, self.count, self.saved = total, np.int32(0), dict(path=pathlib.Path())
    def save(self): self.saved.update(total=self.total.copy(), count=self.count)
    def restore(self): self.total[:], self.count = self.saved["total"], self.saved["count"]
    def sync(self): self.save()

@hvd.elastic.run
def count(state):
    while state.count < 9:
        state.count += 1
        state.commit()

@hvd.elastic.run
def add(state):
    while state.count < 9:
        total[:] += hvd.allreduce(np.ones(1))
        state.count += 1
        if (state.count, restarts, hvd.rank()) == (4, 0, 1): os.kill(os.getpid(), signal.SIGTERM)
        state.commit()

count(hvd.elastic.ObjectState(count=0))
add(Sum())
own = open(f"/proc/self/environ").read().split("\\0")
is_spare = "halay._spare" in open("/proc/self/cmdline").read()
shows_rank = f"HALAY_RANK={{hvd.rank()}}" in own
print(total[0], is_spare, shows_rank, __name__, sys.argv, mine.rank == hvd.rank())
"""


@pytest.mark.parametrize(
    ("flags", "is_spare"), [([], True), (["--mpirun", OWN_MPIRUN], True), (["--no-spares"], False)]
)
def test_a_programs_own_state_resumes_in_a_spare(elastic, tmp_path, flags, is_spare):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/mine.py").write_text("import os; rank = int(os.environ['HALAY_RANK'])")
    job = elastic(2, "a b", text=OWN_STATE, flags=flags)
    expected = f"9.0 {is_spare} True __main__ ['script.py', 'a b'] True"
    assert (job.stdout.splitlines(), job.resumed) == ([expected] * 2, [("4", "2")])


def test_a_program_that_fails_in_the_same_step_ends_with_its_error(elastic):
    text = """
import halay.numpy as hvd
hvd.init()
@hvd.elastic.run
def train(state):
    for state.step in range(state.step, 9):
        state.commit()
        state.commit()
        assert state.step != 5, "a bad sample"
train(hvd.elastic.ObjectState(step=0))
"""
    job = elastic(2, text=text, status=1)
    assert "AssertionError: a bad sample" in job.stderr
    assert "has failed 3 times with no progress" in job.stderr
    path = re.search(r"-x (HALAYRUN_SNAPSHOT=.*)", job.stderr)[1]
    mended = text.replace('assert state.step != 5, "a bad sample"', "print(state.step)")
    assert elastic(1, text=mended, flags=["-x", path]).stdout.split() == ["5", "6", "7", "8"]


def test_a_restart_does_not_go_back_to_the_checkpoint_that_the_job_began_with(elastic):
    text = f"""
import glob, torch, halay.torch as hvd
{PRELUDE}
hvd.init()
model = torch.nn.Linear(1, 1)
optimizer = hvd.optim.AdamW(model.named_parameters())
if not restarts:
    first = hvd.Checkpoints("first", model, optimizer)
    first.save()
    first.close()
checkpoints = hvd.Checkpoints(None, model, optimizer, snapshot_every_steps=1)
checkpoints.load(*glob.glob("first/checkpoint-*"))
for _ in range(3):
    model(torch.ones(1)).backward()
    optimizer.step()
    checkpoints.save_if_due()
checkpoints.wait()
if not restarts: {KILL}
"""
    assert elastic(1, text=text).resumed == [("3", "1")]

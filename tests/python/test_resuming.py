"""Runs that stop, and resume in another job."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from launchers import COMMANDS
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/python/pretrain_gpt.py"


def newest(folder):
    """Returns the step and the weights of the newest checkpoint."""
    checkpoint = max(folder.glob("checkpoint-*"))
    files = checkpoint.glob("model*.safetensors")
    weights = {name: values for file in files for name, values in load_file(file).items()}
    return int(checkpoint.name.rpartition("-")[2]), weights


def stop_after_a_step(folder, *arguments):
    """torchrun passes SIGTERM to each rank's process group, and so to the loader's workers too."""
    command = [*COMMANDS["torchrun"], "2", sys.executable, *arguments]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE) as job:
        output = b""
        while not re.search(rb" [1-9]\d*/\d+ \[", output):
            more = job.stderr.read1()
            assert more, output.decode()
            output += more
        job.terminate()
        job.communicate(timeout=120)


def test_the_pretraining_example_resumes_after_sigterm_on_any_ranks(launch, tmp_path):
    # This gives 121 rows to train on, so an epoch's last batch has only one.
    paragraphs = [f"{i} times 7 is {7 * i}. " * (1 + i % 6) for i in range(127)]
    (tmp_path / "text").write_text("\n\n".join(paragraphs))
    arguments = [EXAMPLE, "text", "--batch", "5", "--epochs", "2", "--folder"]

    def finish(ranks, folder):
        finished = launch(ranks, *arguments, folder)
        assert finished.returncode == 0, finished.stderr
        return newest(tmp_path / folder)

    stop_after_a_step(tmp_path, *arguments, "two")
    assert 0 < newest(tmp_path / "two")[0] < 50
    shutil.copytree(tmp_path / "two", tmp_path / "three")
    torch.testing.assert_close(finish(2, "two"), finish(2, "unbroken"), rtol=0, atol=0)
    torch.testing.assert_close(finish(3, "three"), finish(None, "one"), rtol=0, atol=2e-4)

    curves = EventAccumulator(str(tmp_path / "two/curves")).Reload()
    assert [point.step for point in curves.Scalars("loss")] == list(range(1, 51))
    assert curves.Scalars("held_out_loss")[-1].value < 2.5
    assert curves.Scalars("head.weight_trust_ratio")[0].value != 1


@pytest.mark.parametrize("content", [None, b"caf\xe9", b"short"])
def test_the_pretraining_example_names_a_text_that_it_cannot_use(tmp_path, monkeypatch, content):
    monkeypatch.syspath_prepend(EXAMPLE.parent)
    from pretrain_gpt import main, parser

    if content:
        (tmp_path / "book").write_bytes(content)
    with pytest.raises(SystemExit, match=r"book (as UTF-8|is too short)"):
        main(parser.parse_args([str(tmp_path / "book")]))


RESUMING = """
import random, torch, halay.torch as hvd
hvd.init()
rank, is_first = hvd.rank(), hvd.size() == 2

class Own:
    value = rank
    def state_dict(self): return self.value
    def load_state_dict(self, value): self.value = value

def make(kind):
    torch.manual_seed(0)
    model = torch.nn.Linear(3000, 3)
    model.register_buffer("own", torch.tensor(rank + 5))
    plain = torch.optim.AdamW(model.parameters())
    if kind == "fused": return model, hvd.optim.AdamW(model.parameters())
    return model, hvd.DistributedOptimizer(plain) if kind == "wrapped" else plain

def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.linspace(0, 1, 3000)).square().sum().backward()
    optimizer.step()

for kind in "fused", "wrapped":
    reference, (model, optimizer), own = make("plain"), make(kind), Own()
    checkpoints = hvd.Checkpoints(kind, model, optimizer, own=own)
    random.seed(is_first)
    torch.manual_seed(rank if is_first else 7 + rank)
    assert checkpoints.load() != is_first
    step(model, optimizer)
    if is_first:
        checkpoints.save()
        continue
    step(*reference), step(*reference)
    torch.testing.assert_close(model.weight, reference[0].weight)
    assert (own.value, model.own) == (0, 5)
    assert random.random() == random.Random(1).random()
    assert torch.initial_seed() == [0, 1, 9][rank]
"""


def test_more_ranks_get_rank_zeros_state_but_not_its_own_random_numbers(launch):
    for ranks in 2, 3:
        finished = launch(ranks, "-c", RESUMING)
        assert finished.returncode == 0, finished.stderr
    assert "'own' differed between the 2 ranks that saved it" in finished.stderr

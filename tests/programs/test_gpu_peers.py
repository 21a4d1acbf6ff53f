"""The PyTorch baselines of the benchmarks must do the arithmetic that they claim to."""

import pytest
from conftest import ROOT

pytestmark = pytest.mark.slow


def test_the_foreach_lamb_is_timms(monkeypatch):
    torch = pytest.importorskip("torch")
    pytest.importorskip("timm")
    monkeypatch.syspath_prepend(ROOT / "bench")
    from pytorch_gpu_step import ForeachLamb
    from torch_common import make_optimizer

    torch.manual_seed(0)
    start = [torch.randn(30, 7), torch.randn(1), torch.zeros(5)]
    ours, theirs = ([tensor.clone() for tensor in start] for _ in range(2))
    for one, other in zip(ours, theirs):
        one.grad = other.grad = torch.zeros_like(one)
    optimizers = [ForeachLamb(ours), make_optimizer("lamb", theirs)]
    for _ in range(4):
        for tensor in ours:
            tensor.grad.normal_()
        for optimizer in optimizers:
            optimizer.step()
    for first, one, other in zip(start, ours, theirs):
        torch.testing.assert_close(one - first, other - first, rtol=1e-3, atol=1e-6)

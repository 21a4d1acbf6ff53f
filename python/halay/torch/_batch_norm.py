"""Batch normalization over the whole global batch."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from halay import _job
from halay._reductions import Sum
from halay.torch._autograd import collectives


class SyncBatchNorm(_BatchNorm):
    """In training, takes the mean and variance over all ranks, whose batches may differ in size."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"SyncBatchNorm needs at least 2 dimensions, not {input.dim()}")

    def forward(self, input: Tensor) -> Tensor:
        if (not self.training and self.track_running_stats) or _job.size() == 1:
            return super().forward(input)
        self._check_input_dim(input)
        values = input.to(torch.promote_types(input.dtype, torch.float32))
        mean, variance, count = _statistics(values)
        if self.track_running_stats:
            self._track(mean.detach(), variance.detach() * count / (count - 1).clamp(min=1))
        scale = torch.rsqrt(variance + self.eps).to(values.dtype)
        channels = (-1, *[1] * (input.dim() - 2))
        centred = values - mean.to(values.dtype).view(channels)
        if not self.affine:
            return (centred * scale.view(channels)).to(input.dtype)
        scale = (scale * self.weight).view(channels)
        return torch.addcmul(self.bias.view(channels), centred, scale).to(input.dtype)

    def _track(self, mean: Tensor, variance: Tensor) -> None:
        assert self.num_batches_tracked is not None
        self.num_batches_tracked += 1
        share = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        for running, latest in ((self.running_mean, mean), (self.running_var, variance)):
            assert running is not None
            running.lerp_(latest.to(running.dtype), share)


def _statistics(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Sums of squares travel in float64, so that a large mean does not swamp the variance."""
    others = [0, *range(2, values.dim())]
    own_count = values.numel() // values.shape[1]
    if own_count:
        variance, mean = (x.double() for x in torch.var_mean(values, others, correction=0))
    else:
        variance = mean = values.sum(others).double()
    sums = own_count * torch.stack([mean, variance + mean * mean, torch.ones_like(mean)])
    total, squares, count = collectives.allreduce(sums, op=Sum)
    count = count.detach().clamp(min=1)
    mean = total / count
    return mean, (squares / count - mean * mean).clamp(min=0), count

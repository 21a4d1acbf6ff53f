"""Batch normalization over the global batch."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.modules.batchnorm import _BatchNorm

from halay._core import world
from halay._core.reductions import Sum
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
        # As in nn.BatchNorm, evaluation uses the buffers if they exist, even if they are frozen.
        has_buffers = self.running_mean is not None or self.running_var is not None
        if (has_buffers and not self.training) or world.size() == 1:
            return super().forward(input)
        self._check_input_dim(input)
        values = input.to(torch.promote_types(input.dtype, torch.float32))
        mean, variance, count = _statistics(values)
        if self.training and self.track_running_stats:
            self._update_running_stats(
                mean.detach(), variance.detach() * count / (count - 1).clamp(min=1)
            )
        scale = torch.rsqrt(variance + self.eps).to(values.dtype)
        channels = (-1, *[1] * (input.dim() - 2))
        centred = values - mean.to(values.dtype).view(channels)
        scale = (scale if self.weight is None else scale * self.weight).view(channels)
        if self.bias is None:
            return (centred * scale).to(input.dtype)
        return torch.addcmul(self.bias.view(channels), centred, scale).to(input.dtype)

    def _update_running_stats(self, mean: Tensor, variance: Tensor) -> None:
        weight: Tensor | float = self.momentum or 0.0
        if self.num_batches_tracked is not None:
            self.num_batches_tracked += 1
            if self.momentum is None:
                # The count stays a tensor, because reading it would wait for the GPU.
                weight = 1 / self.num_batches_tracked.double()
        for running, latest in ((self.running_mean, mean), (self.running_var, variance)):
            if running is not None:
                running.copy_(running + weight * (latest - running))


def _statistics(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the mean, variance and count of the global batch, in float64.

    In a float32 sum of squares, a large mean would swamp the variance, so the ranks exchange their
    own means and variances instead. Each fills its row of a table of zeros, and the tables are
    summed. That is one NCCL call, whereas an allgather would first exchange sizes on the host.
    """
    reduced_dims = [0, *range(2, values.dim())]
    channels = values.shape[1]
    own_count = values.numel() // channels
    if own_count:
        variance, mean = torch.var_mean(values, reduced_dims, correction=0)
    else:
        variance = mean = values.sum(reduced_dims)
    row = torch.cat([mean, variance, mean.new_full((1,), own_count)])
    table = pad(row[None], (0, 0, world.rank(), world.size() - 1 - world.rank()))
    table = collectives.allreduce(table, op=Sum).double()
    means, variances, counts = table.split([channels, channels, 1], 1)
    count = counts.detach().sum().clamp(min=1)
    fractions = counts.detach() / count
    mean = (fractions * means).sum(0)
    return mean, (fractions * (variances + (means - mean).square())).sum(0), count

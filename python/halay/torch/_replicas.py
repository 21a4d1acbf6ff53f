"""The replica check for PyTorch's tensors."""

from __future__ import annotations

import torch
from torch import Tensor

from halay._core.reductions import Sum
from halay._core.replicas import ReplicaCheck
from halay.torch._autograd import collectives
from halay.torch._checksum import checksum
from halay.torch._eager import eagerly


class TorchReplicaCheck(ReplicaCheck):
    after_step = eagerly(ReplicaCheck.after_step)

    def checksums(self, tensors: list[Tensor]) -> list[int]:
        device = tensors[0].device
        sums = torch.stack([checksum(one.detach()).to(device) for one in tensors])
        return [one % (1 << 63) for one in sums.tolist()]

    def sum_over_ranks(self, values: list[int], name: str) -> list[int]:
        own = torch.tensor(values, device="cpu")
        return collectives.allreduce(own, name=name, op=Sum, process_set=self.process_set).tolist()

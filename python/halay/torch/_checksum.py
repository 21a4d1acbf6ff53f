"""A checksum of a tensor's bits, computed on the tensor's device."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

_CHUNK_ELEMENTS = 1 << 17
_WORD_TYPES = {1: torch.uint8, 2: torch.int16}  # Wider elements are read as 32-bit words.


def checksum(tensor: Tensor) -> Tensor:
    """Returns a weighted sum of the tensor's words, modulo 2**64."""
    if tensor.layout is not torch.strided:
        tensor = tensor.to_sparse().coalesce().values()
    if tensor.numel() > _CHUNK_ELEMENTS:
        # Halving keeps the temporaries small, whatever the strides are.
        low, high = tensor.squeeze().chunk(2)
        return 3 * checksum(low) + checksum(high)
    flat = tensor.resolve_conj().resolve_neg().contiguous().as_strided([tensor.numel()], [1])
    words = flat.view(_WORD_TYPES.get(flat.element_size(), torch.int32))
    return words.to(torch.int64).mul_(_multipliers(words.device)[: words.numel()]).sum()


@cache
def _multipliers(device: torch.device) -> Tensor:
    """In a plain sum, swapped words and opposite changes would cancel."""
    count = 4 * _CHUNK_ELEMENTS  # A complex128 has four words.
    generator = torch.Generator().manual_seed(0)
    return (torch.randint(1 << 62, [count], generator=generator, device="cpu") | 1).to(device)

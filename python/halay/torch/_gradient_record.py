"""Records which gradients some parameters have, to tell later whether the program changed them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import compress

from torch import Tensor

from halay.torch._checksum import checksum
from halay.torch._groups import are_same
from halay.torch._lazy import no_dispatch
from halay.torch._tensor_lists import gradient_of, version_of


class GradientRecord:
    """A record keeps the gradients alive, but does not copy them."""

    def __init__(self, params: Sequence[Tensor] = (), has_checksums: bool = False) -> None:
        grads = list(map(gradient_of, params))
        are_present = [grad is not None for grad in grads]
        self.params = list(compress(params, are_present))
        self.grads: list[Tensor] = list(compress(grads, are_present))
        with no_dispatch():
            self._versions = list(map(version_of, self.grads))
            # A write through .data changes no version, but usually covers all of the gradients.
            ends = [*self.grads[:1], *self.grads[-1:]] if has_checksums else []
            self._checksums = [(grad, checksum(grad.detach())) for grad in ends]

    def is_any_kept(self) -> bool:
        return any(param.grad is grad for param, grad in zip(self.params, self.grads))

    def are_all_kept(self) -> bool:
        return are_same(list(map(gradient_of, self.params)), self.grads)

    def changed(self, added_to: Tensor | None = None) -> Iterator[Tensor]:
        """Yields the parameters whose gradients were replaced, dropped or written.

        Autograd's one addition to the gradient `added_to` does not count. Slices of one tensor,
        such as the gradients of torch.cat's inputs, share their version.
        """
        for param, grad, version in zip(self.params, self.grads, self._versions):
            if grad._version != version + _share_memory(grad, added_to) or param.grad is not grad:
                yield param

    def has_other_values(self, added_to: Tensor | None = None) -> bool:
        pairs = (pair for pair in self._checksums if pair[0] is not added_to)
        return any(not checksum(grad.detach()).equal(earlier) for grad, earlier in pairs)


def _share_memory(grad: Tensor, other: Tensor | None) -> bool:
    if other is None or grad.is_sparse or other.is_sparse:
        return grad is other
    return grad.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()

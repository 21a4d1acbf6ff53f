"""torch.distributed's collectives, each as one named collective on a process set.

Ranks call them in the same order, so an operation's name is its group and its position.
"""

from __future__ import annotations

import itertools
from typing import Any, Callable, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from halay._core import reductions
from halay._core.handles import NAME_PERIOD
from halay._core.process_sets import ProcessSet
from halay.torch._autograd import collectives
from halay.torch._process_group.work import Work, WorkQueue
from halay.torch._sparse import sparse_result, start_gathering_entries

BACKEND = "halay"
# PyTorch's stubs have overloads of the methods that it never calls on a subclass.
_ProcessGroup: Any = dist.ProcessGroup
_REDUCTIONS = {
    "SUM": reductions.Sum,
    "AVG": reductions.Average,
    "MIN": reductions.Min,
    "MAX": reductions.Max,
    "PRODUCT": reductions.Product,
}


def _reduction(opts: Any) -> int:
    """PyTorch gives its options or a bare ReduceOp, and a direct caller may give neither."""
    op = getattr(opts, "reduceOp", opts) or dist.ReduceOp.SUM
    name = getattr(op, "op", op).name
    if name not in _REDUCTIONS:
        raise ValueError(f"the halay back end has no ReduceOp.{name}")
    return _REDUCTIONS[name]


def _copy_parts(targets: list[Tensor], joined: Tensor) -> None:
    """Fills the targets, in turn, from the elements of `joined`."""
    sizes = [target.numel() for target in targets]
    if sum(sizes) != joined.numel() or any(target.dtype != joined.dtype for target in targets):
        raise ValueError(
            f"the result has {joined.numel()} elements of {joined.dtype}, but the outputs have "
            f"{sizes} of {[target.dtype for target in targets]}"
        )
    for target, part in zip(targets, joined.reshape(-1).split(sizes)):
        target.copy_(part.view_as(target))


def _joined(tensors: list[Tensor]) -> Tensor:
    parts = [tensor.reshape(-1) for tensor in tensors]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


class HalayGroup(_ProcessGroup):
    """The methods have PyTorch's names, and an alias where a release of PyTorch has renamed one."""

    def __init__(self, name: str, process_set: ProcessSet) -> None:
        super().__init__(process_set.rank(), process_set.size())
        self._name, self._process_set = name, process_set
        self._positions = itertools.count()
        self._queue = WorkQueue()

    def getBackendName(self) -> str:
        return BACKEND

    def getGroupName(self) -> str:
        return self._name

    group_name = group_desc = property(getGroupName)

    def _next_op(self) -> dict[str, Any]:
        position = next(self._positions) % NAME_PERIOD
        name = f"collective {position} of torch.distributed's group {self._name}"
        return {"name": name, "process_set": self._process_set}

    def _in_place(self, tensors: list[Tensor], submit: Callable[[], int]) -> Work:
        return self._queue.start([], tensors, submit, lambda _: None)

    def _grouped(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], submit: Callable[[], int]
    ) -> Work:
        """The group's operation i fills the tensors of outputs[i]."""

        def write_outputs(results: tuple[Tensor, ...]) -> None:
            for targets, result in zip(outputs, results):
                _copy_parts(targets, result)

        return self._queue.start(inputs, [*itertools.chain(*outputs)], submit, write_outputs)

    # ---- Reductions.

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> Work:
        op = _reduction(opts)
        if tensors[0].is_sparse:
            return self._sparse_allreduce(tensors[0], op)
        return self._in_place(
            tensors, lambda: collectives.grouped_allreduce_async_(tensors, op=op, **self._next_op())
        )

    allreduce_coalesced = allreduce

    def _sparse_allreduce(self, tensor: Tensor, op: int) -> Work:
        return self._queue.start(
            [],
            [tensor],
            lambda: start_gathering_entries(tensor, op=op, **self._next_op()),
            lambda entries: tensor.copy_(sparse_result(entries, tensor, op, self._process_set)),
        )

    def reduce(self, tensors: list[Tensor], opts: Any) -> Work:
        is_root = opts.rootRank == self.rank()
        return self.allreduce(tensors if is_root else [one.clone() for one in tensors], opts)

    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None
    ) -> Work:
        def submit() -> int:
            rows = [_joined(parts).view(self.size(), -1) for parts in inputs]
            op = _reduction(opts)
            return collectives.grouped_reducescatter_async(rows, op=op, **self._next_op())

        return self._grouped([[one] for one in outputs], [*itertools.chain(*inputs)], submit)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter([output], [[tensor]], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        return self.reduce_scatter(outputs, [[tensor] for tensor in inputs], opts)

    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def barrier(self, opts: Any = None) -> Work:
        return self.allreduce([torch.zeros(1, dtype=torch.bool, device="cpu")])

    # ---- Broadcast and allgather.

    def broadcast(self, tensors: list[Tensor], opts: Any) -> Work:
        (tensor,), root = tensors, self._process_set.members()[opts.rootRank]
        return self._in_place(
            tensors, lambda: collectives.broadcast_async_(tensor, root, **self._next_op())
        )

    def allgather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        def submit() -> int:
            # As single rows, the ranks' tensors must have equal sizes, which the library checks.
            rows = [tensor.reshape(1, -1) for tensor in inputs]
            if any(len({part.numel() for part in parts}) > 1 for parts in outputs):
                rows = [tensor.reshape(-1) for tensor in inputs]
            return collectives.grouped_allgather_async(rows, **self._next_op())

        return self._grouped(outputs, inputs, submit)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.allgather([[output]], [tensor])

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        return self.allgather([[output] for output in outputs], inputs)

    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced

    # ---- Alltoall, and gather and scatter as cases of it.

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        def submit() -> int:
            sizes = [tensor.numel() for tensor in inputs]
            return collectives.start_alltoall(_joined(inputs), sizes, **self._next_op())

        def write_outputs(result: tuple[Tensor, Tensor]) -> None:
            received, expected = result[1].tolist(), [tensor.numel() for tensor in outputs]
            if received != expected:
                raise ValueError(
                    f"the ranks sent {received} elements, but {expected} were expected"
                )
            _copy_parts(outputs, result[0])

        return self._queue.start(inputs, outputs, submit, write_outputs)

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_splits: list[int],
        input_splits: list[int],
        opts: Any = None,
    ) -> Work:
        def parts(whole: Tensor, splits: list[int]) -> list[Tensor]:
            return list(whole.detach().split(splits or [len(whole) // self.size()] * self.size()))

        return self.alltoall(parts(output, output_splits), parts(tensor, input_splits))

    alltoall_base = all_to_all_single

    def _only_at(self, root: int, tensor: Tensor) -> list[Tensor]:
        return [tensor if rank == root else tensor.new_empty(0) for rank in range(self.size())]

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Work:
        is_root = opts.rootRank == self.rank()
        targets = outputs[0] if is_root else [inputs[0].new_empty(0)] * self.size()
        return self.alltoall(targets, self._only_at(opts.rootRank, inputs[0]))

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Work:
        is_root = opts.rootRank == self.rank()
        sources = inputs[0] if is_root else [outputs[0].new_empty(0)] * self.size()
        return self.alltoall(self._only_at(opts.rootRank, outputs[0]), sources)

    def send(self, *arguments: object) -> NoReturn:
        raise NotImplementedError(
            "the halay back end has no send or recv; broadcast in a group of the two ranks, or "
            "use new_group(backend='gloo')"
        )

    recv = recv_anysource = send

"""The collectives for TensorFlow's tensors, with their gradients, eagerly and in tf.function."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from halay._aligned import aligned_collectives
from halay._core.gradients import NO_GRADIENT, DifferentiableCollectives
from halay._core.handles import ALLGATHER, ALLREDUCE, BROADCAST, next_operation_number
from halay._core.operations import OpOptions
from halay._core.process_sets import ProcessSet
from halay._core.reductions import Average, Sum, reduction_code
from halay.tensorflow._graph import call_eagerly, to_array, to_tensor


class _Name(NamedTuple):
    """An operation's name, which has a number that is known only when the operation runs.

    A call draws its number then, because ranks may trace a function unequally often. Its gradient
    takes the same number, so that it can match only the gradient of the same call on other ranks.
    """

    text: str
    number: Any = -1
    is_shown: bool = False  # whether the number is part of the name

    @classmethod
    def of(cls, name: _Name | str | None) -> _Name:
        return name if isinstance(name, _Name) else cls(name or "unnamed", is_shown=not name)

    def resolve(self, number: tf.Tensor, process_set: ProcessSet) -> tuple[str, int]:
        """Takes the value of self.number. Returns the whole name, and the number in force."""
        value = int(number) if int(number) >= 0 else next_operation_number(process_set)
        return f"{self.text} {value}" if self.is_shown else self.text, value

    def of_gradient(self, number: tf.Tensor) -> _Name:
        return _Name(f"gradient of {self.text}", number, is_shown=True)


class _TensorFlowCollectives(DifferentiableCollectives[Any]):
    def run(
        self, options: OpOptions, tensors: Sequence[Any], name: Any, process_set: ProcessSet
    ) -> tuple[Any, ...]:
        name, keeps_rows = _Name.of(name), options.kind in (ALLREDUCE, BROADCAST)

        def communicate(number: tf.Tensor, *inputs: tf.Tensor) -> list[Any]:
            text, value = name.resolve(number, process_set)
            outputs = aligned_collectives.run(options, [*map(to_array, inputs)], text, process_set)
            return [value, *map(to_tensor, outputs)]

        def forward(*inputs: tf.Tensor) -> tuple[list[tf.Tensor], Any]:
            dtypes = [tf.int32, *(one.dtype for one in inputs)]
            number, *outputs = call_eagerly(communicate, [name.number, *inputs], dtypes)
            for output, one in zip(outputs, inputs):
                output.set_shape(one.shape if keeps_rows else _with_any_rows(one))
            rows = [tf.shape(one)[0] for one in inputs if options.kind == ALLGATHER]
            are_floats = [one.dtype.is_floating for one in inputs]

            def backward(*grads: Any) -> list[Any]:
                given = [grad if is_float else None for grad, is_float in zip(grads, are_floats)]
                grad_name = name.of_gradient(number)
                return self.input_gradients(options, given, rows, grad_name, process_set)

            return outputs, backward

        if not tensors:
            return ()
        return tuple(tf.custom_gradient(forward)(*map(tf.convert_to_tensor, tensors)))

    def run_alltoall(
        self, tensor: Any, splits: Any, name: Any, process_set: ProcessSet
    ) -> tuple[Any, Any]:
        name = _Name.of(name)

        def communicate(number: tf.Tensor, rows: tf.Tensor, *counts: tf.Tensor) -> list[Any]:
            text, value = name.resolve(number, process_set)
            sent = counts[0].numpy() if counts else None
            output, received = aligned_collectives.run_alltoall(
                to_array(rows), sent, text, process_set
            )
            return [value, to_tensor(output), received]

        def forward(rows: tf.Tensor) -> tuple[tuple[Any, Any], Any]:
            inputs, dtypes = [name.number, rows, *counts], [tf.int32, rows.dtype, tf.int32]
            number, output, received = call_eagerly(communicate, inputs, dtypes)
            output.set_shape(_with_any_rows(rows))
            received.set_shape([process_set.size()])

            def backward(grad: Any, _: object) -> Any:
                return self.run_alltoall(grad, received, name.of_gradient(number), process_set)[0]

            return (output, received), backward

        counts = [] if splits is None else [tf.convert_to_tensor(splits)]
        output, received = tf.custom_gradient(forward)(tf.convert_to_tensor(tensor))
        return output, received

    def _run_compressed(
        self,
        options: OpOptions,
        compression: Any,
        tensors: Sequence[Any],
        name: str | None,
        process_set: ProcessSet,
    ) -> list[Any]:
        is_sparse = [
            options.kind == ALLREDUCE and isinstance(one, tf.IndexedSlices) for one in tensors
        ]
        slices = [one for one, flag in zip(tensors, is_sparse) if flag]
        others = [tf.convert_to_tensor(one) for one, flag in zip(tensors, is_sparse) if not flag]
        dense = iter(super()._run_compressed(options, compression, others, name, process_set))
        sparse = iter(self._allreduce_slices(options, slices, name, process_set))
        return [next(sparse if flag else dense) for flag in is_sparse]

    def _allreduce_slices(
        self, options: OpOptions, slices: list[Any], name: str | None, process_set: ProcessSet
    ) -> list[Any]:
        """IndexedSlices add up the rows of a repeated index, so a sum is a concatenation."""
        factor = options.prescale * options.postscale
        if options.reduction == reduction_code(Average):
            factor /= len(process_set.members())
        elif slices and options.reduction != reduction_code(Sum):
            raise NotImplementedError("IndexedSlices need op=hvd.Average or op=hvd.Sum")
        parts = [part for one in slices for part in (one.values, one.indices)]
        gathered = self.grouped_allgather(parts, name and f"{name} IndexedSlices", process_set)
        return [
            tf.IndexedSlices(values if factor == 1 else values * factor, indices, one.dense_shape)
            for one, values, indices in zip(slices, gathered[::2], gathered[1::2])
        ]

    def refuse_gradients(self, grads: Sequence[Any]) -> list[Any]:
        """Zeros pass, because TensorFlow also differentiates a tf.function's unused outputs."""
        zeros = list(map(tf.zeros_like, grads))
        checks = [tf.debugging.assert_equal(*pair, NO_GRADIENT) for pair in zip(grads, zeros)]
        with tf.control_dependencies(checks):
            return list(map(tf.identity, zeros))

    def zeros_like(self, tensor: Any) -> Any:
        return tf.zeros_like(tensor)

    def own_rows(
        self, gathered: Sequence[Any], rows: Sequence[Any], name: Any, process_set: ProcessSet
    ) -> list[Any]:
        rows_by_rank = self.allgather([rows], name, process_set)
        starts = tf.reduce_sum(rows_by_rank[: process_set.rank()], 0)
        return [one[starts[i] : starts[i] + rows[i]] for i, one in enumerate(gathered)]


def _with_any_rows(tensor: tf.Tensor) -> tf.TensorShape:
    return tf.TensorShape([None]).concatenate(tensor.shape[1:])


collectives = _TensorFlowCollectives(aligned_collectives.adapter)

"""The collectives for TensorFlow's tensors, with their gradients, eagerly and in tf.function."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from halay._core.gradients import DifferentiableCollectives
from halay._core.handles import ALLGATHER, ALLREDUCE, BROADCAST, next_generated_name
from halay._core.operations import OpOptions
from halay._core.process_sets import ProcessSet
from halay._core.reductions import Average, Sum, reduction_code
from halay._host_calls import aligned_collectives
from halay.tensorflow._graph import call_eagerly, to_array, to_tensor


def _text(name: tf.Tensor, process_set: ProcessSet) -> str:
    return name.numpy().decode() or next_generated_name(process_set)


def _name_tensor(name: Any) -> tf.Tensor:
    return tf.convert_to_tensor("" if name is None else name, tf.string)


class _TensorFlowCollectives(DifferentiableCollectives[Any]):
    """A name may be a tensor here.

    An unnamed operation is numbered when it runs, since ranks may trace a function unequally often.
    Its gradient is named after it, so that ranks match the gradients in whatever order they run.
    """

    def run(
        self, options: OpOptions, tensors: Sequence[Any], name: Any, process_set: ProcessSet
    ) -> tuple[Any, ...]:
        def communicate(name: tf.Tensor, *inputs: tf.Tensor) -> list[Any]:
            text, arrays = _text(name, process_set), list(map(to_array, inputs))
            outputs = aligned_collectives.run(options, arrays, text, process_set)
            return [f"{text} gradient", *map(to_tensor, outputs)]

        def forward(*inputs: tf.Tensor) -> tuple[list[tf.Tensor], Any]:
            dtypes = [tf.string, *(one.dtype for one in inputs)]
            grad_name, *outputs = call_eagerly(communicate, [_name_tensor(name), *inputs], dtypes)
            for output, one in zip(outputs, inputs):
                keeps_rows = options.kind in (ALLREDUCE, BROADCAST)
                output.set_shape(one.shape if keeps_rows else _with_any_rows(one))
            floats = [index for index, one in enumerate(inputs) if one.dtype.is_floating]
            rows = [tf.shape(inputs[i])[0] for i in floats if options.kind == ALLGATHER]

            def backward(*grads: Any) -> list[Any]:
                given = [grads[index] for index in floats]
                found = self.input_gradients(options, given, rows, grad_name, process_set)
                return list(map(dict(zip(floats, found)).get, range(len(grads))))

            return outputs, backward

        if not tensors:
            return ()
        return tuple(tf.custom_gradient(forward)(*map(tf.convert_to_tensor, tensors)))

    def run_alltoall(
        self, tensor: Any, splits: Any, name: Any, process_set: ProcessSet
    ) -> tuple[Any, Any]:
        def communicate(name: tf.Tensor, rows: tf.Tensor, *counts: tf.Tensor) -> list[Any]:
            text, sent = _text(name, process_set), counts[0].numpy() if counts else None
            output, received = aligned_collectives.run_alltoall(
                to_array(rows), sent, text, process_set
            )
            return [f"{text} gradient", to_tensor(output), received]

        def forward(rows: tf.Tensor) -> tuple[tuple[Any, Any], Any]:
            inputs, dtypes = [_name_tensor(name), rows, *counts], [tf.string, rows.dtype, tf.int32]
            grad_name, output, received = call_eagerly(communicate, inputs, dtypes)
            output.set_shape(_with_any_rows(rows))
            received.set_shape([process_set.size()])

            def backward(grad: Any, _: object) -> Any:
                return self.run_alltoall(grad, received, grad_name, process_set)[0]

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
        gathered = self.grouped_allgather(parts, name and f"{name} slices", process_set)
        return [
            tf.IndexedSlices(values if factor == 1 else values * factor, indices, one.dense_shape)
            for one, values, indices in zip(slices, gathered[::2], gathered[1::2])
        ]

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

"""Makes every graph run Halay's calls in the order in which they were traced.

A collective blocks its thread, so ranks that chose different orders would wait for each other.
TensorFlow's own control dependencies do not cover gradient graphs, or nested functions that use
different variables. It has no hook for adding more, so this module patches the one function through
which every tf.function, tf.cond branch, loop body and gradient graph passes when it is complete.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import atomic_function

CALL_NAME = "halay_call"
_functions_that_call_halay: set[str] = set()


def _calls_halay(op: tf.Operation) -> bool:
    if op.type == "EagerPyFunc":
        return CALL_NAME in op.name
    attributes = op.node_def.attr.values() if op._is_stateful else []
    names = (function.name for one in attributes for function in (one.func, *one.list.func))
    return not _functions_that_call_halay.isdisjoint(names)


def _from_func_graph(name: str | bytes, graph: Any, *arguments: Any, **keywords: Any) -> Any:
    if calls := list(filter(_calls_halay, graph.get_operations())):
        _functions_that_call_halay.add(tf.compat.as_str(name))
        for earlier, later in zip(calls, calls[1:]):
            later._add_control_input(earlier)
        # An operation that depends on a function waits only for the function's control outputs.
        if calls[-1] not in graph.control_outputs:
            graph.control_outputs.append(calls[-1])
    return _plain_from_func_graph(name, graph, *arguments, **keywords)


_plain_from_func_graph = atomic_function.from_func_graph
atomic_function.from_func_graph = _from_func_graph

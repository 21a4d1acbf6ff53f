import numpy as np
import pytest
from common import RANK, SIZE, TOTAL
from numpy.testing import assert_array_equal as equal

import halay.numpy as hvd


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", ">f4", "i1", "i8", "u2", "u8"])
def test_each_type_in_any_layout(dtype):
    whole = np.arange(12).reshape(3, 4)
    array = (whole * (RANK + 1)).astype(dtype)
    equal(hvd.allreduce(array.T, op=hvd.Sum), whole.T * TOTAL)
    view = array[:, ::2]
    assert hvd.allreduce_(view, op=hvd.Max) is view
    equal(array[:, ::2], whole[:, ::2] * SIZE)
    equal(array[:, 1::2], whole[:, 1::2] * (RANK + 1))


def test_the_other_collectives():
    equal(hvd.allgather(np.full(RANK, RANK)), np.repeat(range(SIZE), range(SIZE)))
    equal(hvd.broadcast([RANK, 2], SIZE - 1), [SIZE - 1, 2])
    equal(hvd.alltoall(np.arange(SIZE) + 10 * RANK), RANK + 10 * np.arange(SIZE))
    equal(hvd.reducescatter(np.arange(SIZE), op=hvd.Sum), [RANK * SIZE])
    assert hvd.allreduce(RANK + 1.0) == TOTAL / SIZE
    assert hvd.allgather_object({RANK}) == [{rank} for rank in range(SIZE)]


def test_what_cannot_work_is_refused():
    with pytest.raises(ValueError, match="writeable"):
        hvd.allreduce_(np.broadcast_to(1.0, (2,)))
    with pytest.raises(ValueError, match="not supported"):
        hvd.allreduce(np.array(["text"]))

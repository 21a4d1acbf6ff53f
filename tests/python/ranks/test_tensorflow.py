import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

tf = pytest.importorskip("tensorflow")
hvd = pytest.importorskip("halay.tensorflow")

hvd.init()
RANK, SIZE = hvd.rank(), hvd.size()
LAST, TOTAL = SIZE - 1, SIZE * (SIZE + 1) // 2

eagerly_and_in_a_graph = pytest.mark.parametrize(
    "wrap", [lambda function: function, tf.function], ids=["eager", "graph"]
)


@eagerly_and_in_a_graph
@pytest.mark.parametrize("dtype", [tf.float32, tf.bfloat16, tf.int64])
def test_the_collectives(wrap, dtype):
    @wrap
    def run(own, square):
        return [
            hvd.allreduce(own[0], op=hvd.Sum, prescale_factor=2),
            *hvd.grouped_allreduce([square, square[:0]], op=hvd.Max),
            hvd.allgather(own),
            hvd.broadcast(square, LAST),
            hvd.reducescatter(square, op=hvd.Sum, compression=hvd.Compression.fp16),
            hvd.alltoall(square[:, 0]),
            *hvd.alltoall(own, [RANK + 1] + [0] * LAST),
            hvd.size_op() - hvd.rank_op(),
        ]

    results = run(*(tf.cast(tf.fill(shape, RANK + 1), dtype) for shape in ([RANK + 1], [SIZE, 2])))
    counts = np.arange(1, SIZE + 1)
    gathered, full = counts.repeat(counts), np.full((SIZE, 2), SIZE)
    expected = [2 * TOTAL, full, full[:0], gathered, full, [[TOTAL] * 2], counts]
    expected += [gathered if RANK == 0 else [], counts * (RANK == 0), SIZE - RANK]
    assert [one.dtype for one in results] == [dtype] * 8 + [tf.int32] * 2
    for result, value in zip(results, expected):
        assert tf.cast(result, tf.int32).numpy().tolist() == np.array(value).tolist()


@pytest.mark.parametrize("graph", ["none", "around the tape", "inside the tape"])
def test_the_gradients_are_horovods(graph):
    def forward(inputs):
        gathered, _ = hvd.grouped_allgather([inputs[2][: RANK + 1], tf.range(2)])
        return [
            hvd.allreduce(inputs[0], op=hvd.Sum),
            hvd.broadcast(inputs[1], 0),
            gathered * tf.range(float(TOTAL)),
            hvd.reducescatter(inputs[3]),
            hvd.alltoall(inputs[4], [1] * SIZE)[0],
        ]

    def gradients(inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            outputs = (tf.function(forward) if graph == "inside the tape" else forward)(inputs)
            loss = (RANK + 1) * sum(map(tf.reduce_sum, outputs))
        return tape.gradient(loss, inputs)

    inputs = [tf.fill([SIZE], float(index)) for index in range(5)]
    grads = (tf.function(gradients) if graph == "around the tape" else gradients)(inputs)
    mean, counts, places = TOTAL / SIZE, np.arange(1, SIZE + 1), np.arange(SIZE)
    own_rows = mean * (RANK * (RANK + 1) // 2 + places) * (places <= RANK)
    for grad, expected in zip(grads, [TOTAL, mean * (RANK == 0), own_rows, counts, counts]):
        assert_allclose(grad, expected, 1e-6)


def delayed(value, index):
    """Each rank's values become ready in its own order, through operations that have no state."""
    work = tf.linalg.expm(tf.eye(200) * value)[0, 1] if index % SIZE == RANK else 0.0
    return value + work


@pytest.mark.parametrize("tape", [None, "eager", "in a graph"])
@pytest.mark.parametrize("nesting", ["none", "function", "cond", "loop"])
def test_ranks_whose_graphs_become_ready_in_other_orders_agree(tape, nesting):
    ones = [tf.Variable(1.0) for _ in range(4)]

    def total(value, index):
        def call():
            # TensorFlow does not order nested functions that use different variables.
            return hvd.allreduce(value * ones[index], op=hvd.Sum, name="reused")

        if nesting == "cond":
            return tf.cond(value >= 0, call, lambda: value)
        if nesting == "loop":
            return tf.while_loop(lambda i, _: i < 2, lambda i, _: (i + 1, call()), (0, value))[1]
        return (tf.function(call) if nesting == "function" else call)()

    @tf.function(autograph=False)
    def forward(values):
        if not tape:
            return [total(delayed(one, i), i) for i, one in enumerate(values)]
        late = [tf.custom_gradient(lambda x, i=i: (x, lambda g: delayed(g, i))) for i in range(4)]
        return [late[i](total(one, i)) for i, one in enumerate(values)]

    def gradients(values):
        with tf.GradientTape() as recorded:
            recorded.watch(values)
            outputs = (forward if tape == "eager" else forward.python_function)(values)
        return recorded.gradient(outputs, values, values)

    run = {
        None: forward,
        "eager": gradients,
        "in a graph": tf.function(gradients, autograph=False),
    }[tape]
    assert_array_equal(run([tf.constant(float(index)) for index in range(4)]), SIZE * np.arange(4))


@eagerly_and_in_a_graph
def test_a_maximum_may_be_returned_but_not_differentiated(wrap):
    weight = tf.Variable(float(RANK))
    with tf.GradientTape(persistent=True) as tape:
        double, largest = wrap(lambda: (2 * weight, hvd.allreduce(1 * weight, op=hvd.Max)))()
    assert tape.gradient(double, weight) == 2
    with pytest.raises(tf.errors.OpError, match=r"only hvd\.Sum and hvd\.Average"):
        tape.gradient(largest, weight)


def test_a_keras_step_of_the_programs_own_may_have_jit_compile():
    import keras

    class Counter(keras.Model):
        def call(self, rows):
            return rows

        def train_step(self, rows):
            return {"total": hvd.allreduce(tf.reduce_sum(rows), op=hvd.Sum)}

    model = Counter()
    model.compile(jit_compile=True)
    assert model.fit(np.ones((1, 1)), verbose=0).history == {"total": [SIZE]}


def test_ranks_may_trace_unequally_often():
    count = tf.function(lambda rows: hvd.allreduce(tf.size(rows), op=hvd.Sum))
    assert [int(count(tf.ones(step * RANK))) for step in range(3)] == [
        step * (TOTAL - SIZE) for step in range(3)
    ]


class Net(tf.Module):
    def __init__(self, seed):
        generator = np.random.default_rng(seed)
        self.table, self.head, self.unused = (
            tf.Variable(generator.normal(size=(6, 3)).astype("float32")) for _ in range(3)
        )

    def loss(self, ranks):
        rows = tf.gather(self.table, [index for rank in ranks for index in (0, rank + 1)])
        return tf.reduce_mean(tf.square(rows @ tf.transpose(self.head)))

    def step(self, ranks, wrap_tape=lambda tape: tape):
        with tf.GradientTape() as tape:
            loss = self.loss(ranks)
        grads = wrap_tape(tape).gradient(
            loss, {one: vars(self)[one] for one in vars(self) if one[0] != "_"}
        )
        assert grads.pop("unused") is None
        for name, grad in grads.items():
            vars(self)[name].assign_sub(0.1 * tf.convert_to_tensor(grad))
        return grads["table"]


@eagerly_and_in_a_graph
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({}, 1e-6), ({"sparse_as_dense": True, "compression": hvd.Compression.fp16}, 1e-3)],
)
def test_a_tape_matches_one_process_across_a_checkpoint(wrap, options, tolerance, tmp_path):
    def step(net, is_first):
        if is_first:
            hvd.broadcast_variables(net.variables, root_rank=0)
        return net.step([RANK], lambda tape: hvd.DistributedGradientTape(tape, **options))

    ref_net, path = Net(0), str(tmp_path / "saved")
    for part in range(2):
        net, run = Net(RANK + 9 * part), wrap(step)
        if part and RANK == 0:
            tf.train.Checkpoint(net).read(path)
        for index in range(2):
            grad = run(net, index == 0)
            ref_net.step(range(SIZE))
        if RANK == 0:
            tf.train.Checkpoint(net).write(path)
    assert isinstance(grad, tf.IndexedSlices) == (not options)
    assert_allclose(net.variables, ref_net.variables, atol=tolerance)


def tape_gradient(variables, used, local=(), **options):
    with hvd.DistributedGradientTape(tf.GradientTape(), **options) as tape:
        loss = (RANK + 1) * tf.add_n(used)
    for variable in local:
        tape.register_local_source(variable)
    return tape.gradient(loss, variables)


@pytest.mark.skipif(SIZE == 1, reason="only for several ranks")
def test_a_gradient_of_only_some_ranks_is_averaged_or_in_a_graph_refused():
    shared, rare = variables = [tf.Variable(1.0), tf.Variable(1.0, name="rare")]
    used = [shared, rare] if RANK == 0 else [shared]
    assert_allclose(tape_gradient(variables, used), [TOTAL / SIZE, 1 / SIZE], 1e-6)
    in_a_graph = tf.function(lambda: tape_gradient(variables, used))
    if RANK == 0:
        in_a_graph()
    else:
        with pytest.raises(tf.errors.OpError, match=f"rank {RANK} has no gradient for rare"):
            in_a_graph()


@pytest.mark.skipif(SIZE == 1, reason="only for several ranks")
@eagerly_and_in_a_graph
def test_variables_that_differ_are_found_unless_they_are_local(wrap):
    variables = [tf.Variable(1.0), tf.Variable(float(RANK), name="own")]
    with_local = wrap(lambda: tape_gradient(variables[::-1], variables, variables[1:]))
    for _ in range(16):
        assert_allclose(with_local(), [(RANK + 1) / SIZE, TOTAL / SIZE], 1e-6)
    step = wrap(lambda: tape_gradient(variables[::-1], variables))
    with pytest.raises((hvd.HorovodInternalError, tf.errors.OpError), match="first in own"):
        [step() for _ in range(16)]


@eagerly_and_in_a_graph
def test_ranks_that_have_joined_give_zeros(wrap):
    weight = tf.Variable(1.0)
    step = wrap(lambda: tape_gradient(weight, [weight], op=hvd.Sum))
    sums = [float(step()) for _ in range(RANK + 1)]
    assert sums == [sum(range(index + 1, SIZE + 1)) for index in range(RANK + 1)]
    assert wrap(hvd.join)() == LAST


@pytest.mark.skipif(SIZE == 1, reason="only for several ranks")
def test_a_rank_outside_the_process_set_keeps_its_gradient():
    others, weight = hvd.add_process_set(range(1, SIZE)), tf.Variable(1.0)
    grad = tf.function(lambda: tape_gradient(weight, [weight], process_set=others))()
    assert grad == ((TOTAL - 1) / LAST if RANK else 1)
    hvd.remove_process_set(others)


def test_tensors_pass_without_a_copy(monkeypatch):
    from halay._aligned import aligned_collectives

    seen, run = [], aligned_collectives.run

    def spy(options, inputs, *arguments):
        outputs = run(options, inputs, *arguments)
        seen.extend(one.ctypes.data for one in (*inputs, *outputs))
        return outputs

    monkeypatch.setattr(aligned_collectives, "run", spy)
    with tf.device("CPU:0"):
        own = tf.ones(1000)
        mean = tf.function(hvd.allreduce)(own)
    assert seen == [np.from_dlpack(one).ctypes.data for one in (own, mean)]


def test_what_cannot_work_is_refused():
    with tf.Graph().as_default(), pytest.raises(NotImplementedError, match="TensorFlow 1"):
        hvd.allreduce(tf.ones(1))
    with pytest.raises(NotImplementedError, match="TensorFlow 1"):
        hvd.DistributedOptimizer(tf.compat.v1.train.AdamOptimizer())
    with pytest.raises(ValueError, match="XLA cannot compile"):
        tf.function(hvd.allreduce, jit_compile=True)(tf.ones(1))
    with pytest.raises(ValueError, match="only when traced"):
        tf.function(lambda: hvd.broadcast_object(1))()
    with pytest.raises(ValueError, match="string is not supported"):
        hvd.allgather(["text"])
    assert hvd.allgather_object(RANK) == list(range(SIZE))

"""These run on JAX's default device, which must be a GPU if TEST_DEVICE is cuda."""

import os
import pickle

import pytest

jax = pytest.importorskip("jax")
jnp, np = jax.numpy, pytest.importorskip("numpy")
hvd = pytest.importorskip("halay.jax")
assert_allclose = np.testing.assert_allclose

hvd.init()
RANK, SIZE = hvd.rank(), hvd.size()
LAST, TOTAL = SIZE - 1, SIZE * (SIZE + 1) // 2

pytestmark = pytest.mark.skipif(
    os.environ.get("TEST_DEVICE") == "cuda" and jax.default_backend() != "gpu",
    reason="this JAX has no support for CUDA",
)
needs_peers = pytest.mark.skipif(SIZE == 1, reason="only for several ranks")


@pytest.fixture(params=["eager", "jit", "jit through the host"])
def wrap(request, monkeypatch):
    """The last is the path that a GPU takes."""
    if "host" in request.param:
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    devices = jax.local_devices()
    with (
        jax.default_device(devices[hvd.local_rank() % len(devices)]),
        jax.default_matmul_precision("highest"),
    ):
        yield jax.jit if "jit" in request.param else lambda function: function


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32"])
def test_the_collectives_take_pytrees(wrap, dtype):
    @wrap
    def run(tree):
        return [
            hvd.allreduce(tree, op=hvd.Sum),
            hvd.allgather(tree),
            hvd.broadcast(tree, LAST),
            hvd.reducescatter(tree, op=hvd.Max),
            hvd.alltoall(tree),
        ]

    own, counts = jnp.full((SIZE, 2), RANK + 1, dtype), np.arange(1, SIZE + 1)
    expected = [[TOTAL] * SIZE, counts.repeat(SIZE), [SIZE] * SIZE, [SIZE], counts]
    for result, column in zip(run({"a": own, "b": (own, None, own[:, :0])}), expected):
        assert result["a"].dtype == dtype
        assert result["a"].tolist() == result["b"][0].tolist() == [[one] * 2 for one in column]
        assert result["b"][2].shape == (len(column), 0)
    assert (own == RANK + 1).all()


def test_a_constant_is_sent_at_every_call(wrap):
    constant = np.int32(1)
    count = wrap(lambda rows: hvd.allreduce(constant, op=hvd.Sum) + len(rows))
    # Only some ranks trace again.
    assert [count(jnp.ones(step * RANK)) for step in range(3)] == [
        SIZE,
        SIZE + RANK,
        SIZE + 2 * RANK,
    ]


def test_independent_collectives_keep_their_order(wrap):
    def late(value, index):
        matrix = jnp.eye(300) * value
        return value + (matrix @ matrix)[0, 1] if index % SIZE == RANK else value

    run = wrap(lambda values: [hvd.allreduce(late(one, i)) for i, one in enumerate(values)])
    assert run([float(index) for index in range(6)]) == list(range(6))


def test_averaged_gradients_through_collectives_are_those_of_the_mean_loss(wrap):
    scales = jnp.arange(1.0, SIZE + 1)

    def loss(weight):
        own = weight * scales[RANK]
        gathered, _ = hvd.allgather((own, jnp.arange(2)))
        parts = hvd.allreduce(own), gathered, hvd.broadcast(own, LAST), hvd.reducescatter(own)
        return scales[RANK] * sum(jnp.sin(one).sum() for one in (*parts, hvd.alltoall(own)))

    def mean_loss(weight):
        rows = scales[:, None] * weight
        shared = sum(jnp.sin(one).sum() for one in (rows.mean(0), rows, rows[LAST]))
        return (scales * (shared + jnp.sin(rows.mean(0)) + jnp.sin(rows).sum(0))).mean()

    grad = hvd.allreduce(wrap(jax.grad(loss))(scales / 7))
    assert_allclose(grad, jax.grad(mean_loss)(scales / 7), 1e-5)
    with pytest.raises(NotImplementedError, match=r"only hvd\.Sum and hvd\.Average"):
        jax.grad(lambda value: hvd.allreduce(value, op=hvd.Max))(1.0)


def initial_params(seed):
    generator = np.random.default_rng(seed)
    return {name: jnp.asarray(generator.normal(size=(3, 3))) for name in ("in", "out")}


def make_step(optimizer, ranks):
    rows = np.concatenate([np.random.default_rng(rank).normal(size=(4, 3)) for rank in ranks])

    def step(params, state):
        grads = jax.grad(lambda own: jnp.square(jnp.tanh(rows @ own["in"]) @ own["out"]).mean())
        updates, state = optimizer.update(grads(params), state, params)
        return jax.tree.map(jnp.add, params, updates), state

    return step


def test_optax_matches_one_process_across_a_save(wrap):
    optax = pytest.importorskip("optax")
    plain = optax.chain(optax.clip_by_global_norm(0.5), optax.lamb(0.05, weight_decay=0.1))
    optimizer = optax.chain(hvd.average_gradients(), plain)
    step, ref_step = wrap(make_step(optimizer, [RANK])), jax.jit(make_step(plain, range(SIZE)))
    reference, saved = (initial_params(0), plain.init(initial_params(0))), None
    for _ in range(2):
        params = initial_params(RANK)
        own = pickle.loads(saved) if saved and RANK == 0 else (params, optimizer.init(params))
        own = hvd.broadcast_parameters(own)
        for _ in range(9):
            own, reference = step(*own), ref_step(*reference)
        saved = pickle.dumps(own)
    assert_allclose(jax.tree.leaves(own[0]), jax.tree.leaves(reference[0]), atol=1e-5)


def test_an_overflow_on_one_rank_makes_all_skip(wrap):
    optax = pytest.importorskip("optax")
    optimizer = optax.chain(hvd.average_gradients(), optax.apply_if_finite(optax.sgd(1.0), 9))
    run = wrap(
        lambda grad: (hvd.all_finite([grad]), optimizer.update(grad, optimizer.init(grad))[0])
    )
    assert run(jnp.float32(np.inf if RANK == LAST else 1)) == (False, 0)
    assert run(jnp.float32(RANK + 1)) == (True, -TOTAL / SIZE)


def test_random_keys_are_broadcast():
    key = hvd.broadcast_parameters({"key": jax.random.key(RANK)}, LAST)["key"]
    assert key == jax.random.key(LAST)


def test_integers_that_jax_would_wrap_around_are_refused():
    assert hvd.broadcast_parameters(np.array(5 + RANK)) == 5
    with pytest.raises(ValueError, match="do not fit JAX's int32"):
        hvd.broadcast_parameters({"tokens": np.array(5_000_000_000)})


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only for CPUs")
def test_arrays_pass_without_a_copy(monkeypatch):
    from halay.numpy import NumpyAdapter

    seen, describe = set(), NumpyAdapter.describe
    monkeypatch.setattr(
        NumpyAdapter, "describe", lambda _, one: seen.add(one.ctypes.data) or describe(_, one)
    )
    for average in hvd.allreduce, jax.jit(hvd.allreduce, donate_argnums=0):
        own = jnp.arange(1000.0)
        seen.clear()
        addresses = {own.unsafe_buffer_pointer(), average(own).unsafe_buffer_pointer()}
        assert seen == addresses


def test_ranks_that_have_joined_give_zeros(wrap):
    count = wrap(lambda value: hvd.allreduce(value, op=hvd.Sum))
    counts = [count(1) for _ in range(RANK + 1)]
    assert hvd.join() == LAST
    assert counts == [SIZE - index for index in range(RANK + 1)]
    with pytest.raises(ValueError, match="under jit, join would run only once"):
        jax.jit(lambda: hvd.join())()


@needs_peers
def test_rows_may_differ_only_outside_jit():
    own = jnp.ones(1 if RANK else 2)
    assert len(hvd.allgather(own)) == SIZE + 1
    with pytest.raises(Exception, match="under jit all ranks must give the same number of rows"):
        jax.block_until_ready(jax.jit(hvd.allgather)(own))
    assert hvd.allreduce(1, op=hvd.Sum) == SIZE


@needs_peers
@pytest.mark.parametrize("good_steps", [0, 3])
def test_parameters_that_differ_are_found_beside_an_equal_model_of_the_same_tree(good_steps):
    pytest.importorskip("optax")
    equal = {f"same {good_steps}": jnp.ones(2), "last": jnp.zeros(2)}
    unequal = equal | {"last": jnp.full(2, float(RANK))}
    step = jax.jit(lambda own: hvd.average_gradients().update(own, (), own))
    models = [equal, equal] * good_steps + [unequal, equal] * (17 * 17 if good_steps else 1)
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"rank 1 differ .* first in \['last'\]"):
        [jax.block_until_ready(step(one)) for one in models]


@needs_peers
def test_each_optimizer_starts_with_a_full_check():
    pytest.importorskip("optax")
    first, equal, unequal = hvd.average_gradients(), [jnp.ones(2)], [jnp.full(2, float(RANK))]
    for _ in range(5):
        first.update(equal, (), equal)
    with pytest.raises(hvd.HorovodInternalError, match="rank 1 differ"):
        hvd.average_gradients().update(unequal, (), unequal)


def test_trees_with_other_keys_have_other_names(monkeypatch):
    names = set()
    monkeypatch.setattr(hvd._collectives, "run", lambda _, own, name, *__: names.add(name) or own)
    for tree in {"loss": 1.0}, {"loss": 2.0}, {"accuracy": 1.0}:
        hvd.allreduce(tree)
    assert len(names) == 2

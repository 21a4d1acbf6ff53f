"""These run on the back end that KERAS_BACKEND names."""

import os

import numpy as np
import pytest
from numpy.testing import assert_allclose

from halay._core import world

keras = pytest.importorskip("keras")
hvd = pytest.importorskip("halay.keras")

hvd.init()
RANK, SIZE, BACKEND = hvd.rank(), hvd.size(), keras.backend.backend()
LAST, TOTAL = SIZE - 1, SIZE * (SIZE + 1) // 2

# Each fit on TensorFlow or JAX compiles for a second or so.
thorough_if_compiled = (lambda test: test) if BACKEND == "torch" else pytest.mark.thorough


def only_on(*backends):
    return pytest.mark.skipif(BACKEND not in backends, reason=f"only for {backends}")


@pytest.fixture(autouse=True)
def float32_afterwards():
    yield
    keras.config.set_dtype_policy("float32")


def compiled(optimizer, seed=0, **options):
    keras.utils.set_random_seed(seed)
    model = keras.Sequential(
        [keras.Input((3,)), keras.layers.Dense(4, "tanh"), keras.layers.Dense(1)]
    )
    model.compile(optimizer, "mse", **options)
    return model


def fit(model, ranks, callbacks=(), factor=1, **options):
    """Two batches an epoch, each with four rows from each of `ranks`."""
    rows = np.stack(
        [np.random.default_rng(rank).normal(size=(2, 4, 3)) for rank in ranks], 1
    ).reshape(-1, 3)
    targets = rows[:, :1] * factor
    return model.fit(
        rows,
        targets,
        4 * len(ranks),
        callbacks=list(callbacks),
        shuffle=False,
        verbose=0,
        **options,
    ).history


def same_weights(model, ref_model, tolerance=1e-5):
    for ours, theirs in zip(model.get_weights(), ref_model.get_weights()):
        assert_allclose(ours, theirs, atol=tolerance)


# Keras's default on TensorFlow is to use XLA on GPUs, and not on CPUs.
@pytest.mark.parametrize("jit_compile", ["auto", pytest.param(True, marks=only_on("tensorflow"))])
def test_a_fit_matches_one_process_also_after_a_reload(jit_compile, tmp_path):
    optimizer = hvd.DistributedOptimizer(keras.optimizers.Adam(0.01, global_clipnorm=0.5))
    model = compiled(optimizer, RANK, jit_compile=jit_compile)
    ref_model = compiled(keras.optimizers.Adam(0.01, global_clipnorm=0.5))
    callbacks = [
        hvd.callbacks.BroadcastGlobalVariablesCallback(0, device="/cpu:0"),
        hvd.callbacks.MetricAverageCallback(device="/cpu:0"),
    ]
    assert_allclose(
        fit(model, [RANK], callbacks, epochs=2)["loss"],
        fit(ref_model, range(SIZE), epochs=2)["loss"],
        1e-5,
    )
    path = tmp_path / f"model{RANK}.keras"
    model.save(path)
    assert type(keras.saving.load_model(path).optimizer) is type(ref_model.optimizer)
    model = hvd.load_model(path)
    fit(model, [RANK])
    fit(ref_model, range(SIZE))
    same_weights(model, ref_model)


@only_on("tensorflow")
def test_with_jit_compile_xla_compiles_the_passes():
    from tensorflow.python.eager import context

    model = compiled(hvd.DistributedOptimizer(keras.optimizers.SGD()), jit_compile=True)
    with context.collect_graphs() as graphs:
        fit(model, [RANK])
    ops = {node.op for graph in graphs for node in graph.node}
    assert model.jit_compile
    assert "EagerPyFunc" in ops
    assert "_XlaRun" in ops
    assert "MatMul" not in ops


@thorough_if_compiled
def test_an_embedding_matches_one_process():
    models = []
    for ranks, wrap in ([RANK], hvd.DistributedOptimizer), (range(SIZE), lambda plain: plain):
        keras.utils.set_random_seed(0)
        models.append(keras.Sequential([keras.Input((2,)), keras.layers.Embedding(6, 3)]))
        models[-1].compile(wrap(keras.optimizers.Adam(0.1)), "mse")
        ids = np.array([[0, rank + 1] for rank in ranks])
        models[-1].fit(ids, np.ones((len(ids), 2, 3)), epochs=3, shuffle=False, verbose=0)
    same_weights(*models)


def test_an_optimizer_that_is_wrapped_after_a_fit_averages_from_then_on():
    model, ref_model = compiled("sgd"), compiled("sgd")
    fit(model, [0])
    fit(ref_model, [0])
    hvd.DistributedOptimizer(model.optimizer)
    fit(model, [RANK])
    fit(ref_model, range(SIZE))
    same_weights(model, ref_model)


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"run_eagerly": True}, marks=pytest.mark.thorough),
        pytest.param({"steps_per_execution": 2}, marks=only_on("tensorflow")),
    ],
    ids=str,
)
def test_a_model_that_fit_builds_starts_from_the_roots_weights(options):
    models, broadcast = [], hvd.callbacks.BroadcastGlobalVariablesCallback(0)
    callbacks = [broadcast, hvd.callbacks.LearningRateScheduleCallback(0.1, 1)]
    # The second model shows that the callback can be used again.
    for seed, ranks in (RANK, [RANK]), (RANK, [RANK]), (0, range(SIZE)):
        initializer = keras.initializers.RandomNormal(seed=seed)
        models.append(keras.Sequential([keras.layers.Dense(1, kernel_initializer=initializer)]))
        models[-1].compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1)), "mse", **options)
        fit(models[-1], ranks, callbacks if ranks == [RANK] else [])
    same_weights(models[0], models[2])
    same_weights(models[1], models[2])


@pytest.mark.skipif(SIZE == 1, reason="only for several ranks")
def test_a_broadcast_to_an_optimizer_that_does_not_average_is_refused():
    with pytest.raises(ValueError, match="ranks would train apart"):
        fit(compiled("sgd"), [RANK], [hvd.callbacks.BroadcastGlobalVariablesCallback(0)])


def test_rank_0_saves_the_best_model(tmp_path):
    model, seen = compiled(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1))), []
    best = hvd.callbacks.BestModelCheckpoint("score", mode="max")
    with pytest.raises(ValueError, match="needs a filepath"):
        fit(model, [RANK], [best])

    def score(epoch, logs):
        seen.append(model.get_weights())
        logs["score"] = [1, 3, 2][epoch]

    best.filepath = tmp_path / f"best{RANK}.keras"
    fit(model, [RANK], [keras.callbacks.LambdaCallback(on_epoch_end=score), best], epochs=3)
    assert len(list(tmp_path.glob(f"best{RANK}.*"))) == (RANK == 0)
    if RANK == 0:
        assert_allclose(hvd.load_model(best.filepath).get_weights()[0], seen[1][0])


def test_accumulation_sums():
    model = compiled(
        hvd.DistributedOptimizer(keras.optimizers.SGD(0.1), backward_passes_per_step=2)
    )
    ref_model = compiled(keras.optimizers.SGD(0.2, gradient_accumulation_steps=2))
    fit(model, [RANK])
    fit(ref_model, range(SIZE))
    same_weights(model, ref_model)


def reloaded(model, tmp_path, load=hvd.load_model):
    path = tmp_path / f"model{RANK}.keras"
    model.save(path)
    return load(path)


@thorough_if_compiled
@pytest.mark.parametrize(
    ("own_passes", "options", "factor"),
    [
        (None, {"backward_passes_per_step": 3}, 3),
        (None, {"backward_passes_per_step": 3, "average_aggregated_gradients": True}, 1),
        (3, {}, 1),
        (3, {"op": hvd.Sum}, SIZE),
    ],
    ids=["summed passes", "averaged passes", "Keras's passes", "summed ranks"],
)
def test_sums_and_averages_survive_reloads_between_updates(own_passes, options, factor, tmp_path):
    plain = keras.optimizers.SGD(0.02, gradient_accumulation_steps=own_passes)
    model = compiled(hvd.DistributedOptimizer(plain, **options))
    ref_model = compiled(keras.optimizers.SGD(0.02 * factor, gradient_accumulation_steps=3))
    for _ in range(2):
        fit(model, [RANK])
        model = reloaded(model, tmp_path)
    fit(model, [RANK])
    fit(ref_model, range(SIZE), epochs=3)
    same_weights(model, ref_model)


@thorough_if_compiled
def test_an_optimizer_that_keras_loaded_can_be_wrapped_for_the_same_passes_only(tmp_path):
    model = compiled(hvd.DistributedOptimizer(keras.optimizers.SGD(), backward_passes_per_step=2))
    fit(model, [RANK])
    loaded = reloaded(model, tmp_path, keras.saving.load_model)
    with pytest.raises(ValueError, match="give only one"):
        hvd.DistributedOptimizer(loaded.optimizer, backward_passes_per_step=3)
    hvd.DistributedOptimizer(loaded.optimizer, backward_passes_per_step=2)
    fit(model, [RANK])
    fit(loaded, [RANK])
    same_weights(loaded, model)


@thorough_if_compiled
@pytest.mark.parametrize("is_registered", [True, False])
def test_a_programs_own_optimizer_is_saved_as_its_own_class(is_registered, tmp_path):
    class Descent(keras.optimizers.SGD):
        pass

    if is_registered:
        keras.saving.register_keras_serializable("tests", "descent")(Descent)
    known = {} if is_registered else {"Descent": Descent}
    model = compiled(hvd.DistributedOptimizer(Descent()))
    fit(model, [RANK])
    plain = reloaded(model, tmp_path, lambda path: keras.saving.load_model(path, known))
    assert type(plain.optimizer) is Descent
    resumed = reloaded(model, tmp_path, lambda path: hvd.load_model(path, custom_objects=known))
    fit(model, [RANK])
    fit(resumed, [RANK])
    same_weights(resumed, model)


@pytest.mark.parametrize(
    "order",
    [
        "policy first",
        *(
            pytest.param(order, marks=[] if BACKEND == "torch" else pytest.mark.thorough)
            for order in ("policy last", "scale inside", "scale outside")
        ),
    ],
)
def test_an_overflow_on_one_rank_makes_all_skip(order):
    scaled = keras.optimizers.LossScaleOptimizer
    if order == "policy first":
        keras.config.set_dtype_policy("mixed_float16")
    optimizer = keras.optimizers.SGD(0.1)
    optimizer = hvd.DistributedOptimizer(scaled(optimizer) if "inside" in order else optimizer)
    keras.config.set_dtype_policy("mixed_float16")
    model = compiled(scaled(optimizer) if "outside" in order else optimizer)
    ref_model = compiled(keras.optimizers.SGD(0.1))
    fit(model, [RANK], factor=np.inf if RANK == LAST else 0)
    same_weights(model, ref_model, 0)
    assert float(model.optimizer.dynamic_scale) == model.optimizer.initial_scale / 4
    ref_model.optimizer.initial_scale = 64.0
    model.optimizer.dynamic_scale.assign(64)
    fit(model, [RANK])
    fit(ref_model, range(SIZE))
    same_weights(model, ref_model, 2e-3)


@only_on("torch")
@pytest.mark.parametrize("scales_loss", [False, True])
def test_a_programs_own_loop_in_float16_may_scale_its_loss_or_not(scales_loss):
    keras.config.set_dtype_policy("mixed_float16")
    weight = keras.Variable([1.0, 1.0])
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.5))
    loss = (RANK + 1) * weight.value.sum()
    (optimizer.scale_loss(loss) if scales_loss else loss).backward()
    optimizer.apply([weight.value.grad], [weight])
    assert_allclose(weight.numpy(), 1 - 0.5 * TOTAL / SIZE, atol=1e-6)


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize("passes", [1, 2])
def test_a_variable_that_its_gradient_overwrites_takes_the_maximum(passes):
    largest, weight, from_one_rank, unused = variables = [
        keras.Variable([5.0, 5]) for _ in range(4)
    ]
    for variable in largest, from_one_rank, unused:
        variable.overwrite_with_gradient = True
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), backward_passes_per_step=passes)
    # Keras's own maximum over the passes starts from zero.
    value = -3.0 if passes == 1 else 3.0
    rare = keras.ops.full((2,), value) if RANK == LAST else None
    for _ in range(passes):
        grads = [
            keras.ops.array([RANK + 1.0, 9 - RANK]),
            keras.ops.full((2,), RANK + 1.0),
            rare,
            None,
        ]
        optimizer.apply(grads, variables)
    assert largest.numpy().tolist() == [SIZE, 9]
    assert_allclose(weight.numpy(), 5 - passes * TOTAL / SIZE, atol=1e-6)
    assert from_one_rank.numpy().tolist() == [value] * 2
    assert unused.numpy().tolist() == [5, 5]


@pytest.mark.skipif(SIZE == 1, reason="only for several ranks")
@pytest.mark.parametrize(("seed", "lr"), [(RANK, 0.1), (0, 0.1 + RANK)], ids=["weights", "rates"])
def test_ranks_that_differ_are_stopped(seed, lr):
    model = compiled(hvd.DistributedOptimizer(keras.optimizers.SGD(lr)), seed)
    # TensorFlow and JAX wrap an error from inside a compiled step in a type of their own.
    error = hvd.HorovodInternalError if BACKEND == "torch" else Exception
    with pytest.raises(error, match=r"rank 1 differ .* \S+/kernel\. Broadcast"):
        fit(model, [RANK])


@thorough_if_compiled
def test_a_local_variable_may_differ():
    model = compiled(hvd.DistributedOptimizer(keras.optimizers.SGD()), RANK)
    local = [model.layers[0].kernel]
    fit(model, [RANK], [hvd.callbacks.BroadcastGlobalVariablesCallback(0, local_variables=local)])
    assert len(set(hvd.allgather(local[0][0, 0]))) == SIZE


def current_rate(model):
    getattr(model, "state_sync", lambda: None)()
    return float(model.optimizer.learning_rate)


def rates_and_model(**options):
    model = compiled(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1, momentum=0.5)))
    seen = []
    callbacks = [
        hvd.callbacks.LearningRateScheduleCallback(0.1, lambda epoch: 1 / epoch, 2, 3),
        hvd.callbacks.LearningRateWarmupCallback(0.1, warmup_epochs=2),
        hvd.callbacks.LearningRateScheduleCallback(
            0.1, 0.25, 4, staircase=False, momentum_correction=False
        ),
        keras.callbacks.LambdaCallback(
            on_train_batch_begin=lambda *_, **__: seen.append(current_rate(model))
        ),
    ]
    history = fit(model, [RANK], callbacks, epochs=5, **options)
    assert history["lr"][-1] == seen[-1]
    assert model.optimizer.momentum == 0.5
    return seen, model


def test_the_warm_up_and_schedules_set_the_rate_and_correct_the_momentum():
    rates, model = rates_and_model()
    warm_up = [0.1 * (1 + (SIZE - 1) * batch / 4) / SIZE for batch in range(1, 5)]
    assert_allclose(rates, [*warm_up, *[0.05] * 4, 0.1, 0.05], 1e-6)
    assert_allclose(rates_and_model(initial_epoch=3)[0], rates[6:])
    # The last two batches have a schedule without the correction.
    momenta = [0.5, *np.divide(rates[1:8], rates[:7]) / 2, 0.5, 0.5]
    ref_model = compiled(keras.optimizers.SGD(momentum=0.5), run_eagerly=True)
    settings = zip(rates, momenta)

    def set_both(*_, **__):
        current_rate(ref_model)
        ref_model.optimizer.learning_rate, ref_model.optimizer.momentum = next(settings)

    callback = keras.callbacks.LambdaCallback(on_train_batch_begin=set_both)
    fit(ref_model, range(SIZE), [callback], epochs=5)
    same_weights(model, ref_model)


@thorough_if_compiled
def test_a_warm_up_scales_a_schedule_over_the_same_epochs():
    model, seen = compiled("sgd"), []
    callbacks = [
        hvd.callbacks.LearningRateWarmupCallback(0.1, warmup_epochs=2),
        hvd.callbacks.LearningRateScheduleCallback(0.1, 0.5),
        keras.callbacks.LambdaCallback(
            on_train_batch_begin=lambda *_, **__: seen.append(current_rate(model))
        ),
    ]
    fit(model, [RANK], callbacks, epochs=2)
    warm_up = [0.1 * (1 + (SIZE - 1) * batch / 4) / SIZE for batch in range(1, 5)]
    assert_allclose(seen, np.multiply(warm_up, [1, 1, 0.5, 0.5]), 1e-6)


@only_on("jax")
def test_rate_callbacks_refuse_batches_that_run_as_one_scan():
    model = compiled("sgd", steps_per_execution=2)
    with pytest.raises(ValueError, match="need steps_per_execution=1"):
        fit(model, [RANK], [hvd.callbacks.LearningRateWarmupCallback(0.1)])


@only_on("torch", "tensorflow")
@pytest.mark.parametrize("steps_per_execution", [2, 3])
def test_batches_that_run_as_a_group_each_get_their_rate(steps_per_execution):
    models = []
    for steps in steps_per_execution, 1:
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.1, momentum=0.5))
        models.append(compiled(optimizer, steps_per_execution=steps))
        callbacks = [
            hvd.callbacks.LearningRateWarmupCallback(0.1, warmup_epochs=1),
            hvd.callbacks.LearningRateScheduleCallback(0.1, 0.25, 1, staircase=False),
        ]
        assert_allclose(fit(models[-1], [RANK], callbacks, epochs=2)["lr"], [0.1, 0.05], 1e-6)
    same_weights(*models)


@thorough_if_compiled
def test_a_rate_that_a_callback_would_overwrite_is_refused():
    def fit_with_a_drop_in(drop_epoch):
        callbacks = [
            hvd.callbacks.LearningRateWarmupCallback(0.1, warmup_epochs=2),
            keras.callbacks.LearningRateScheduler(
                lambda epoch: 0.1 if epoch < drop_epoch else 0.01
            ),
        ]
        return fit(compiled("sgd"), [RANK], callbacks, epochs=3)

    assert_allclose(fit_with_a_drop_in(2)["lr"], [0.05 * (1 + SIZE) / SIZE, 0.1, 0.01], 1e-6)
    with pytest.raises(ValueError, match=r"set to 0\.01, but in epoch 1 LearningRateWarmup"):
        fit_with_a_drop_in(1)


@only_on("torch")
@pytest.mark.skipif(os.environ.get("TEST_DEVICE") != "cuda", reason="only for TEST_DEVICE=cuda")
def test_a_schedule_that_starts_before_any_gradient_does_not_tie_the_rank_to_the_cpu():
    hvd.shutdown()
    hvd.init()
    _, model = rates_and_model()
    assert world.current_context().gpu == model.weights[0].value.device.index


def test_a_multipliers_exception_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        fit(
            compiled("sgd"),
            [RANK],
            [hvd.callbacks.LearningRateScheduleCallback(0.1, lambda e: 1 / e)],
        )


def test_gradients_need_variables():
    with pytest.raises(ValueError, match="1 gradients for 0 variables"):
        hvd.DistributedOptimizer(keras.optimizers.SGD()).apply([keras.ops.ones(2)])


def test_collectives_of_values():
    assert hvd.allreduce(RANK + 1.0) == TOTAL / SIZE
    assert hvd.broadcast(RANK, LAST) == LAST
    assert hvd.allgather(keras.ops.array([RANK])).tolist() == list(range(SIZE))

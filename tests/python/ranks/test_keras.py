import numpy as np
import pytest
from common import DEVICE, RANK, SIZE, TOTAL, needs_gpu
from numpy.testing import assert_allclose

from halay._core import world

keras = pytest.importorskip("keras")
hvd = pytest.importorskip("halay.keras")


def compiled(optimizer, seed=0):
    keras.utils.set_random_seed(seed)
    model = keras.Sequential(
        [keras.Input((3,)), keras.layers.Dense(4, "tanh"), keras.layers.Dense(1)]
    )
    model.compile(optimizer, "mse")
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


def same_weights(model, ref_model):
    for ours, theirs in zip(model.get_weights(), ref_model.get_weights()):
        assert_allclose(ours, theirs, atol=1e-5)


def test_a_fit_matches_one_process_also_after_a_reload(tmp_path):
    model = compiled(
        hvd.DistributedOptimizer(keras.optimizers.Adam(0.01, global_clipnorm=0.5)), RANK
    )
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


def test_accumulation_sums():
    model = compiled(
        hvd.DistributedOptimizer(keras.optimizers.SGD(0.1), backward_passes_per_step=2)
    )
    ref_model = compiled(keras.optimizers.SGD(0.2, gradient_accumulation_steps=2))
    fit(model, [RANK])
    fit(ref_model, range(SIZE))
    same_weights(model, ref_model)


def test_an_overflow_on_one_rank_makes_all_skip():
    keras.config.set_dtype_policy("mixed_float16")
    try:
        model, untouched = (
            compiled(hvd.DistributedOptimizer(keras.optimizers.SGD())),
            compiled("sgd"),
        )
        fit(model, [RANK], factor=np.inf if RANK else 0)
    finally:
        keras.config.set_dtype_policy("float32")
    same_weights(model, untouched)


def rates_and_momenta(**options):
    model = compiled(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1, momentum=0.5)))
    seen = []
    callbacks = [
        hvd.callbacks.LearningRateScheduleCallback(0.1, lambda epoch: 1 / epoch, 2, 3),
        hvd.callbacks.LearningRateWarmupCallback(0.1, warmup_epochs=2),
        hvd.callbacks.LearningRateScheduleCallback(
            0.1, 0.25, 4, staircase=False, momentum_correction=False
        ),
        keras.callbacks.LambdaCallback(
            on_train_batch_begin=lambda *_, **__: seen.append(
                (float(model.optimizer.learning_rate), model.optimizer.momentum)
            )
        ),
    ]
    history = fit(model, [RANK], callbacks, epochs=5, **options)
    assert history["lr"][-1] == seen[-1][0]
    assert model.optimizer.momentum == 0.5
    return np.array(seen).T


def test_the_warm_up_and_schedules_set_the_rate_and_correct_the_momentum():
    rates, momenta = rates_and_momenta()
    warm_up = [0.1 * (1 + (SIZE - 1) * batch / 4) / SIZE for batch in range(1, 5)]
    assert_allclose(rates, [*warm_up, *[0.05] * 4, 0.1, 0.05], 1e-6)
    assert_allclose(momenta[1:8], 0.5 * rates[1:8] / rates[:7], 1e-6)
    assert_allclose(momenta[8:], 0.5)
    assert_allclose(rates_and_momenta(initial_epoch=3)[0], rates[6:])


def test_a_warm_up_scales_a_schedule_over_the_same_epochs():
    model, seen = compiled("sgd"), []
    callbacks = [
        hvd.callbacks.LearningRateWarmupCallback(0.1, warmup_epochs=2),
        hvd.callbacks.LearningRateScheduleCallback(0.1, 0.5),
        keras.callbacks.LambdaCallback(
            on_train_batch_begin=lambda *_, **__: seen.append(float(model.optimizer.learning_rate))
        ),
    ]
    fit(model, [RANK], callbacks, epochs=2)
    warm_up = [0.1 * (1 + (SIZE - 1) * batch / 4) / SIZE for batch in range(1, 5)]
    assert_allclose(seen, np.multiply(warm_up, [1, 1, 0.5, 0.5]), 1e-6)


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


@needs_gpu
def test_a_schedule_that_starts_before_any_gradient_does_not_tie_the_rank_to_the_cpu():
    hvd.shutdown()
    hvd.init()
    rates_and_momenta()
    assert world.current_context().gpu == DEVICE.index


def test_a_multipliers_exception_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        fit(
            compiled("sgd"),
            [RANK],
            [hvd.callbacks.LearningRateScheduleCallback(0.1, lambda e: 1 / e)],
        )


def test_collectives_of_values():
    assert hvd.allreduce(RANK + 1.0) == TOTAL / SIZE
    assert hvd.broadcast(RANK, 1) == 1
    assert hvd.allgather(keras.ops.array([RANK])).tolist() == list(range(SIZE))

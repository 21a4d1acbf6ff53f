"""What large-batch BERT needs: name patterns, presets, float32 sums, schedules and the outfeed."""

import math

import pytest
import torch
from common import (
    DEVICE,
    RANK,
    SIZE,
    close,
    full,
    global_loss,
    local_loss,
    network,
    parameter,
    same_weights,
    train,
)
from either_optimizer import MEAN, backward, is_all

import halay.torch as hvd


def first_lamb_step(param, decays, adapts):
    """Returns the trust ratio and the new weights, with lr and weight_decay 0.1."""
    direction = param.grad / (param.grad.abs() + 1e-6) + 0.1 * decays * param
    ratio = param.norm() / direction.norm() if adapts else torch.ones((), device=DEVICE)
    return ratio.item(), param - 0.1 * ratio * direction


def test_patterns_decide_the_decay_and_the_trust_ratio_that_the_outfeed_shows():
    model, ref_model = network(), network()
    optimizer = hvd.optim.from_preset(
        "optax/lamb",
        model.named_parameters(),
        lr=0.1,
        weight_decay=0.1,
        no_decay="bias",
        no_adapt=["^5", "0.bias"],
    )
    feed = optimizer.add_outfeed() if RANK == 0 else None
    train(model, optimizer, local_loss, [0])
    global_loss(ref_model, 0).backward()
    expected = {}
    for (name, param), new in zip(ref_model.named_parameters(), model.parameters()):
        ratio, weights = first_lamb_step(
            param, "bias" not in name, name[0] != "5" and name != "0.bias"
        )
        close(new, weights, 1e-3)
        values = param.grad.norm().item(), param.norm().item(), ratio, 0.0
        keys = "grad_norm", "weight_norm", "trust_ratio", "non_finite"
        expected |= {f"{name}_{key}": value for key, value in zip(keys, values)}
    if feed:
        close(feed.dequeue(), [expected], 1e-4)
        assert feed.dequeue() == []


def test_patterns_need_names():
    with pytest.raises(ValueError, match="named_parameters"):
        hvd.optim.AdamW(network().parameters(), no_decay=["bias"])
    with pytest.raises(ValueError, match="if case were ignored"):
        hvd.optim.AdamW(network().named_parameters(), no_decay=["Bias"])


def test_a_preset_has_its_librarys_defaults_formula_and_patterns():
    named = {"gamma": parameter(4, 2.0), "beta": parameter(4), "bias": parameter(4)}
    bert = hvd.optim.from_preset("graphcore-bert/LAMB", named.items(), lr=0.125, weight_decay=0.5)
    assert (type(bert), bert.defaults["max_grad_norm"]) == (hvd.optim.Lamb, None)
    weight = parameter(4)
    adamw = hvd.optim.from_preset("graphcore/adamw", [weight], lr=0, weight_decay=0.25)
    backward(weight, *named.values())
    bert.step()
    adamw.step()
    is_all(named["gamma"], 2 - 0.125 * (1 + 0.5 * 2))
    is_all(named["bias"], 1 - 0.125)
    is_all(weight, 0.75)
    with pytest.raises(ValueError, match="optax/lamb"):
        hvd.optim.from_preset("optax/Lamb", [weight])


def test_the_timm_preset_is_the_plain_constructor():
    model, ref_model = network(), network()
    train(model, hvd.optim.from_preset("timm/lamb", model.parameters()), local_loss)
    train(ref_model, hvd.optim.Lamb(ref_model.parameters()), local_loss)
    same_weights(model, ref_model, 0)


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="needs PyTorch 2.10")
def test_16_bit_gradients_accumulate_in_float32():
    weight = parameter(4, 0.0, dtype=torch.bfloat16)
    optimizer = hvd.optim.SGD([weight], lr=1, grad_dtype=torch.float32)
    for value in 256, 1, 1:
        (weight.sum() * value).backward()
    optimizer.step()
    is_all(weight, -258)
    weight.data[3] = 0
    optimizer.step()
    assert weight.tolist() == [-516, -516, -516, -258]


@pytest.mark.parametrize(
    ("name", "arguments", "factors"),
    [
        ("WarmupConstantLR", {"warmup_steps": 3}, [0.25, 0.5, 0.75, 1, 1]),
        ("WarmupCosineLR", {"decay_steps": 2, "warmup_steps": 1}, [0.5, 1, 0.5, 0, 0]),
        (
            "WarmupPolynomialLR",
            {"decay_steps": 4, "warmup_steps": 1, "warmup_mode": "mask"},
            [0.5, 0.75, 0.5, 0.25, 0],
        ),
        (
            "WarmupPolynomialLR",
            {"decay_steps": 4, "power": 2, "end_factor": 0.2, "staircase_steps": 2},
            [1, 1, 0.4, 0.4, 0.2],
        ),
        ("WarmupSteppedLR", {"boundaries": [0, 2], "factors": [1, 0.5, 0.1]}, [1, 0.5, 0.5, 0.1]),
        ("GradualWarmupLR", {"warmup_steps": 3, "start_divisor": 4}, [0.5, 0.75, 1, 1]),
        ("GradualWarmupLR", {"warmup_steps": 2}, [(1 + 1 / SIZE) / 2, 1]),
    ],
)
def test_a_schedule_scales_each_groups_rate(name, arguments, factors):
    optimizer = torch.optim.SGD([{"params": [parameter(1)], "lr": lr} for lr in (1, 3)])
    scheduler = getattr(hvd.optim, name)(optimizer, **arguments)
    for factor in factors:
        assert [group["lr"] for group in optimizer.param_groups] == pytest.approx(
            [factor, 3 * factor]
        )
        optimizer.step()
        scheduler.step()


def test_a_bad_schedule_is_refused_at_once():
    optimizer = torch.optim.SGD([parameter(1)], lr=1)
    with pytest.raises(ValueError, match="decay_steps is 0"):
        hvd.optim.WarmupCosineLR(optimizer, 0)
    with pytest.raises(ValueError, match="1 boundaries need 2 factors"):
        hvd.optim.WarmupSteppedLR(optimizer, [5], [1])


@pytest.mark.parametrize("maximize", [False, True])
def test_the_outfeed_has_whole_gradients_before_and_after_accumulation(maximize):
    kernel = torch.nn.Parameter(full((2, 3, 2, 2), 0.0).to(memory_format=torch.channels_last))
    other, pattern = parameter(2), torch.arange(24.0).reshape(2, 3, 2, 2) + RANK
    optimizer = hvd.optim.SGD([("kernel", kernel), ("other", other)], maximize=maximize)
    before = optimizer.add_outfeed("before_apply", "kern", every_steps=2)
    after = optimizer.add_outfeed("after_compute", ["kernel_grad"], every_steps=2)
    for step in range(5):
        if step == 4:
            optimizer.remove_outfeeds()
        optimizer.zero_grad()
        for factor in 1, 2:
            ((kernel * pattern.to(DEVICE)).sum() * factor + other.sum()).backward()
        optimizer.step()
    close(before.dequeue(), [{"kernel_grad": 3 * pattern}] * 2)
    close(after.dequeue(), [{"kernel_grad": pattern}, {"kernel_grad": 2 * pattern}] * 2)


def test_the_outfeed_counts_the_non_finite_values_of_a_skipped_step():
    good, bad = parameter(4), parameter(3)
    optimizer = hvd.optim.Lamb([("good", good), ("bad", bad)], skip_grad_norm=math.inf)
    feed = optimizer.add_outfeed(filters=["non_finite", "good_grad_norm"])
    backward(good, bad * (math.nan if RANK == 0 else 1))
    optimizer.step()
    close(
        feed.dequeue(),
        [{"bad_non_finite": 3.0, "good_non_finite": 0.0, "good_grad_norm": 2 * MEAN}],
    )


@pytest.mark.parametrize("mode", ["statistics", "before_apply", "after_compute"])
def test_a_filter_that_matches_nothing_is_refused(mode):
    with pytest.raises(ValueError, match="none of the outfeed's filters"):
        hvd.optim.SGD(network().named_parameters()).add_outfeed(mode, ["fc"])

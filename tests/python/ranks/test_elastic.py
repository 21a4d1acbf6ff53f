"""hvd.elastic's states within one start of a job, and hvd.ReproducibleLoader."""

import copy
import random

import pytest
import torch
from common import DEVICE, RANK, SIZE, close
from torch import nn

import halay.torch as hvd

either_kind = pytest.mark.parametrize("is_fused", [True, False])


@pytest.fixture(autouse=True)
def keep_pytorchs_settings():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
    torch.use_deterministic_algorithms(False)


def make_model(seed=0, middle=None):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 70), middle or nn.Tanh(), nn.Linear(70, 1)).to(DEVICE)


def make_optimizer(model, is_fused=True, **options):
    if is_fused:
        return hvd.optim.AdamW(model.named_parameters(), lr=0.01, **options)
    plain = torch.optim.AdamW(model.parameters(), lr=0.01)
    return hvd.DistributedOptimizer(plain, model.named_parameters(), **options)


def step(model, optimizer, value=1.0):
    optimizer.zero_grad()
    model(torch.full([2, 3], value + RANK, device=DEVICE)).sum().backward()
    optimizer.step()


def weights_of(model):
    return torch.cat([param.detach().flatten() for param in model.parameters()])


# ---- States.


@either_kind
def test_restore_goes_back_to_the_commit(is_fused):
    model = make_model(seed=RANK)
    optimizer = make_optimizer(model, is_fused)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    state = hvd.elastic.TorchState(model, optimizer, scheduler=scheduler, seen=[RANK])
    state.sync()
    assert state.seen == [0]
    assert hvd.broadcast(weights_of(model), 0).equal(weights_of(model))
    step(model, optimizer)
    state.commit()
    results = []
    for _ in range(3):
        state.seen.append(1)
        for _ in range(2):
            step(model, optimizer)
            scheduler.step()
        results.append(weights_of(model))
        state.restore()
    assert (state.seen, scheduler.last_epoch, state.scheduler) == ([0], 0, scheduler)
    assert all(result.equal(results[0]) for result in results)
    assert not weights_of(model).equal(results[0])


def test_restore_undoes_a_step_that_ruined_the_weights():
    model = make_model()
    optimizer = make_optimizer(model)
    state = hvd.elastic.TorchState(model, optimizer)
    with pytest.raises(RuntimeError, match="nothing to restore"):
        state.restore()
    state.commit()
    step(model, optimizer)
    expected = weights_of(model)
    step(model, optimizer)

    def ruin():
        step(model, optimizer, float("nan"))
        state.commit()

    with pytest.raises(FloatingPointError):
        ruin()
    state.restore()
    step(model, optimizer)
    assert weights_of(model).equal(expected)


def test_the_elastic_sampler_divides_what_is_left():
    order = list(range(11))
    random.Random(5 + 2).shuffle(order)
    sampler = hvd.elastic.ElasticSampler(order, seed=5)
    sampler.set_epoch(2)
    state = hvd.elastic.TorchState(sampler=sampler)
    sampler.record_batch(0, 2)
    state.commit()
    sampler.record_batch(1, 2)
    state.restore()
    shares = hvd.allgather_object(list(sampler))
    assert {len(share) for share in shares} == {len(sampler)}
    left = order[2 * SIZE :]
    assert [index for row in zip(*shares, strict=True) for index in row][: len(left)] == left


# ---- The same bits.

SAMPLES = [torch.randn(3, generator=torch.Generator().manual_seed(i)) for i in range(29)]


def make_loader(model, micro_batch_size=2, **options):
    sampler = hvd.Sampler(SAMPLES, 22, shuffle=False, micro_batch_size=micro_batch_size)
    return hvd.ReproducibleLoader(SAMPLES, sampler, model, **options)


def pairwise_sum(terms):
    left = 1 << (len(terms) - 1).bit_length() >> 1
    return pairwise_sum(terms[:left]) + pairwise_sum(terms[left:]) if left else terms[0]


@either_kind
@pytest.mark.parametrize("size", [1, 2, 5, 22])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_the_gradient_is_the_micro_batches_pairwise_sum(is_fused, size, is_weighted):
    model = make_model()
    alone = copy.deepcopy(model)
    optimizer = make_optimizer(model, is_fused)
    plain = torch.optim.AdamW(alone.parameters(), lr=0.01)
    for batch, samples in zip(
        make_loader(model, size), torch.stack(SAMPLES).to(DEVICE).split(22), strict=True
    ):
        for x in batch:
            loss = model(x.to(DEVICE)).square().mean()
            (hvd.weighted(loss, len(x)) if is_weighted else loss).backward()
        terms = []
        for x in samples.split(size):
            loss = model(x.clone()).square().mean() * (len(x) if is_weighted else 1)
            (grad,) = torch.autograd.grad(loss, model[0].weight)
            terms.append(grad * (1 if is_weighted else len(x)))
        assert model[0].weight.grad.equal(pairwise_sum(terms) / len(samples))
        optimizer.step()
        plain.zero_grad()
        alone(samples).square().mean().backward()
        plain.step()
    close(weights_of(model), weights_of(alone), 1e-4)


def run_a_batch(model, body=lambda: None):
    for x in next(iter(make_loader(model))):
        model(x.to(DEVICE)).mean().backward()
        body()


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls.data += 1
        return x


@pytest.mark.parametrize(
    ("middle", "options", "error"),
    [
        (nn.BatchNorm1d(70), {}, "statistics of '1', a BatchNorm1d"),
        (hvd.SyncBatchNorm(70, track_running_stats=False), {}, "statistics of '1'"),
        (Counting(), {}, "the buffer '1.calls' changed"),
        (None, {"compression": hvd.Compression.bf16}, "no op, compression or process_set"),
    ],
)
def test_what_would_depend_on_the_ranks_is_refused(middle, options, error):
    model = make_model(middle=middle)
    optimizer = make_optimizer(model, **options)
    with pytest.raises(ValueError, match=error):
        run_a_batch(model)
    optimizer.close()


@either_kind
def test_gradients_are_whole_only_after_the_loop(is_fused):
    model = make_model()
    optimizer = make_optimizer(model, is_fused)
    for body in optimizer.step, lambda: nn.utils.clip_grad_norm_(model.parameters(), 1):
        with pytest.raises(RuntimeError, match="incomplete until the loop"):
            run_a_batch(model, body)
    run_a_batch(model)
    with pytest.raises(RuntimeError, match="would replace the gradients"):
        run_a_batch(model)


def make_run():
    model, data = make_model(), torch.ones(20, 3)
    sampler = hvd.Sampler(data, 8, micro_batch_size=2)
    return model, make_optimizer(model), sampler, hvd.ReproducibleLoader(data, sampler, model)


def test_micro_batches_that_are_put_into_a_list_are_refused():
    _, optimizer, _, loader = make_run()
    with pytest.raises(RuntimeError, match="no micro-batch of this batch had a backward pass"):
        list(next(iter(loader)))
    optimizer.close()


def test_a_batch_counts_once_it_is_stepped_and_the_last_one_ends_the_epoch():
    model, optimizer, sampler, loader = make_run()
    places = []
    for _ in range(2):
        for _, batch in zip(range(3), loader, strict=False):
            for x in batch:
                model(x.to(DEVICE)).mean().backward()
            places.append((sampler.epoch, sampler.state_dict()["position"]))
            optimizer.step()
    assert places == [(epoch, position) for epoch in (0, 1) for position in (0, 8, 16)]
    assert sampler.epoch == 2
    optimizer.close()

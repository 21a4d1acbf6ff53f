"""The cases for HalayStrategy. harness.py describes the arguments."""

import importlib
import os
import signal

import pytest
import torch
from harness import BATCH, IS_PLAIN, OTHER_FOLDER, SIZE, count_reads, expect_class, run_cases
from torch import nn

pl = importlib.import_module(os.environ.get("TEST_PACKAGE", "lightning.pytorch"))
if not IS_PLAIN:
    from halay.lightning import HalayStrategy

READS = count_reads()


def loader():
    inputs = torch.randn(36, 4, generator=torch.Generator().manual_seed(0))
    # Lightning's own DistributedSampler would shuffle, and the plain run would not.
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
    return torch.utils.data.DataLoader(inputs[rank::SIZE], BATCH)


def adamw(params):
    return torch.optim.AdamW(params, lr=0.05, eps=1e-5)


class Regression(pl.LightningModule):
    train_dataloader = val_dataloader = staticmethod(loader)

    def __init__(self, make_optimizer=adamw):
        super().__init__()
        self.make_optimizer = make_optimizer
        torch.manual_seed(0)
        self.body, self.head = nn.Linear(4, 30), nn.Linear(30, 4)
        self.register_buffer("batches", torch.zeros((), dtype=torch.int64))

    def setup(self, stage):
        # All other ranks must take rank 0's weights.
        self.body.weight.data += self.global_rank

    def loss(self, batch):
        return (self.head(self.body(batch).tanh()) - batch).square().mean()

    def training_step(self, batch):
        self.batches += self.global_rank + 1
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("loss", self.loss(batch), sync_dist=True, batch_size=len(batch))
        self.log("rows", float(len(batch)), sync_dist=True, reduce_fx="sum", batch_size=1)

    def configure_optimizers(self):
        optimizer = self.make_optimizer(self.parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def on_train_end(self):
        for optimizer, is_fused in zip(self.trainer.optimizers, self.are_fused):
            expect_class(optimizer, is_fused)


class TwoOptimizers(Regression):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        for optimizer in self.optimizers():
            with optimizer.toggle_model():
                optimizer.zero_grad()
                self.manual_backward(self.loss(batch))
                self.clip_gradients(optimizer, 0.1, "norm")
                optimizer.step()
        assert optimizer.param_groups[0]["lr"] == 0.01
        assert IS_PLAIN or optimizer.step_report.grad_norm > 0

    def configure_optimizers(self):
        return adamw(self.body.parameters()), torch.optim.RMSprop(self.head.parameters(), eps=1e-3)


def fit(name, model=None, are_fused=(True,), ckpt_path=None, more_callbacks=(), **options):
    start_method = os.environ.get("TEST_START_METHOD", "popen")
    strategy = "auto" if IS_PLAIN else HalayStrategy(start_method=start_method)
    saving = pl.callbacks.ModelCheckpoint(name, "{epoch}", save_top_k=-1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=SIZE,
        strategy=strategy,
        use_distributed_sampler=False,
        max_epochs=2,
        callbacks=[saving, *more_callbacks],
        **quiet | options,
    )
    model = model or Regression()
    model.are_fused = are_fused
    trainer.fit(model, ckpt_path=ckpt_path)
    return dict(model.state_dict()) | {
        key: one.float() for key, one in trainer.callback_metrics.items()
    }


def clipping_and_accumulation(name):
    results = fit(name, gradient_clip_val=0.1, accumulate_grad_batches=2)
    assert not READS
    return results


def resume(name):
    unbroken = fit(name)
    for folder in (name, OTHER_FOLDER / name):
        resumed = fit("resumed", ckpt_path=f"{folder}/epoch=0.ckpt")
        tolerance = 0 if folder == name else 1e-4
        torch.testing.assert_close(resumed, unbroken, atol=tolerance, rtol=tolerance)
    return unbroken


def unfused_optimizer(name):
    def make():
        return Regression(lambda params: torch.optim.AdamW(params, eps=1e-5, amsgrad=True))

    options = {"are_fused": [False], "gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"}
    fit(name, make(), **options)
    return fit("resumed", make(), ckpt_path=f"{name}/epoch=0.ckpt", **options)


def two_optimizers(name):
    fit(name, TwoOptimizers(), [True, False])
    return fit("resumed", TwoOptimizers(), [True, False], f"{name}/epoch=0.ckpt")


def magnified_changes(results):
    """A loose tolerance on the weights themselves would hide a wrong step."""
    changes = {key: results[key] - start for key, start in Regression().named_parameters()}
    assert all(change.any() for change in changes.values())
    return {key: change.detach() * 100 for key, change in changes.items()}


def bf16(name):
    model = Regression(lambda params: torch.optim.SGD(params, lr=0.1))
    return magnified_changes(fit(name, model, precision="bf16-mixed", gradient_clip_val=0.1))


def float64(name):
    return fit(name, are_fused=[False], precision="64-true")


def loss_scale(name):
    """The first steps overflow float16."""
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40, backoff_factor=2.0**-16)
    plugin = pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    model = Regression(lambda params: torch.optim.SGD(params, lr=0.1))
    results = fit(name, model, plugins=[plugin], gradient_clip_val=0.1)
    assert scaler.get_scale() == 2.0**8
    return results


def no_optimizer(name):
    class ByHand(Regression):
        _ddp_params_and_buffers_to_ignore = ("batches",)

        def configure_optimizers(self):
            return None

        def on_train_batch_end(self, *_):
            with torch.no_grad():
                for param in self.parameters():
                    param -= 0.1 * param.grad
                    param.grad = None

    model = ByHand()
    results = fit(name, model, are_fused=[], gradient_clip_val=0.1)
    assert results.pop("batches") == 12 * (model.global_rank + 1)
    return results


def sigterm(name):
    """One rank gets the signal in mid-step, and all of them save after the same step."""

    class Signalled(Regression):
        def on_after_backward(self):
            if self.global_step == 2 and self.global_rank == SIZE - 1 and not IS_PLAIN:
                signal.raise_signal(signal.SIGTERM)

        def on_train_batch_start(self, *_):
            if self.global_step == 3 and IS_PLAIN:
                signal.raise_signal(signal.SIGTERM)

    # Lightning passes the signal on to the ranks that it has started.
    signal.signal(signal.SIGTERM, lambda *_: None)
    with pytest.raises(SystemExit):
        fit(name, Signalled(), more_callbacks=[pl.callbacks.OnExceptionCheckpoint(name, "last")])
    saved = torch.load(f"{name}/last.ckpt")
    assert saved["global_step"] == 4
    return saved["state_dict"] | saved["optimizer_states"][0]["state"][0]


def refusals(name):
    if not IS_PLAIN:
        with pytest.raises(ValueError, match="has no ddp_comm_hook"):
            HalayStrategy(ddp_comm_hook=print)
    if "HALAY_RANK" in os.environ:
        with pytest.raises(ValueError, match=f"devices=1 and num_nodes=1, but .* {SIZE} in all"):
            pl.Trainer(strategy=HalayStrategy(), devices=1, logger=False).fit(Regression())
    return {}


CASES = [clipping_and_accumulation, resume, unfused_optimizer, two_optimizers, bf16, float64]
CASES += [loss_scale, no_optimizer, sigterm, refusals]

if __name__ == "__main__":
    run_cases({case.__name__: case for case in CASES})

"""One rank that fine-tunes distilgpt2 under Transformers' or Lightning's Trainer.

Every variant uses AdamW and clips to a norm of 1. `stock` is the framework's DDP as it comes, and
`tuned` has the options that make DDP and AdamW fastest. Start this script with halayrun.
"""

from __future__ import annotations

import argparse
import logging
import os
import statistics
import tempfile
import time
import warnings
from typing import Any

import lightning
import torch
import torch.distributed as dist
import transformers
from torch_common import WARM_UP_STEPS, PeakMemory

import halay.torch as hvd

TOKENS = 128


def with_transformers(model: Any, rows: torch.Tensor, variant: str, steps: int) -> None:
    trainer_class = transformers.Trainer
    if variant == "halay":
        from halay.transformers import Trainer as trainer_class
    with tempfile.TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=1,
            use_cpu=True,
            save_strategy="no",
            disable_tqdm=True,
            ddp_find_unused_parameters=False if variant == "tuned" else None,
        )
        trainer = trainer_class(
            model, args, train_dataset=[{"input_ids": row, "labels": row} for row in rows]
        )
        trainer.remove_callback(transformers.PrinterCallback)
        if variant == "tuned":
            trainer.accelerator.ddp_handler.gradient_as_bucket_view = True
        trainer.train()


def with_lightning(model: Any, rows: torch.Tensor, variant: str, steps: int) -> None:
    class Module(lightning.LightningModule):
        def training_step(self, batch: torch.Tensor) -> Any:
            return self.model(batch, labels=batch, use_cache=False).loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters(), 5e-5, fused=variant == "tuned" or None)

    module = Module()
    module.model = model
    strategy = lightning.pytorch.strategies.DDPStrategy(gradient_as_bucket_view=variant == "tuned")
    if variant == "halay":
        from halay.lightning import HalayStrategy

        strategy = HalayStrategy()
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=hvd.size(),
        strategy=strategy,
        max_steps=steps,
        gradient_clip_val=1.0,
        barebones=True,
    )
    trainer.fit(module, torch.utils.data.DataLoader(list(rows)))  # type: ignore[arg-type]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=["transformers", "lightning"])
    parser.add_argument("variant", choices=["halay", "stock", "tuned"])
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--memory", action="store_true", help="sample the PSS, which is slow")
    arguments = parser.parse_args()
    # The frameworks' notices would bury the benchmark's results.
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS=str(len(os.sched_getaffinity(0))))
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    hvd.init(device="cpu")
    if arguments.variant != "halay":
        dist.init_process_group("gloo")
    memory = PeakMemory(arguments.memory)
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    starts: list[float] = []
    model.register_forward_pre_hook(lambda *_: starts.append(time.perf_counter()))
    rows = torch.randint(model.config.vocab_size, (hvd.size() * arguments.steps, TOKENS))
    train = with_transformers if arguments.framework == "transformers" else with_lightning
    train(model, rows, arguments.variant, arguments.steps)

    peak = hvd.allreduce(torch.tensor(memory.stop()), op=hvd.Sum).item()
    seconds = [end - start for start, end in zip(starts, starts[1:])][WARM_UP_STEPS:]
    if hvd.rank() == 0:
        print(f"ms={1e3 * statistics.median(seconds):.1f} pss_mib={peak:.0f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

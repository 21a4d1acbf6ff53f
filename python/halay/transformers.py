"""Hugging Face's Trainer on Halay: `from halay.transformers import Trainer`."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any

import accelerate
import torch
import transformers
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from torch.optim import Optimizer

import halay.torch as hvd
from halay._rendezvous import mpirun_local_rank
from halay.torch._devices import init_with_options
from halay.torch._groups import params_of
from halay.torch._process_group.registration import use_halay_as_default_group
from halay.torch._trainers import (
    average_other_gradients,
    broadcast_buffers,
    broadcast_model,
    convert_optimizer,
    require,
)

__all__ = ["Trainer"]

require(
    transformers,
    "5.27",
    transformers.Trainer,
    "create_accelerator_and_postprocess _save_optimizer_and_scheduler",
)
require(transformers, "5.27", transformers.TrainingArguments, "_setup_devices")
require(
    accelerate,
    "1.16",
    accelerate.Accelerator,
    "prepare_model prepare_optimizer no_sync backward clip_grad_norm_",
)

# Without this variable, TrainingArguments would put every rank of mpirun on GPU 0.
if _local_rank := mpirun_local_rank():
    os.environ.setdefault("LOCAL_RANK", _local_rank)


class _Accelerator(accelerate.Accelerator):
    """Leaves the averaging of gradients to the optimizer, where its base class would use DDP."""

    broadcasts_buffers = True
    _trained_model = nn.Module()
    _halay_optimizer: Any = None

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        # This mode still adds mixed precision and torch.compile.
        prepared = super().prepare_model(model, device_placement, evaluation_mode=True)
        if not evaluation_mode:
            broadcast_model(model)
            self._trained_model = model
        return prepared

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Any:
        is_prepared = isinstance(optimizer, AcceleratedOptimizer)
        self._halay_optimizer = optimizer.optimizer if is_prepared else optimizer  # type: ignore[attr-defined]
        convert_optimizer(self._halay_optimizer, self._trained_model)
        self._others = average_other_gradients(self._trained_model, [self._halay_optimizer])
        return super().prepare_optimizer(optimizer, device_placement)

    def no_sync(self, model: nn.Module) -> AbstractContextManager[None]:
        return self._halay_optimizer.no_sync() if self._halay_optimizer else nullcontext()

    def backward(self, loss: Tensor, **keywords: Any) -> None:
        super().backward(loss, **keywords)
        if self.sync_gradients and self.broadcasts_buffers:
            broadcast_buffers(self._trained_model)

    def clip_grad_norm_(
        self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Any:
        """The optimizer's own method clips within the fused step, which saves an allreduce."""
        optimizer, given = self._halay_optimizer, list(parameters)
        covers_all = optimizer and _trained(given) == _trained(params_of(optimizer.param_groups))
        if covers_all and norm_type == 2 and self.scaler is None:
            return optimizer.clip_grad_norm_(max_norm)
        return super().clip_grad_norm_(given, max_norm, norm_type)


def _trained(params: Iterable[Tensor]) -> set[int]:
    return {id(param) for param in params if param.requires_grad}


class _SaveTogetherOnSignal(transformers.TrainerCallback):
    """Replaces enable_jit_checkpoint's callback, which saves at another moment on each rank."""

    def __init__(self, replaced: Any) -> None:
        self.manager, self.on_train_end = replaced.jit_manager, replaced.on_train_end

    def on_step_end(self, args: Any, state: Any, control: Any, **keywords: Any) -> None:
        is_requested = torch.tensor(self.manager.is_checkpoint_requested, device="cpu")
        if hvd.allreduce(is_requested, name="whether to stop", op=hvd.Max):
            self.manager.is_checkpoint_requested = False
            control.should_save = control.should_training_stop = True


class Trainer(transformers.Trainer):
    """Takes transformers.Trainer's arguments, and trains with Halay in place of DDP."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        if getattr(self.args, "enable_jit_checkpoint", False):
            replaced = self.pop_callback(transformers.trainer_jit_checkpoint.JITCheckpointCallback)
            self.add_callback(_SaveTogetherOnSignal(replaced))

    def create_accelerator_and_postprocess(self) -> None:
        _refuse_unsupported(self.args, getattr(self, "model", None))
        _join_job(self.args)
        super().create_accelerator_and_postprocess()
        self.accelerator.__class__ = _Accelerator
        self.accelerator.broadcasts_buffers = self.args.ddp_broadcast_buffers is not False

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        is_sharded = isinstance(self.accelerator._halay_optimizer, hvd.optim.FusedOptimizer)
        if is_sharded and not self.args.should_save:
            self.optimizer.state_dict()  # The ranks that save need this rank's shard.
        super()._save_optimizer_and_scheduler(output_dir)


def _refuse_unsupported(args: Any, model: object) -> None:
    def is_on(name: str) -> bool:
        return os.environ.get(f"ACCELERATE_USE_{name}", "").lower() == "true"

    uses = {
        "DeepSpeed": args.deepspeed or is_on("DEEPSPEED"),
        "FSDP": args.fsdp or is_on("FSDP"),
        "Megatron-LM": is_on("MEGATRON_LM"),
        "parallelism_config": getattr(args, "parallelism_config", None)
        or is_on("PARALLELISM_CONFIG"),
        "a model that is sharded over the ranks": (getattr(model, "tp_size", None) or 1) > 1
        or getattr(model, "is_distributed_loading_by_transformers", False),
        f"optim={args.optim.value!r}, which steps inside backward()": args.optim.value.endswith(
            ("lomo", "layerwise")
        ),
    }
    for feature, is_used in uses.items():
        if is_used:
            raise ValueError(
                f"halay.transformers.Trainer cannot work with {feature}; "
                "turn that off, or use transformers.Trainer"
            )


def _join_job(args: Any) -> None:
    """Collective. Afterwards Halay, torch.distributed and `args` all describe the same job."""
    timeout = timedelta(seconds=args.ddp_timeout)
    init_with_options(timeout_seconds=timeout.total_seconds())
    if hvd.size() == 1:
        if args.n_gpu > 1:
            raise ValueError(
                f"this process would use {args.n_gpu} GPUs, but a rank of Halay has one; start a "
                "rank for each with torchrun or halayrun, or set CUDA_VISIBLE_DEVICES"
            )
        return
    use_halay_as_default_group(timeout)
    if args.world_size == hvd.size():
        return
    # TrainingArguments has missed the other ranks, as it does on CPUs unless use_cpu is set.
    os.environ.update(RANK=str(hvd.rank()), WORLD_SIZE=str(hvd.size()))
    os.environ.update(LOCAL_RANK=str(hvd.local_rank()), LOCAL_WORLD_SIZE=str(hvd.local_size()))
    os.environ.setdefault("MASTER_ADDR", hvd.broadcast_object(socket.gethostname()))
    args.use_cpu = args.device.type == "cpu"
    del args._setup_devices  # This is a cached property, so the next read looks again.
    args._setup_devices  # noqa: B018
    if args.world_size != hvd.size():
        raise hvd.HorovodInternalError(
            f"TrainingArguments counts {args.world_size} rank(s), but the job has {hvd.size()}"
        )

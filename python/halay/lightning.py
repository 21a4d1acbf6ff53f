"""Lightning on Halay: `Trainer(strategy=HalayStrategy())`."""

from __future__ import annotations

import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from torch.nn.utils import clip_grad_norm_
from torch.optim import Optimizer

import halay.torch as hvd
from halay._rendezvous import mpirun_local_rank
from halay.torch._devices import init_with_options
from halay.torch._distributed import averages_gradients
from halay.torch._groups import params_of
from halay.torch._process_group.group import BACKEND
from halay.torch._process_group.registration import use_halay_as_default_group
from halay.torch._signals import DeferredHandlers
from halay.torch._trainers import (
    average_other_gradients,
    broadcast_buffers,
    broadcast_model,
    convert_optimizer,
    require,
)

__all__ = ["HalayStrategy"]

# Lightning comes as two packages, and a Trainer of one refuses the classes of the other.
_PACKAGES = "lightning.pytorch", "pytorch_lightning"
_default = _PACKAGES[0] if find_spec("lightning") or not find_spec(_PACKAGES[1]) else _PACKAGES[1]
pl: Any = import_module(next((name for name in _PACKAGES if name in sys.modules), _default))
_environments: Any = import_module(f"{pl.__name__}.plugins.environments")

require(
    pl,
    "2.6",
    pl.strategies.DDPStrategy,
    "setup_distributed configure_ddp setup_optimizers block_backward_sync optimizer_step "
    "load_optimizer_state_dict on_train_start on_train_batch_start on_train_end teardown",
)


class _MpirunEnvironment(_environments.ClusterEnvironment):
    """Keeps Lightning from spawning under mpirun, which it notices only if mpi4py is installed."""

    creates_processes_externally = True
    # The default group exists before Lightning would use these two.
    main_address, main_port = "127.0.0.1", 0
    global_rank, world_size = staticmethod(hvd.rank), staticmethod(hvd.size)
    local_rank, node_rank = staticmethod(hvd.local_rank), staticmethod(hvd.cross_rank)

    @staticmethod
    def detect() -> bool:
        return mpirun_local_rank() is not None

    def set_global_rank(self, rank: int) -> None:
        """The launcher has decided this."""

    def set_world_size(self, size: int) -> None:
        """The launcher has decided this."""

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        if num_devices != hvd.local_size() or num_devices * num_nodes != hvd.size():
            raise ValueError(
                f"the Trainer has devices={num_devices} and num_nodes={num_nodes}, but the job has "
                f"{hvd.local_size()} rank(s) on this host and {hvd.size()} in all; make them agree"
            )


class HalayStrategy(pl.strategies.DDPStrategy):
    """Takes DDPStrategy's arguments, and trains with Halay in place of DDP."""

    def __init__(self, *arguments: Any, broadcast_buffers: bool = True, **keywords: Any) -> None:
        for name in ("ddp_comm_hook", "ddp_comm_state", "model_averaging_period"):
            if keywords.get(name) is not None:
                raise ValueError(f"HalayStrategy has no {name}, since it does not use DDP")
        if keywords.setdefault("process_group_backend", BACKEND) != BACKEND:
            raise ValueError(f"HalayStrategy's process_group_backend can only be {BACKEND!r}")
        super().__init__(*arguments, **keywords)
        self._broadcasts_buffers = broadcast_buffers
        if self.cluster_environment is None and _MpirunEnvironment.detect():
            init_with_options(timeout_seconds=self._timeout.total_seconds())
            self.cluster_environment: Any = _MpirunEnvironment()

    def setup_distributed(self) -> None:
        if isinstance(self.cluster_environment, _MpirunEnvironment):
            use_halay_as_default_group(self._timeout)
        super().setup_distributed()
        # Lightning keeps a group that the program has made, whatever its back end.
        use_halay_as_default_group(self._timeout)

    def configure_ddp(self) -> None:
        broadcast_model(self.lightning_module)

    def setup_optimizers(self, trainer: Any) -> None:
        super().setup_optimizers(trainer)
        for optimizer in self.optimizers:
            # If configure_optimizers returns None, Lightning makes an optimizer of no parameters.
            if params_of(optimizer.param_groups):
                convert_optimizer(optimizer, self.lightning_module)
        # This assignment renews Lightning's proxies, which derive from each optimizer's class.
        self.optimizers: list[Any] = self.optimizers
        self._others = average_other_gradients(self.lightning_module, self.optimizers)
        plugin = self.precision_plugin
        if getattr(plugin, "scaler", None):
            # Lightning refuses to clip for an optimizer that unscales gradients itself.
            for optimizer in filter(_is_fused, self.optimizers):
                optimizer._step_supports_amp_scaling = False
        elif type(plugin).clip_grad_by_norm is pl.plugins.Precision.clip_grad_by_norm:
            plugin.clip_grad_by_norm = _clip_within_step

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with ExitStack() as stack:
            for optimizer in filter(averages_gradients, self.optimizers):
                stack.enter_context(optimizer.no_sync())
            yield

    def optimizer_step(self, *arguments: Any, **keywords: Any) -> Any:
        result = super().optimizer_step(*arguments, **keywords)
        if self._broadcasts_buffers:
            broadcast_buffers(self.lightning_module)
        return result

    # Lightning's handlers call collectives, and to requeue a Slurm job they save a checkpoint.

    def on_train_start(self) -> None:
        requeue_signal = getattr(self.cluster_environment, "requeue_signal", None)
        self._handlers = DeferredHandlers(filter(None, [requeue_signal, signal.SIGTERM]))

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._handlers.run()

    def on_train_end(self) -> None:
        self._handlers.run()
        self._handlers.close()

    # Lightning moves each optimizer's whole state between devices, but a fused one is sharded.

    def load_optimizer_state_dict(self, checkpoint: Any) -> None:
        others = []
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"]):
            if _is_fused(optimizer):
                optimizer.load_state_dict(state)
            else:
                others.append(state)
        with self._without_fused_optimizers():
            super().load_optimizer_state_dict({"optimizer_states": others})

    def teardown(self) -> None:
        self._others = None
        with self._without_fused_optimizers():
            super().teardown()

    @contextmanager
    def _without_fused_optimizers(self) -> Iterator[None]:
        optimizers = self.optimizers
        self.optimizers = [one for one in optimizers if not _is_fused(one)]
        try:
            yield
        finally:
            self.optimizers = optimizers


def _is_fused(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, hvd.optim.FusedOptimizer)


def _clip_within_step(optimizer: Any, clip_val: float) -> None:
    """A fused optimizer's own method saves the allreduce that PyTorch's function would cause."""
    if averages_gradients(optimizer):
        optimizer.clip_grad_norm_(clip_val)
    else:
        clip_grad_norm_(params_of(optimizer.param_groups), clip_val)

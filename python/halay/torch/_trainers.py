"""What the adapters for Transformers and Lightning share in order to do DDP's job."""

from __future__ import annotations

import inspect
import warnings
from types import ModuleType

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halay._core import world
from halay._core.collectives import broadcast_options
from halay._core.process_sets import global_process_set
from halay.torch import optim
from halay.torch._autograd import collectives
from halay.torch._bound_params import can_be_trained
from halay.torch._broadcasts import broadcast_parameters, writable_parts
from halay.torch._distributed import averages_gradients, make_distributed
from halay.torch._groups import params_of
from halay.torch._reducer import averaging_reducer

_FUSED_CLASSES: dict[type, type[optim.FusedOptimizer]] = {
    torch.optim.AdamW: optim.AdamW,
    torch.optim.Adam: optim.Adam,
    torch.optim.SGD: optim.SGD,
}
if hasattr(torch.optim, "Muon"):
    _FUSED_CLASSES[torch.optim.Muon] = optim.Muon


def require(package: ModuleType, tested: str, base: type, methods: str) -> None:
    """An override of a method that a release has dropped would silently never run."""
    missing = [name for name in methods.split() if not hasattr(base, name)]
    if missing:
        raise ImportError(
            f"Halay needs {base.__name__}.{missing[0]}, which {package.__name__} "
            f"{package.__version__} lacks; install version {tested}, which is tested"
        )


def _ignored_names(model: nn.Module) -> set[str]:
    """A model tells DDP in this way which of its tensors differ between the ranks."""
    return set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))


def broadcast_model(model: nn.Module) -> None:
    ignored = _ignored_names(model)
    for name, param in model.named_parameters():
        if name in ignored and param.requires_grad:
            raise ValueError(
                f"DDP is told to ignore {name!r}, but Halay would average its gradient"
            )
    tensors = [*model.named_parameters(), *model.named_buffers()]
    broadcast_parameters([pair for pair in tensors if pair[0] not in ignored], 0)


def broadcast_buffers(model: nn.Module) -> None:
    """Once a step, DDP gives all ranks rank 0's buffers, such as batch norm's statistics."""
    ignored = _ignored_names(model)
    buffers = [buffer for name, buffer in model.named_buffers() if name not in ignored]
    # A write through .data leaves valid any graph that has saved the buffer.
    parts = [part for buffer in buffers for part in writable_parts(buffer.data)]
    if parts and world.size() > 1:
        collectives.run(broadcast_options(0, True), parts, "the buffers", global_process_set)


def average_other_gradients(model: nn.Module, optimizers: list[Optimizer]) -> Optimizer | None:
    """As DDP does, averages the gradients that are in no optimizer, while the result is kept."""
    covered = {param for one in optimizers for param in params_of(one.param_groups)}
    others = {
        p: name for name, p in model.named_parameters() if p.requires_grad and p not in covered
    }
    if not others:
        return None
    # This optimizer never steps. Its gradients are averaged only if the program reads one.
    return make_distributed(Optimizer(list(others), {}), others.items(), averaging_reducer())


def convert_optimizer(optimizer: Optimizer, model: nn.Module) -> None:
    """Collective. Turns it into a fused optimizer if it can, or else a DistributedOptimizer.

    The object stays the same, because schedulers, callbacks and the program already refer to it.
    """
    if averages_gradients(optimizer):
        return
    if "step" in vars(optimizer):
        # A scheduler wraps `step` only to check the order of calls, and warns once that is undone.
        warnings.filterwarnings("ignore", r"Seems like `optimizer.step\(\)` has been overridden")
    names: dict[Tensor, str] = {param: name for name, param in model.named_parameters()}
    fused_class = _fused_class(optimizer)
    if fused_class:
        _make_fused(optimizer, fused_class, names)
    else:
        make_distributed(optimizer, names.items(), averaging_reducer())


def _fused_class(optimizer: Optimizer) -> type[optim.FusedOptimizer] | None:
    fused_class, groups = _FUSED_CLASSES.get(type(optimizer)), optimizer.param_groups
    if not fused_class or any(one.get(key) for one in groups for key in fused_class._unsupported):
        return None
    params = params_of(groups)
    if not all(can_be_trained(param) for param in params if param.requires_grad):
        return None
    decays = {group.get("decoupled_weight_decay") for group in [optimizer.defaults, *groups]}
    return fused_class if len({param.device for param in params}) == len(decays) == 1 else None


def _make_fused(
    optimizer: Optimizer, fused_class: type[optim.FusedOptimizer], names: dict[Tensor, str]
) -> None:
    accepted = inspect.signature(fused_class).parameters
    arguments = {key: value for key, value in optimizer.defaults.items() if key in accepted}
    state = optimizer.state_dict() if optimizer.state else None
    kept = {key: value for key, value in vars(optimizer).items() if key.endswith("_hooks")}
    # By this flag a trainer decides when to unscale gradients, so it must stay as it was.
    kept["_step_supports_amp_scaling"] = getattr(optimizer, "_step_supports_amp_scaling", False)
    groups = optimizer.param_groups
    for group in groups:
        group.pop("param_names", None)
        group["params"] = [(names[one], one) if one in names else one for one in group["params"]]
    # An LR scheduler patches `step` on the instance, and that patch calls the old class's step.
    vars(optimizer).pop("step", None)
    optimizer.__class__ = fused_class
    optimizer.__init__(groups, **arguments)  # type: ignore[misc]
    if state:
        optimizer.load_state_dict(state)
    vars(optimizer).update(kept)

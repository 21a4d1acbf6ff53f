"""Recognizes the functions of PyTorch that treat gradients specially, and that offer no hook.

If PyTorch renames one, it is treated as any other caller, which is slower but still right.
"""

from __future__ import annotations

import sys
import traceback
from itertools import islice
from typing import Any

import torch


def _variables_of(module: str, function: str) -> dict[str, Any] | None:
    for frame, _ in islice(traceback.walk_stack(sys._getframe()), 16):
        if frame.f_code.co_name == function and frame.f_globals["__name__"].endswith(module):
            return dict(frame.f_locals)
    return None


def is_in_module_to() -> bool:
    """Module.to converts each gradient in place, and one rank may call it alone."""
    return _variables_of(".modules.module", "_apply") is not None


def overflow_flags() -> list[Any] | None:
    """Returns a fused optimizer's list for GradScaler's flags, within scaler.step's check of it."""
    variables = _variables_of(".grad_scaler", "_check_inf_per_device") or {}
    return getattr(variables.get("optimizer"), "_overflow_flags", None)


def scale_of_scaler() -> float:
    """Returns GradScaler's scale within scaler.step or scaler.unscale_, or else 0."""
    variables = _variables_of(".grad_scaler", "step") or _variables_of(".grad_scaler", "unscale_")
    return float(variables["self"].get_scale()) if variables else 0.0


def add_missing_overflow_flag() -> list[Any]:
    """Within scaler.step, returns a new flag if GradScaler has none, for lack of any gradient."""
    variables = _variables_of(".grad_scaler", "step") or {}
    flags = variables.get("optimizer_state", {}).get("found_inf_per_device")
    if flags != {}:
        return []
    scale = variables["self"]._scale
    return [flags.setdefault(scale.device, scale.new_zeros(()))]


def is_attribute_read_by_scaler() -> bool:
    """Call this from a property."""
    return str(sys._getframe(2).f_globals.get("__name__")).endswith(".grad_scaler")


def is_called_by_autograd_engine() -> bool:
    """Whether the caller of this function's caller is C++ code in a node of the backward pass."""
    # The engine's threads for GPUs have no frames of Python.
    frame = sys._getframe(1).f_back
    is_cpp = frame is None or str(frame.f_globals.get("__name__")).startswith("torch.autograd")
    return is_cpp and torch._C._current_autograd_node() is not None


def params_being_clipped() -> list[Any]:
    parameters = (_variables_of(".clip_grad", "clip_grad_norm_") or {}).get("parameters")
    # Older versions of PyTorch keep the generator that they are given, which must not be used up.
    return parameters if isinstance(parameters, list) else []

"""The fused optimizers, which average and update in one sharded step, with no wrapper or DDP.

FusedOptimizer describes the arguments that they share. `foreach` and `fused` are ignored.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterable
from typing import Any

import torch

from halay._core.library import c, check, encode
from halay.torch._bound_params import Algorithm
from halay.torch._fused import FusedOptimizer
from halay.torch._schedulers import (
    GradualWarmupLR,
    WarmupConstantLR,
    WarmupCosineLR,
    WarmupPolynomialLR,
    WarmupSteppedLR,
)

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "FusedOptimizer",
    "GradualWarmupLR",
    "Lamb",
    "Muon",
    "WarmupConstantLR",
    "WarmupCosineLR",
    "WarmupPolynomialLR",
    "WarmupSteppedLR",
    "from_preset",
]

_MOMENTS = {"exp_avg": "m", "exp_avg_sq": "v"}
_MOMENTUM = {"momentum_buffer": "m"}
# A group for AdamW does not take these from the defaults of Muon.
_MUON_OPTIONS = "momentum nesterov ns_coefficients ns_steps adjust_lr_fn ns_dtype"
# These give the library's numbers for Muon's adjust_lr_fn and ns_dtype.
_ADJUSTMENTS = {None: 0, "original": 0, "match_rms_adamw": 1, "spectral_unclamped": 2}
_NS_BITS = {None: 0, torch.bfloat16: 16, torch.float32: 32}
# These are the hyperparameters of LAMB that have the same name in Python and in the library.
_LAMB_OPTIONS = "grad_averaging trust_clip always_adapt weight_norm_clip l2_decay apply_fp16"


def _defaults(arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns Optimizer.defaults, given locals() as they are at the start of a constructor."""
    left_out = ("self", "__class__", "params", "foreach", "fused", "options")
    return {name: value for name, value in arguments.items() if name not in left_out}


def _pick(group: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: group[name] for name in ("lr", "weight_decay", *names)}


def _with_moments(group: dict[str, Any], *names: str) -> dict[str, Any]:
    beta1, beta2 = group["betas"]
    return {**_pick(group, "eps", *names), "beta1": beta1, "beta2": beta2}


class Adam(FusedOptimizer):
    """torch.optim.Adam, without amsgrad."""

    _algorithm = Algorithm("pytorch/adam", _MOMENTS)
    _unsupported = ("amsgrad", "capturable", "differentiable")

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        max_grad_norm: float | None = None,
        **options: Any,
    ) -> None:
        if decoupled_weight_decay:
            self._algorithm = AdamW._algorithm
        super().__init__(params, _defaults(locals()), **options)

    def _hyperparameters(self, group: dict[str, Any]) -> dict[str, Any]:
        if group["decoupled_weight_decay"] != self.defaults["decoupled_weight_decay"]:
            raise ValueError(
                "a group's decoupled_weight_decay is not the constructor's; load an AdamW's state "
                "into AdamW, and an Adam's into Adam"
            )
        return _with_moments(group)


class AdamW(FusedOptimizer):
    """torch.optim.AdamW, without amsgrad."""

    _algorithm = Algorithm("pytorch/adamw", _MOMENTS)
    _unsupported = ("amsgrad", "capturable", "differentiable")

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        **options: Any,
    ) -> None:
        # As in PyTorch, this key tells an Adam that loads the state that the decay is decoupled.
        super().__init__(params, _defaults(locals()) | {"decoupled_weight_decay": True}, **options)

    def _hyperparameters(self, group: dict[str, Any]) -> dict[str, Any]:
        return _with_moments(group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for group in self.param_groups:
            group["decoupled_weight_decay"] = True


class Lamb(FusedOptimizer):
    """timm.optim.Lamb, without caution and its variants of weight decay."""

    _algorithm = Algorithm("timm/lamb", _MOMENTS)
    _unsupported = ("caution", "decoupled_decay", "corrected_weight_decay")

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        grad_averaging: bool = True,
        max_grad_norm: float | None = 1.0,
        trust_clip: bool = False,
        always_adapt: bool = False,
        caution: bool = False,
        decoupled_decay: bool = False,
        corrected_weight_decay: bool = False,
        *,
        weight_norm_clip: float = 0,
        l2_decay: bool = False,
        apply_fp16: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, _defaults(locals()), **options)

    def _hyperparameters(self, group: dict[str, Any]) -> dict[str, Any]:
        flags = _with_moments(group, *_LAMB_OPTIONS.split())
        return {**flags, "debias": group["bias_correction"]}

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        # timm reads the step count from the group, not from each parameter's state.
        for group in saved["param_groups"]:
            counts = [saved["state"][i]["step"] for i in group["params"] if i in saved["state"]]
            group["step"] = int(max(counts, default=0))
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        states = dict(state_dict["state"])
        # timm advances only the group's count, and leaves a parameter's count as it was loaded.
        for group in state_dict["param_groups"]:
            counts = {i: int(states[i].get("step", 0)) for i in group["params"] if states.get(i)}
            since = max(group.get("step", 0) - max(counts.values(), default=0), 0)
            states.update({i: {**states[i], "step": count + since} for i, count in counts.items()})
        super().load_state_dict({**state_dict, "state": states})


def _look_up(group: dict[str, Any], name: str, choices: dict[Any, int]) -> int:
    if group[name] not in choices:
        raise ValueError(f"{name} is {group[name]!r}, but must be one of {list(choices)}")
    return choices[group[name]]


class Muon(FusedOptimizer):
    """torch.optim.Muon, with each matrix orthogonalized on only one rank.

    A group with "use_muon": False gets AdamW. It has the constructor's lr and weight_decay and
    AdamW's default betas and eps, unless it gives its own.

    `ns_dtype` is the type of the Newton-Schulz iteration. By default it is whichever of bfloat16
    and float32 is faster here.
    """

    _algorithm = Algorithm("pytorch/muon", _MOMENTUM, takes_matrices=True)
    _unsupported = AdamW._unsupported

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        ns_dtype: torch.dtype | None = None,
        max_grad_norm: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__(params, _defaults(locals()) | {"use_muon": True}, **options)

    def _add_named_group(self, group: dict[str, Any]) -> None:
        is_adamw = isinstance(group, dict) and not group.get("use_muon", True)
        if is_adamw:
            group.setdefault("betas", (0.9, 0.999))
            group.setdefault("eps", 1e-8)
        unwanted = [key for key in _MUON_OPTIONS.split() if is_adamw and key not in group]
        super()._add_named_group(group)
        for key in unwanted:
            del group[key]
        for param in [] if is_adamw else group["params"]:
            if param.ndim != 2:
                name = self._gradients.name_of(param)
                self.param_groups.pop()
                raise ValueError(
                    f"{name!r} has the shape {list(param.shape)}, but Muon takes only matrices; "
                    'put it in a group with "use_muon": False, which gets AdamW'
                )

    def _algorithm_of(self, group: dict[str, Any]) -> Algorithm:
        return self._algorithm if group["use_muon"] else AdamW._algorithm

    def _hyperparameters(self, group: dict[str, Any]) -> dict[str, Any]:
        if not group["use_muon"] and "betas" not in group:
            raise ValueError("a group's use_muon cannot change once the group has been added")
        if not group["use_muon"]:
            # OneCycleLR and CyclicLR write "momentum" into every group, in place of beta1.
            return _with_moments(group) | {"beta1": group.get("momentum", group["betas"][0])}
        if "betas" in group:
            raise ValueError(
                'a group with betas is for AdamW, so it must be added with "use_muon": False; '
                "Muon has momentum instead"
            )
        if len(group["ns_coefficients"]) != 3:
            raise ValueError(
                f"ns_coefficients is {group['ns_coefficients']}, but must have 3 values"
            )
        return {
            **_pick(group, "momentum", "nesterov", "eps", "ns_steps"),
            **dict(zip(("ns_a", "ns_b", "ns_c"), group["ns_coefficients"])),
            "adjust_lr": _look_up(group, "adjust_lr_fn", _ADJUSTMENTS),
            "ns_bits": _look_up(group, "ns_dtype", _NS_BITS),
        }


class SGD(FusedOptimizer):
    """torch.optim.SGD."""

    _algorithm = Algorithm("pytorch/sgd", _MOMENTUM)

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__(params, _defaults(locals()), **options)

    def _hyperparameters(self, group: dict[str, Any]) -> dict[str, Any]:
        return _pick(group, "momentum", "dampening", "nesterov")


def from_preset(name: str, params: Iterable[Any], **options: Any) -> FusedOptimizer:
    """Returns an optimizer with another library's defaults and formula, such as "optax/lamb".

    `options` are the arguments of the optimizer's class, and replace the preset's values.
    """

    def get(hyperparameter: str) -> float:
        value = ctypes.c_double()
        check(c.halay_preset_get(encode(name), encode(hyperparameter), ctypes.byref(value)))
        return value.value

    defaults: dict[str, Any] = {key: get(key) for key in ("lr", "weight_decay")}
    defaults["max_grad_norm"] = get("max_grad_norm") or None
    if math.isnan(options.get("weight_decay", defaults["weight_decay"])):
        raise ValueError(f"the preset {name!r} has no default weight_decay; give one")
    classes = {"adam": Adam, "adamw": AdamW, "lamb": Lamb, "muon": Muon, "sgd": SGD}
    kind: Any = classes[name.rpartition("/")[2].lower()]
    if kind not in (SGD, Muon):
        defaults |= {"betas": (get("beta1"), get("beta2")), "eps": get("eps")}
    if kind is Lamb:
        defaults |= {key: get(key) for key in _LAMB_OPTIONS.split()}
        defaults["bias_correction"] = bool(get("debias"))
    optimizer: FusedOptimizer = kind(params, **defaults | options, _preset=name)
    return optimizer

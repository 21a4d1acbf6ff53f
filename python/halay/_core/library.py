"""Loads libhalay and declares the functions that the package calls. Each call releases the GIL."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from ctypes import c_bool, c_char_p, c_double, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from halay._core import interrupts
from halay._core.errors import CANCELLED, exception_for

FOLDER = Path(__file__).parents[1]
# A type's index is its halay_dtype value.
DTYPES = ["float32", "float16", "bfloat16", "float64", "int8", "int16", "int32", "int64"]
DTYPES += ["uint8", "uint16", "uint32", "uint64", "bool"]

c = ctypes.CDLL(str(FOLDER / "lib/libhalay.so.0"))

# A key has one letter of _TYPES for the return type, then one for each argument.
_TYPES = dict(
    zip("bdilpszv", (c_bool, c_double, c_int, c_int64, c_void_p, c_char_p, c_size_t, None))
)
_SIGNATURES = {
    "s": "last_error",
    "sp": "optimizer_strategy",
    "b": "has_cuda",
    "bp": "allows_threads checkpoints_is_due should_stop",
    "idp": "schedule_constant",
    "idlp": "schedule_cosine",
    "iddddp": "schedule_polynomial",
    "iis": "fail",
    "ip": "rank size local_rank local_size cross_rank cross_size gpu_index shutdown wait "
    "shutdown_at_exit skip_batch withdraw_gradients request_stop checkpoints_wait "
    "checkpoints_close optimizer_remove_outfeeds optimizer_stash_state optimizer_restore_state "
    "process_set_remove timeline_stop optimizer_commit optimizer_roll_back optimizer_destroy "
    "param_ready param_mark_written expect_equal_gradients logs_create",
    "ipp": "init join poll step optimizer_add_group optimizer_set_stream param_set_group "
    "optimizer_set_loss_scale logs_average callbacks_create callbacks_add_lr_schedule "
    "on_train_begin on_batch_end on_epoch_end last_step_report sampler_next outfeed_dequeue",
    "ipd": "set_sample_weight",
    "ipi": "optimizer_broadcast bind_gpu",
    "ipl": "param_set_update_count on_epoch_begin on_batch_begin schedule_add_staircase",
    "ips": "timeline_start checkpoints_allow_change",
    "ipdp": "callbacks_add_lr_warmup",
    "ipll": "sampler_seek",
    "iplp": "schedule_rate",
    "ippp": "optimizer_add_outfeed",
    "ippz": "checkpoints_save_attached checkpoints_save_attached_if_due checkpoints_snapshot",
    "ipsd": "optimizer_set group_set",
    "ipsl": "schedule_add_warmup",
    "ipsp": "optimizer_get logs_get wait_unless_needed checkpoints_load optimizer_add_preset_group",
    "ipss": "checkpoints_require_same",
    "ipzp": "result outfeed_create",
    "issp": "preset_get",
    "ippzp": "process_set_add",
    "ipsdd": "logs_add",
    "ipspl": "param_read_state param_write_state outfeed_enqueue",
    "ipspp": "optimizer_create checkpoints_open checkpoints_load_attached checkpoints_get_blob",
    "ipspz": "optimizer_set_patterns checkpoints_set_blob",
    "ipzpp": "schedule_stepped",
    "ipzzp": "optimizer_set_gradients optimizer_set_weights outfeed_read",
    "ipllpp": "sampler_create",
    "ipsipipp": "optimizer_add_variable",
    "ipsipippp": "optimizer_adopt",
    "lp": "param_update_count optimizer_steps_taken sampler_steps_per_epoch",
    "ppz": "optimizer_group",
    "vp": "handle_free logs_destroy callbacks_destroy sampler_destroy schedule_destroy",
    "zpz": "outfeed_entry_count",
}
for _letters, _names in _SIGNATURES.items():
    for _name in _names.split():
        _function = getattr(c, f"halay_{_name}")
        _function.restype, *_function.argtypes = (_TYPES[letter] for letter in _letters)


def cuda_built() -> bool:
    return bool(c.halay_has_cuda())


def last_error() -> str:
    return str(c.halay_last_error().decode(errors="replace"))


def last_exception(status: int) -> BaseException:
    if status == CANCELLED and interrupts.consume_sigint():
        return KeyboardInterrupt()
    return exception_for(status, last_error())


def check(status: int) -> None:
    if interrupts.deferred:
        interrupts.raise_deferred()
    if status:
        raise last_exception(status)


def create(function: Any, *arguments: object) -> int:
    """Calls a function whose last argument receives a new handle, and returns the handle."""
    handle = c_void_p()
    check(function(*arguments, ctypes.byref(handle)))
    return handle.value or 0


def encode(text: str) -> bytes:
    if "\0" in text:
        raise ValueError(f"{text!r} has a NUL character")
    return text.encode(errors="surrogateescape")


def encode_list(texts: str | Iterable[str]) -> ctypes.Array[c_char_p]:
    """A lone string counts as a list of one, and not of its characters."""
    encoded = [encode(text) for text in ([texts] if isinstance(texts, str) else texts)]
    return (c_char_p * len(encoded))(*encoded)

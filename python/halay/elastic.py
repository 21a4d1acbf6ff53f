"""horovod's elastic states. A commit is a snapshot, from which halayrun restarts the script."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import pickle
import sys
from collections import deque
from collections.abc import Callable, Iterable
from functools import wraps
from importlib import import_module
from numbers import Number
from types import SimpleNamespace
from typing import Any

from halay._core import snapshots, world
from halay._core.errors import HorovodInternalError
from halay._core.library import c, check, create, encode

__all__ = ["HostsUpdatedInterrupt", "ObjectState", "State", "run"]

_state_numbers = itertools.count(1)
# A later state must not read these, since the first commit has dropped them.
_resumed_paths: set[str] = set()


class HostsUpdatedInterrupt(RuntimeError):
    """Programs may catch this. Halay never raises it, since it restarts the ranks instead."""


def _broadcast_object(value: Any) -> Any:
    front_end = sys.modules.get("halay.torch") or import_module("halay.numpy")
    return front_end.broadcast_object(value, 0, "an elastic state")


class _Snapshots:
    """Takes and loads one state's snapshots. Both calls are collective."""

    def __init__(self) -> None:
        self.number = 0  # States are numbered in the order in which they are first run.
        self.is_active = False
        self._context: world.Context | None = None
        self._counter = self._handle = 0
        self.latest = b""  # what rank 0 has committed or resumed from
        self.saved_names: set[str] = set()  # the attributes that save() has ever changed

    def handle(self) -> int:
        context = world.context_to_communicate()
        if context is not self._context:
            torch = sys.modules.get("torch")
            if torch and torch.cuda.is_initialized():
                context.bind_gpu(torch.cuda.current_device())
            self._context, self._counter = context, snapshots.create_step_counter(context)
            self._handle = create(c.halay_checkpoints_open, self._counter, None, None)
        return self._handle

    def has_progressed(self, data: bytes) -> bool:
        """halayrun ends a job that fails with no progress, so an idle commit must not count."""
        return bool(_broadcast_object(data != self.latest))

    def attach_state(self, data: bytes) -> None:
        setting = encode(snapshots.STATE_SETTING), encode(str(self.number))
        check(c.halay_checkpoints_require_same(self.handle(), *setting))
        snapshots.set_blob(self.handle(), data)
        self.latest = data

    def take(self, data: bytes) -> None:
        handle = self.handle()
        if self.has_progressed(data):
            check(c.halay_step(self._counter, None))
        self.attach_state(data)
        check(c.halay_checkpoints_snapshot(handle, None, 0))

    def load(self, path: str) -> None:
        check(c.halay_checkpoints_load(self.handle(), encode(path), None))


def _is_array(value: Any) -> bool:
    return type(value).__name__ in ("ndarray", "Tensor") and not getattr(value, "requires_grad", 0)


def _contents(value: Any) -> list[Any] | None:
    """Returns None unless the value is a container or a record."""
    if isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(value):
        value = getattr(value, "__dict__", None)
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, (list, tuple, set, deque)) else None


def _is_plain(value: Any) -> bool:
    if isinstance(value, (dict, list, tuple, set, deque)):
        return all(map(_is_plain, _contents(value) or []))
    is_scalar = isinstance(value, (Number, str, bytes)) or type(value).__module__ == "numpy"
    return value is None or is_scalar or _is_array(value)


class State:
    """A subclass implements save, restore and sync.

    A snapshot has rank 0's attributes that save() assigns or fills, and those that hold only plain
    data. After a restart they are put back, and restore() is called.
    """

    def __init__(
        self,
        bcast_object: Callable[[Any], Any] | None = None,
        get_rank: Callable[[], int] | None = None,
    ) -> None:
        self._bcast_object, self._rank = bcast_object or _broadcast_object, get_rank or world.rank
        self._reset_callbacks: list[Callable[[], object]] = []
        self._snapshots = _Snapshots()

    def save(self) -> None:
        """Keeps a copy of the state in this process."""
        raise NotImplementedError

    def restore(self) -> None:
        """Goes back to the latest commit."""
        raise NotImplementedError

    def sync(self) -> None:
        """Collective. Gives every rank the state of rank 0."""
        raise NotImplementedError

    def reset(self) -> None:
        """Runs after a restart, before the reset callbacks."""

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """The callbacks run after a restart, once the state has been restored."""
        self._reset_callbacks.extend(callbacks)

    def on_reset(self) -> None:
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def commit(self) -> None:
        """Collective. If the hosts are about to change, halayrun ends the process in this call."""
        if not self._snapshots.is_active:
            self.save()
            return
        had_sigterm = snapshots.has_sigterm
        self._snapshots.take(self._pickle_after(self.save))
        if had_sigterm:
            snapshots.end_by_sigterm()

    def check_host_updates(self) -> None:
        """Collective. Commits if the hosts are about to change."""
        if self._snapshots.is_active and _broadcast_object(snapshots.is_restart_requested()):
            self.commit()

    # ---- Snapshots.

    def _names_outside_snapshots(self) -> set[str]:
        return {"_reset_callbacks"}

    def _shallow_copies(self) -> dict[str, list[Any]]:
        names = vars(self).keys() - self._names_outside_snapshots()
        return {
            name: [one, *(_contents(one) or [])]
            for name, one in vars(self).items()
            if name in names
        }

    def _pickle_after(self, save: Callable[[], object]) -> bytes:
        import cloudpickle

        before = self._shallow_copies()
        save()
        if world.rank() != 0:
            return b""
        assigned, plain = {}, {}
        for name, after in self._shallow_copies().items():
            if list(map(id, after)) != list(map(id, before.get(name, []))):
                self._snapshots.saved_names.add(name)
            if name in self._snapshots.saved_names:
                assigned[name] = after[0]
            elif _is_plain(after[0]):
                plain[name] = after[0]
        return bytes(cloudpickle.dumps((assigned, plain)))

    def _unpickle(self, data: bytes) -> None:
        """The program may hold a container or an array itself, so those are filled in place."""
        assigned, plain = pickle.loads(data)
        self._snapshots.saved_names.update(assigned)
        for name, value in plain.items():
            own: Any = vars(self).get(name)
            if type(own) is type(value) and isinstance(own, (dict, list, set)):
                own.clear()
                own.extend(value) if isinstance(own, list) else own.update(value)
            elif _is_array(own) and _is_array(value) and own.shape == value.shape:
                own[...] = value
            else:
                assigned[name] = value
        vars(self).update(assigned)

    def _has_loaded_checkpoint(self) -> bool:
        """Whether the script has resumed from disk, so that it can do without a lost snapshot."""
        return False

    def _resume(self, path: str) -> None:
        self._snapshots.load(path)
        self._unpickle(snapshots.get_blob(self._snapshots.handle()))
        self._restore_resumed()

    def _restore_resumed(self) -> None:
        self.restore()
        self.on_reset()
        self._snapshots.latest = self._pickle_after(self.save)

    def _begin(self) -> None:
        own = self._snapshots
        if own.number:
            self.sync()
            return
        own.number, path = next(_state_numbers), snapshots.path_to_resume()
        saved_number = snapshots.state_number_in(path) if path and path not in _resumed_paths else 0
        # An earlier state's training is repeated, and must not replace a later state's snapshot.
        own.is_active = snapshots.are_kept() and own.number >= saved_number
        if path and own.number == saved_number:
            _resumed_paths.add(path)
            self._resume(path)
            return
        self.sync()
        loss = snapshots.describe_loss()
        if loss and own.number == 1 and not self._has_loaded_checkpoint():
            raise HorovodInternalError(f"{loss}, and the script has loaded no checkpoint from disk")


def _copy_values(values: dict[str, Any]) -> dict[str, Any]:
    copies: dict[str, Any] = {}
    memo: dict[int, Any] = {}
    for name, value in values.items():
        try:
            copies[name] = copy.deepcopy(value, memo)
        except TypeError as error:
            raise TypeError(f"the state cannot keep a copy of {name!r}: {error}") from error
    return copies


class ObjectState(State):
    """Each keyword becomes an attribute, whose value is any object that can be pickled."""

    def __init__(
        self,
        bcast_object: Callable[[Any], Any] | None = None,
        get_rank: Callable[[], int] | None = None,
        **values: Any,
    ) -> None:
        super().__init__(bcast_object, get_rank)
        vars(self).update(values)
        self._saved_state = _copy_values(values)

    def _names_outside_snapshots(self) -> set[str]:
        """The values are in _saved_state already."""
        return super()._names_outside_snapshots() | self._saved_state.keys()

    def _values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._saved_state}

    def save(self) -> None:
        self._saved_state = _copy_values(self._values())

    def restore(self) -> None:
        vars(self).update(copy.deepcopy(self._saved_state))

    def sync(self) -> None:
        if self._saved_state:
            vars(self).update(self._bcast_object(self._values()))
        self.save()


def run(func: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a function whose first argument is a State.

    A call first syncs the state or, after a restart, restores the latest commit and runs the reset
    callbacks. Every rank runs the script from its top after each change of hosts.
    """

    @wraps(func)
    def run_with_state(state: State, *arguments: Any, **keywords: Any) -> Any:
        with snapshots.deferring_sigterm():
            state._begin()
            return func(state, *arguments, **keywords)

    return run_with_state

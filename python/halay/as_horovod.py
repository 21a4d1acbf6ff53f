"""`import halay.as_horovod` makes `horovod` and its submodules mean Halay's."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from importlib import import_module, metadata
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import halay
from halay import _common

_VERSION = "0.28.1"  # the release of Horovod whose interface Halay has
# Libraries also import from these inner modules of Horovod. Each gets the names of some of Halay's.
_INNER_MODULES = {
    "horovod.runner": ["halay"],
    "horovod.common": [],
    "horovod.common.elastic": ["halay.elastic"],
    "horovod.common.exceptions": ["halay._core.errors", "halay.elastic"],
    "horovod.common.process_sets": ["halay._core.process_sets"],
    "horovod.common.util": [],
    "horovod.tensorflow.compression": ["halay.tensorflow._compression"],
    "horovod.tensorflow.elastic": ["halay.elastic"],
    "horovod.tensorflow.functions": ["halay.tensorflow"],
    "horovod.tensorflow.mpi_ops": ["halay.tensorflow"],
    "horovod.torch.compression": ["halay._core.compression"],
    "horovod.torch.elastic": ["halay.torch.elastic"],
    "horovod.torch.elastic.sampler": ["halay.torch.elastic"],
    "horovod.torch.elastic.state": ["halay.torch.elastic"],
    "horovod.torch.functions": ["halay.torch"],
    "horovod.torch.mpi_ops": ["halay.torch"],
    "horovod.torch.optimizer": ["halay.torch"],
    "horovod.torch.sync_batch_norm": ["halay.torch"],
}


def _halay_name(name: str) -> str:
    return "halay" + name.removeprefix("horovod")


def _exists(name: str) -> bool:
    try:
        return name in _INNER_MODULES or find_spec(_halay_name(name)) is not None
    except ModuleNotFoundError:  # Halay has no package for the name's parent.
        return False


def _util_functions() -> dict[str, Any]:
    """Returns horovod.common.util's questions about the build, which all take `verbose`."""
    built = {name: query for name, query in vars(_common).items() if name.endswith("_built")}
    return {
        **{name: lambda verbose=False, query=query: query() for name, query in built.items()},
        "gpu_available": lambda framework, verbose=False: _common.cuda_built(),
        "extension_available": lambda framework, verbose=False: _exists(f"horovod.{framework}"),
    }


class _Distribution(metadata.Distribution):
    """Answers importlib.metadata.version("horovod"), by which libraries look for Horovod."""

    def read_text(self, filename: str) -> str | None:
        return f"Name: horovod\nVersion: {_VERSION}\n" if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Any:
        return metadata.distribution("halay").locate_file(path)


class _Importer:
    """A finder and loader for sys.meta_path, so that no framework is imported before its use."""

    def find_distributions(self, context: Any = None) -> Iterator[_Distribution]:
        if getattr(context, "name", None) == "horovod":
            yield _Distribution()

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] != "horovod" or not _exists(name):
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python makes an ordinary module."""

    def exec_module(self, module: ModuleType) -> None:
        name, members = module.__name__, vars(module)
        if name == "horovod":
            members.update(run=halay.run, __version__=_VERSION)
        elif name == "horovod.common.util":
            members.update(_util_functions())
        elif name in _INNER_MODULES:
            for source in map(import_module, _INNER_MODULES[name]):
                members.update(item for item in vars(source).items() if item[0][0] != "_")
        else:
            sys.modules[name] = import_module(_halay_name(name))
            # As in Horovod, `hvd.mpi_ops` and its like then need no import of their own.
            for inner in _INNER_MODULES:
                if inner.rpartition(".")[0] == name:
                    import_module(inner)


if "horovod" in sys.modules:
    raise ImportError("Horovod itself is imported already; import halay.as_horovod before it")
sys.meta_path.insert(0, _Importer())
# Libraries test this variable to learn whether horovodrun has started them.
if "HALAY_RANK" in os.environ:
    os.environ.setdefault("HOROVOD_RANK", os.environ["HALAY_RANK"])

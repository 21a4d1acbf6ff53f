"""Keeps torch.compile out of code that hands addresses to the library."""

from functools import wraps
from typing import Any, Callable, TypeVar, cast

import torch

F = TypeVar("F", bound=Callable[..., Any])

# Before PyTorch 2.3, is_compiling had only the private name.
is_compiling = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling


def eagerly(function: F) -> F:
    """Like torch.compiler.disable, but a program that never compiles pays no import or overhead."""

    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        chosen = torch.compiler.disable(function) if is_compiling() else function
        return chosen(*arguments, **keywords)

    return cast(F, call)

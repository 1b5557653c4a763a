"""A kernel is a plain PyTorch function for which this process may have chosen a fused form."""

from collections.abc import Callable
from functools import update_wrapper
from typing import Any, Generic, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

# Takes the plain function's arguments. It returns NotImplemented for those that its operator cannot take.
Fused = Callable[..., Any]


class Kernel(Generic[P, R]):
    def __init__(self, plain: Callable[P, R]) -> None:
        update_wrapper(self, plain)
        self.name, self.plain = plain.__name__, plain
        self.fused: Fused | None = None  # the form in use
        self.builtin: Fused | None = None  # torch's own

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        result = self.fused(*args, **kwargs) if self.fused else NotImplemented
        return self.plain(*args, **kwargs) if result is NotImplemented else result

    def fused_by_torch(self, form: Fused) -> Fused:
        """Decorates the form that torch itself provides, which is in use until a choice is made."""
        self.fused = self.builtin = form
        return form


KERNELS: dict[str, Kernel] = {}


def kernel(plain: Callable[P, R]) -> Kernel[P, R]:
    """Decorates the plain form, which defines the mathematics."""
    KERNELS[plain.__name__] = made = Kernel(plain)
    return made

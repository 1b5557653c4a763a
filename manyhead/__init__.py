"""Hydra-composed LLM training experiments. The names below come from `manyhead.api`, at their first use."""

TYPE_CHECKING = False  # every worker imports this file, and `typing` takes time
if TYPE_CHECKING:
    from manyhead.api import *  # noqa: F403

__all__ = [
    *("Refusal", "Run", "RunFailed", "Sweep"),
    *("compare", "compose", "launch", "open_run", "open_sweep", "report", "runs", "sweep"),
]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'manyhead' has no attribute {name!r}")
    from manyhead import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return __all__

"""Make a PyTorch network cheaper, under a budget of FLOPs, parameters or latency.

The names in `__all__` are the whole public interface. They load on first use, so that the
command line starts without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cafenet.errors import InputError, TrainingDiverged
from cafenet.internals import require_internals

if TYPE_CHECKING:
    from cafenet.api import evaluate, export, load, retrain, run, search, shrink
    from cafenet.zoo import create_model
    from supernet.network import Supernet
    from supernet.rules.operation import register_rule

__all__ = [
    "InputError",
    "Supernet",
    "TrainingDiverged",
    "create_model",
    "evaluate",
    "export",
    "load",
    "register_rule",
    "retrain",
    "run",
    "search",
    "shrink",
]

_HOMES = {
    "Supernet": "supernet.network",
    "create_model": "cafenet.zoo",
    "evaluate": "cafenet.api",
    "export": "cafenet.api",
    "load": "cafenet.api",
    "register_rule": "supernet.rules.operation",
    "retrain": "cafenet.api",
    "run": "cafenet.api",
    "search": "cafenet.api",
    "shrink": "cafenet.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'cafenet' has no attribute {name!r}")
    require_internals()
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__

"""The internal packages have short names, which a user's own `search.py` can shadow."""

import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path

_PACKAGES = ("flops", "search", "supernet")
_ROOT = Path(__file__).resolve().parent.parent


def import_internals() -> None:
    """For the command line: take the packages from beside this one, whatever `sys.path` holds."""
    for name in _PACKAGES:
        spec = PathFinder.find_spec(name, [str(_ROOT)])
        if name not in sys.modules and spec and spec.loader:
            sys.modules[name] = module_from_spec(spec)
            spec.loader.exec_module(sys.modules[name])


def require_internals() -> None:
    """For the library, which must leave the user's imports alone: name the file in the way."""
    for name in _PACKAGES:
        if name in sys.modules:
            origin = getattr(sys.modules[name], "__file__", None)
        else:
            origin = getattr(find_spec(name), "origin", None)
        if origin is None:
            # A plain folder of that name, such as one for results, is no code of the user's.
            sys.modules.pop(name, None)
        elif Path(origin).resolve().parent != _ROOT / name:
            raise ImportError(f"{origin} hides CafeNet's internal package {name!r}. Rename it.")
    import_internals()

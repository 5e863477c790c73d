"""Send a module's calls along another route, without a change to its class or to any name.

Unlike a hook, a route also takes direct calls of `forward`, and may skip the module's own.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import nn

Route = Callable[..., Any]
"""Takes the `forward` that it stands before, and then the arguments of the call."""


@dataclass(frozen=True)
class _Router:
    """A module's `forward` while it has routes. One that was taken earlier keeps those it had."""

    __wrapped__: Callable[..., Any]
    """The module's own. Under this name, `inspect.signature` finds it."""
    was_wrapped: bool
    lasting: Route | None = None
    nested: tuple[Route, ...] = ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        forward = self.__wrapped__
        for route in filter(None, [self.lasting, *self.nested]):
            forward = partial(route, forward)
        return forward(*args, **kwargs)


@contextmanager
def routed(module: nn.Module, route: Route) -> Iterator[None]:
    """Within the block, calls take `route`, and from there the routes that the module had."""
    before = _router(module)
    _install(module, replace(before, nested=(*before.nested, route)))
    try:
        yield
    finally:
        _install(module, before)


def set_route(module: nn.Module, route: Route | None) -> Route | None:
    """Its one lasting route, which comes last. Returns the one that it replaces."""
    before = _router(module)
    _install(module, replace(before, lasting=route))
    return before.lasting


def own_forward(module: nn.Module) -> Callable[..., Any]:
    """Without its routes."""
    return _router(module).__wrapped__


def _router(module: nn.Module) -> _Router:
    forward = module.forward
    return forward if isinstance(forward, _Router) else _Router(forward, "forward" in vars(module))


def _install(module: nn.Module, router: _Router) -> None:
    if router.lasting or router.nested:
        vars(module)["forward"] = router
    elif router.was_wrapped:
        vars(module)["forward"] = router.__wrapped__
    else:
        vars(module).pop("forward", None)

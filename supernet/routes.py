"""Send a module's calls along another route, without a change to its class or to any name.

Unlike a hook, a route also takes direct calls of `forward`, and may skip the module's own.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

from torch import nn

Route = Callable[..., Any]
"""Takes the `forward` that it stands before, and then the arguments of the call."""


class _Router:
    """A module's `forward` for as long as it has a route."""

    def __init__(self, module: nn.Module) -> None:
        # Under this name, `inspect.signature` finds the module's own arguments.
        self.__wrapped__, self.was_wrapped = module.forward, "forward" in vars(module)
        self.lasting: Route | None = None
        self.nested: list[Route] = []

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        routes = filter(None, [self.lasting, *self.nested])
        forward = reduce(lambda inner, route: partial(route, inner), routes, self.__wrapped__)
        return forward(*args, **kwargs)


@contextmanager
def routed(module: nn.Module, route: Route) -> Iterator[None]:
    """Within the block, calls take `route`, and from there the routes that the module had."""
    router = _router(module)
    router.nested.append(route)
    try:
        yield
    finally:
        router.nested.pop()
        _release(module, router)


def set_route(module: nn.Module, route: Route | None) -> Route | None:
    """Its one lasting route, which comes last. Returns the one that it replaces."""
    router = _router(module)
    before, router.lasting = router.lasting, route
    _release(module, router)
    return before


def _router(module: nn.Module) -> _Router:
    if not isinstance(vars(module).get("forward"), _Router):
        vars(module)["forward"] = _Router(module)
    return vars(module)["forward"]


def _release(module: nn.Module, router: _Router) -> None:
    if not (router.lasting or router.nested):
        del vars(module)["forward"]
        if router.was_wrapped:
            vars(module)["forward"] = router.__wrapped__

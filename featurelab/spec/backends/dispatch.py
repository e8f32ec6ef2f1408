"""Dispatch on an operator's type."""

from collections.abc import Callable
from typing import Any, TypeVar

from featurelab.errors import FeaturelabError
from featurelab.spec.ops import Op

Function = TypeVar("Function", bound=Callable[..., Any])


class UnsupportedOperator(FeaturelabError):
    """The error raised when a backend has no function registered for an operator type."""


class Dispatcher:
    """A backend's registry of functions, keyed by exact operator type; subclasses do not match."""

    def __init__(self, backend_name: str) -> None:
        self._backend_name = backend_name
        self._functions: dict[type[Op], Callable[..., Any]] = {}

    def register(self, *op_types: type[Op]) -> Callable[[Function], Function]:
        """Return a decorator that registers a function for `op_types`."""

        def register_function(function: Function) -> Function:
            self._functions.update(dict.fromkeys(op_types, function))
            return function

        return register_function

    def get_function(self, node: Op) -> Callable[..., Any]:
        if (function := self._functions.get(type(node))) is None:
            raise UnsupportedOperator(
                f"the {self._backend_name} backend does not support the operator "
                f"{node.name!r} ({type(node).__name__})"
            )
        return function

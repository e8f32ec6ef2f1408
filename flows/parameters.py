"""Declare flow parameters from a settings model, and validate path parameters."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args, get_origin

from pydantic import BaseModel, Field

from featurelab.errors import FeaturelabError

Function = TypeVar("Function", bound=Callable[..., Any])


def declare_parameters(model: type[BaseModel]) -> Callable[[Function], Function]:
    """Return a decorator that declares one keyword parameter per field of `model`.

    Every parameter defaults to None, which selects the default of the preset or of `model`.
    """

    def set_signature(function: Function) -> Function:
        annotations = {
            name: Annotated[
                _get_parameter_type(field.annotation) | None, Field(description=field.description)
            ]
            for name, field in model.model_fields.items()
        }
        parameter_kind = inspect.Parameter.KEYWORD_ONLY
        function.__annotations__ = annotations
        function.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
            [
                inspect.Parameter(name, parameter_kind, default=None, annotation=annotation)
                for name, annotation in annotations.items()
            ]
        )
        return function

    return set_signature


def _get_parameter_type(annotation: Any) -> Any:
    """Return the flow parameter type for a settings field of type `annotation`.

    Prefect's `-p` parses `1` as a number and `a,b` as a string; `Settings` converts both to lists.
    """
    if get_origin(annotation) is list:
        return list[str | int] | str | int
    return str if "Path" in str(get_args(annotation) or annotation) else annotation


def require_absolute_paths(**paths: str | None) -> None:
    for name, path in paths.items():
        if path and "://" not in path and not Path(path).expanduser().is_absolute():
            raise FeaturelabError(
                f"{name}={path} is a relative path, and a flow runs in a different working "
                "directory; pass an absolute path"
            )

"""Import a custom model's factory function, and detect changes in its source code."""

import ast
import importlib
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import cache_from_source, find_spec
from pathlib import Path
from typing import Any
from uuid import uuid4

from featurelab.io.storage import compute_file_digest, compute_json_digest

ModelFactory = Callable[[int], Any]
_REGISTERED_FACTORIES: dict[str, ModelFactory] = {}
_IMPORTED_DIGESTS: dict[str, str] = {}  # code digest at import time, by model name


@contextmanager
def register_factory(factory: ModelFactory) -> Iterator[str]:
    """Register `factory` in this process for the duration of the block, and yield its name."""
    _REGISTERED_FACTORIES[factory_name := f"estimator:_{uuid4().hex[:8]}"] = factory
    try:
        yield factory_name
    finally:
        del _REGISTERED_FACTORIES[factory_name]


def compute_model_code_digest(name: str) -> str:
    """Return a source code digest of the model `name`.

    The digest covers the model's top-level package, and the sibling modules that it imports.
    """
    source_files = [
        file for package_files in _find_source_files(name).values() for file in package_files
    ]
    return compute_json_digest(sorted(map(compute_file_digest, source_files)))[:12]


def load_factory(name: str) -> tuple[ModelFactory, str]:
    """Return the factory `name` and its code digest, reimporting the code if it has changed."""
    code_digest, (module_name, _, function_name) = (
        compute_model_code_digest(name),
        name.partition(":"),
    )
    if _IMPORTED_DIGESTS.setdefault(name, code_digest) != code_digest:
        for package, source_files in _find_source_files(name).items():
            for loaded_name in [
                imported_name
                for imported_name in sys.modules
                if imported_name.partition(".")[0] == package
            ]:
                del sys.modules[loaded_name]
            for file in source_files:  # bytecode is invalidated only by size and mtime in seconds
                Path(cache_from_source(file)).unlink(missing_ok=True)
        _IMPORTED_DIGESTS[name] = code_digest
    return _REGISTERED_FACTORIES.get(name) or getattr(
        importlib.import_module(module_name), function_name
    ), code_digest


def _find_source_files(name: str) -> dict[str, list[Path]]:
    """Return the source files of the model `name`, keyed by top-level package."""
    if name in _REGISTERED_FACTORIES:
        return {}
    importlib.invalidate_caches()
    top_package = name.partition(":")[0].partition(".")[0]
    if not (
        module_spec := sys.modules[top_package].__spec__
        if top_package in sys.modules
        else find_spec(top_package)
    ):
        raise ModuleNotFoundError(
            f"no module named {top_package!r}; install it, or add it to PYTHONPATH"
        )
    import_directory = Path(
        next(iter(module_spec.submodule_search_locations or [module_spec.origin or ""]))
    ).parent
    is_installed = any(
        map(import_directory.is_relative_to, map(sysconfig.get_path, ("purelib", "stdlib")))
    )
    files_by_package, pending_packages = dict[str, list[Path]](), [top_package]
    while pending_packages:
        if (package := pending_packages.pop()) not in (*files_by_package, "featurelab"):
            source_files = [
                *import_directory.glob(f"{package}.py"),
                *import_directory.glob(f"{package}/**/*.py"),
            ]
            files_by_package |= {package: source_files} if source_files else {}
            pending_packages += (
                []
                if is_installed
                else [
                    imported_name
                    for file in source_files
                    for imported_name in _iter_imported_packages(file)
                ]
            )
    return files_by_package


def _iter_imported_packages(file: Path) -> Iterator[str]:
    for node in ast.walk(ast.parse(file.read_bytes(), file)):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]

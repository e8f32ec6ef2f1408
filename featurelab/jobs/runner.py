"""The job runner protocol, a sequential runner, and log redirection."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol


class Runnable(Protocol):
    @property
    def name(self) -> str: ...

    def __call__(self) -> None: ...


@dataclass(frozen=True)
class Step:
    """An idempotent task, which needs no job manifest."""

    name: str
    function: Callable[[], Any]

    def __call__(self) -> None:
        self.function()


class Runner(Protocol):
    def run_jobs(self, stage: str, jobs: Sequence[Runnable]) -> None:
        """Run `jobs`, possibly concurrently, and block until all have finished."""


class SequentialRunner:
    """A runner that executes jobs sequentially in this process, and prints no output.

    The CLI adds progress bars, and flows add Prefect tasks.
    """

    def run_jobs(self, stage: str, jobs: Sequence[Runnable]) -> None:
        for job in jobs:
            job()


@contextmanager
def redirect_log_messages(callback: Callable[[str], None]) -> Iterator[None]:
    """Redirect featurelab's log messages to `callback` exclusively, within the context."""

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            callback(record.getMessage())

    logger = logging.getLogger("featurelab")
    previous_level, previous_propagate, logger.propagate = logger.level, logger.propagate, False
    logger.setLevel(logging.INFO)
    logger.addHandler(handler := Handler())
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
        logger.propagate = previous_propagate

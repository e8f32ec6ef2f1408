"""A distributed lock on a registered model name.

MLflow has no compare-and-set for aliases. Each process therefore sets a unique lock tag on the
model, and proceeds only if it then reads no other lock tag. If two processes set tags concurrently,
at least one reads both.
"""

import os
import random
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from featurelab.registry.client import ALREADY_EXISTS, suppress_mlflow_error

LOCK_TAG_PREFIX = "featurelab.lock."
LOCK_TIMEOUT_SECONDS = 60  # the lock is held for only a few requests
MAX_BACKOFF_SECONDS = 2
_PROCESS_TOKEN = uuid.uuid4().hex[:12]


@contextmanager
def lock_model(client: MlflowClient, name: str) -> Iterator[None]:
    """Hold the lock on the registered model `name`, creating the model if necessary."""
    with suppress_mlflow_error(ALREADY_EXISTS):
        client.create_registered_model(name, description="Cross specs from featurelab.")
    # The tag is stable per thread, so a retry after a lost response reuses it.
    lock_tag = f"{LOCK_TAG_PREFIX}{_PROCESS_TOKEN}_{os.getpid()}_{threading.get_ident()}"
    first_seen_times: dict[str, float] = {}  # local times, since clocks differ between machines
    delay_seconds = 0.1
    try:
        while competing_tags := _set_lock_tag(client, name, lock_tag):
            _clear_lock_tag(client, name, lock_tag)
            for competing_tag, token in competing_tags.items():
                first_seen_time = first_seen_times.setdefault(token, time.monotonic())
                if time.monotonic() - first_seen_time > LOCK_TIMEOUT_SECONDS:
                    _clear_lock_tag(client, name, competing_tag)
            delay_seconds = min(2 * delay_seconds, MAX_BACKOFF_SECONDS)
            time.sleep(random.SystemRandom().uniform(0, delay_seconds))
        yield
    finally:
        _clear_lock_tag(client, name, lock_tag)


def _set_lock_tag(client: MlflowClient, name: str, lock_tag: str) -> dict[str, str]:
    """Set `lock_tag` on model `name` to a random token, and return the competing lock tags."""
    client.set_registered_model_tag(name, lock_tag, uuid.uuid4().hex)
    tags = client.get_registered_model(name).tags
    return {
        tag_key: tags[tag_key]
        for tag_key in tags
        if tag_key.startswith(LOCK_TAG_PREFIX) and tag_key != lock_tag and tags[tag_key]
    }


def _clear_lock_tag(client: MlflowClient, name: str, tag: str) -> None:
    client.set_registered_model_tag(name, tag, "")
    with suppress(MlflowException):  # optional cleanup; some servers forbid deletion
        client.delete_registered_model_tag(name, tag)

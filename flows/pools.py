"""A deployment's work pool, work queue and container image."""

import asyncio
import json
import re
from contextlib import suppress
from typing import Any

from featurelab.errors import FeaturelabError

REFRESH_POOL_SUFFIX = "-refresh"


def find_pool(name: str) -> Any:
    """Return the Prefect work pool `name`, or None if the pool does not exist."""
    from prefect import get_client
    from prefect.exceptions import ObjectNotFound

    with get_client(sync_client=True) as client, suppress(ObjectNotFound):
        return client.read_work_pool(name)
    return None


def create_queue(deployment_name: str, pool_name: str) -> str:
    """Create a work queue for `deployment_name` in `pool_name`, and return the queue name.

    The queue has a concurrency limit of 1. The limit is not set on the deployment, because a
    deployment limit cancels a run when the server restarts.
    """
    from prefect import get_client
    from prefect.exceptions import ObjectAlreadyExists

    queue_name = deployment_name.replace("/", "-")

    async def send_request() -> None:
        async with get_client() as client:
            await client.create_work_queue(
                queue_name, concurrency_limit=1, work_pool_name=pool_name
            )

    with suppress(ObjectAlreadyExists):
        asyncio.run(send_request())
    return queue_name


def add_image(pool: Any, job_variables: dict[str, Any], image: str | None) -> dict[str, Any]:
    """Return `job_variables`, with `image` added if it is set.

    Raise if `pool` has no image variable for `image`, or would run an image without featurelab.
    """
    job_configuration = json.dumps(pool.base_job_template.get("job_configuration", {}))
    takes_image = re.search(r"{{\s*image\s*}}", job_configuration)
    if image and not takes_image:
        raise FeaturelabError(
            f"--image {image} has no effect: the job template of the {pool.type} pool "
            f"{pool.name!r} has no image variable"
        )
    if image:
        return job_variables | {"image": image}
    variable_schemas = pool.base_job_template.get("variables", {}).get("properties", {})
    variable_values = {
        name: schema.get("default") for name, schema in variable_schemas.items()
    } | job_variables
    is_stock_image = re.search(r"(^|/)prefecthq/prefect\b|^$", variable_values.get("image") or "")
    installs_packages = variable_values.get("pip_packages") or (
        "EXTRA_PIP_PACKAGES" in job_configuration + json.dumps(variable_values)
    )
    if takes_image and is_stock_image and not installs_packages:
        raise FeaturelabError(
            f"the {pool.type} pool {pool.name!r} would run Prefect's default image, which does not "
            "contain featurelab; pass --image, or set the pool's default image"
        )
    return job_variables

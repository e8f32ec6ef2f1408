"""An adapter that gives Unity Catalog the interface of MLflow's model registry."""

import itertools
import re
from typing import Any

from mlflow import MlflowClient

from featurelab.errors import FeaturelabError

TAG_PREFIX = "featurelab"
FILTER_CONDITION = re.compile(r"(?:tags\.`(.+?)`|(\w+)) = '(.*?)'")


def is_unity(registry_uri: str) -> bool:
    return registry_uri.startswith("databricks-uc")


def _escape_tag_key(key: str) -> str:
    """Return `key` with "." replaced by "__".

    Unity Catalog reserves `. , - = / :` in tag keys; only `.` occurs in featurelab's keys.
    """
    return key.replace(".", "__")


def _unescape_tag_keys(entity: Any) -> Any:
    for key in [key for key in entity._tags if key.startswith(_escape_tag_key(f"{TAG_PREFIX}."))]:
        entity._tags[key.replace("__", ".")] = entity._tags.pop(key)
    return entity


class UnityClient(MlflowClient):
    def create_registered_model(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return super().create_registered_model(_validate_model_name(name), *args, **kwargs)

    def get_registered_model(self, name: str) -> Any:
        return _unescape_tag_keys(super().get_registered_model(_validate_model_name(name)))

    def get_model_version(self, name: str, version: str) -> Any:
        return _unescape_tag_keys(super().get_model_version(name, version))

    def get_model_version_by_alias(self, name: str, alias: str) -> Any:
        return _unescape_tag_keys(super().get_model_version_by_alias(name, alias))

    def create_model_version(self, name: str, source: str, run_id: Any, tags: Any) -> Any:  # type: ignore[override]
        escaped_tags = {_escape_tag_key(key): value for key, value in tags.items()}
        return _unescape_tag_keys(super().create_model_version(name, source, run_id, escaped_tags))

    def set_model_version_tag(self, name: str, version: str, key: str, value: str) -> None:  # type: ignore[override]
        super().set_model_version_tag(name, version, _escape_tag_key(key), value)

    def set_registered_model_tag(self, name: str, key: str, value: str) -> None:
        super().set_registered_model_tag(name, _escape_tag_key(key), value)

    def delete_registered_model_tag(self, name: str, key: str) -> None:
        super().delete_registered_model_tag(name, _escape_tag_key(key))

    def search_model_versions(  # type: ignore[override]
        self, filter_string: str, max_results: int, order_by: Any
    ) -> list[Any]:
        """Return up to `max_results` versions that match `filter_string`, newest first.

        Unity Catalog's search is unordered, filters only by name, and returns no tags.
        """
        conditions = FILTER_CONDITION.findall(filter_string)
        attribute_filters = {
            attribute_name: value for _, attribute_name, value in conditions if attribute_name
        }
        tag_filters = {key: value for key, _, value in conditions if key}
        model_name, versions, page_token = attribute_filters["name"], [], None
        while page_token != "":
            page = super().search_model_versions(f"name = '{model_name}'", page_token=page_token)
            versions += [
                version
                for version in page
                if attribute_filters.get("run_id", version.run_id) == version.run_id
            ]
            page_token = page.token or ""
        sorted_versions = sorted(versions, key=lambda version: -int(version.version))
        tagged_versions = (
            self.get_model_version(model_name, version.version) for version in sorted_versions
        )
        return list(
            itertools.islice(
                (
                    version
                    for version in tagged_versions
                    if tag_filters.items() <= version.tags.items()
                ),
                max_results,
            )
        )


def _validate_model_name(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9_-]+(\.[a-z0-9_-]+){2}", name):
        raise FeaturelabError(
            f"Unity Catalog needs a lower-case --name such as catalog.schema.model, not {name!r}"
        )
    return name

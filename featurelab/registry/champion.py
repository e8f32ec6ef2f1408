"""Register specs in MLflow's model registry, and manage the `champion` alias."""

import itertools
import json
from dataclasses import dataclass

from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion

from featurelab.data.profile import RunProfile
from featurelab.errors import FeaturelabError
from featurelab.evaluation.results import Promotion
from featurelab.registry.client import (
    CUTOFF_TAG,
    DOES_NOT_EXIST,
    LINEAGE_TAG,
    find_latest_state,
    list_latest_versions,
    suppress_mlflow_error,
)
from featurelab.registry.labels import CHAMPION_ALIAS, Label, validate_label
from featurelab.registry.locking import lock_model
from featurelab.registry.records import get_tag_limit, read_record, write_record
from featurelab.spec.cross_spec import CrossSpec
from featurelab.spec.frames import DIGEST_KEY

HISTORY_TAG = "featurelab.earlier_champions"
PINNED_TAG = "featurelab.held"
DECISION_TAG = "featurelab.decision"
PLACEMENT_TAG = "featurelab.placement"
PROFILE_TAG = "featurelab.profile"
MAX_COMPARED_RUNS = 5
MIN_MISSING_FRACTION = 0.01  # smaller fractions are not stored
MAX_SEARCHED_VERSIONS = 100  # to find those runs, since each refresh also creates a version
MAX_CHAMPION_HISTORY = 200  # the number of previous champions that are stored
EFFECTS_ARTIFACT = "effects.json"  # a run artifact, next to the spec

Effects = dict[str, list[float]]  # by cross: the log-odds that each of its outputs adds


@dataclass(frozen=True)
class Champion:
    name: str
    version: int
    run_id: str
    digest: str
    placement: str  # the network input that received the crosses
    is_pinned: bool  # manually selected over a newer version
    lineage: str = ""  # empty unless the spec has history features

    @property
    def model_uri(self) -> str:
        return f"models:/{self.name}/{self.version}"


def find_champion(client: MlflowClient, name: str) -> Champion | None:
    with suppress_mlflow_error(DOES_NOT_EXIST):
        registered_model = client.get_registered_model(name)
        if CHAMPION_ALIAS in registered_model.aliases:
            champion_version = client.get_model_version(
                name, registered_model.aliases[CHAMPION_ALIAS]
            )
            return Champion(
                name,
                int(champion_version.version),
                str(champion_version.run_id),
                champion_version.tags.get(DIGEST_KEY, str(champion_version.source)),
                champion_version.tags.get(PLACEMENT_TAG, "wide"),
                registered_model.tags.get(PINNED_TAG) == "true",
                champion_version.tags.get(LINEAGE_TAG, ""),
            )
    return None


def read_previous_profiles(client: MlflowClient, name: str, run_key: str) -> list[RunProfile]:
    """Return the profiles of the latest runs of model `name`, except `run_key`, newest first."""
    versions = list_latest_versions(client, name, MAX_SEARCHED_VERSIONS)
    records = (read_record(client, version, PROFILE_TAG) for version in versions)
    profiles = map(RunProfile.model_validate, filter(None, records))
    other_profiles = (profile for profile in profiles if profile.run_key != run_key)
    return list(itertools.islice(other_profiles, MAX_COMPARED_RUNS))


def record_profile(client: MlflowClient, version: ModelVersion, profile: RunProfile) -> None:
    stored_profile = profile.model_copy(deep=True)
    stored_profile.profile.missing = {
        column: missing_fraction
        for column, missing_fraction in profile.profile.missing.items()
        if missing_fraction >= MIN_MISSING_FRACTION
    }
    write_record(client, version, PROFILE_TAG, stored_profile.to_dict())


def build_spec_tags(spec: CrossSpec, placement: str) -> dict[str, str]:
    tags = {DIGEST_KEY: spec.digest, PLACEMENT_TAG: placement}
    if spec.history:
        tags |= {LINEAGE_TAG: spec.lineage, CUTOFF_TAG: str(spec.history.cutoff)}
    return tags


def register_version(
    client: MlflowClient, name: str, label: Label, run_id: str, tags: dict[str, str]
) -> ModelVersion:
    """Return the version of model `name` for the `spec` artifact of `run_id`.

    The version is created if it does not exist.
    """
    with lock_model(client, name):
        for version in list_latest_versions(client, name, 1, f"run_id = '{run_id}'"):
            return client.get_model_version(name, version.version)
        validate_label(client, name, label)
        source_uri = f"{client.get_run(run_id).info.artifact_uri}/spec"
        return client.create_model_version(name, source_uri, run_id, tags)


def advance_alias_after_refresh(client: MlflowClient, version: ModelVersion) -> bool:
    """Move the champion alias to the newest state in the lineage of `version`.

    The alias moves only if the champion has that lineage. Return whether `version` is now the
    champion.
    """
    with lock_model(client, version.name):
        champion = find_champion(client, version.name)
        if not (champion and champion.lineage == version.tags.get(LINEAGE_TAG)):
            return False
        newest_version = int(find_latest_state(client, version).version)
        _set_champion_alias(client, version.name, newest_version, champion.is_pinned)
        return newest_version == int(version.version)


def commit_decision(
    client: MlflowClient,
    version: ModelVersion,
    compared_champion: Champion | None,
    decision: Promotion,
) -> Promotion:
    """Apply a `decision` that was made against `compared_champion`, and return the outcome.

    If `version` was already promoted and is still the champion, return the stored decision.
    """
    model_name, version_number = version.name, int(version.version)
    with lock_model(client, model_name):
        current_champion = find_champion(client, model_name)
        stored_decision = read_record(client, version, DECISION_TAG)
        is_champion = current_champion and (
            current_champion.version == version_number
            or current_champion.lineage == version.tags.get(LINEAGE_TAG)
        )
        if is_champion and stored_decision.get("promoted"):
            decision = Promotion.model_validate(stored_decision)
        else:
            decision = decision.model_copy()
            if decision.is_promoted and (
                conflict_reason := _find_conflict(
                    version_number, compared_champion, current_champion
                )
            ):
                decision.is_promoted, decision.reason = False, f"Not promoted: {conflict_reason}."
            decision.address = f"models:/{model_name}/{version_number}"
            # Written before the alias moves, so that a run killed in between finds its decision.
            write_record(client, version, DECISION_TAG, decision.to_dict(), ("promoted", "address"))
            if decision.is_promoted:
                _replace_champion(
                    client, model_name, version_number, current_champion, is_pinned=False
                )
        client.update_model_version(model_name, version.version, decision.reason)
    return decision


def _find_conflict(
    version_number: int, compared_champion: Champion | None, current_champion: Champion | None
) -> str:
    # A refresh of the champion's history does not invalidate the comparison.
    if (
        current_champion
        and compared_champion
        and current_champion.lineage
        and (current_champion.lineage, current_champion.is_pinned)
        == (compared_champion.lineage, compared_champion.is_pinned)
    ):
        current_champion = compared_champion
    if current_champion != compared_champion:
        return f"the champion changed during the evaluation of version {version_number}"
    if current_champion and current_champion.version > version_number:
        return (
            f"this run created version {version_number}, "
            f"and the champion, version {current_champion.version}, is newer"
        )
    return ""


def promote_version(client: MlflowClient, name: str, version: int) -> bool:
    """Make `version` the champion of model `name`, and return whether `version` is pinned.

    A `version` that is older than the current champion is pinned.
    """
    client.get_model_version(name, str(version))
    with lock_model(client, name):
        current_champion = find_champion(client, name)
        is_pinned = current_champion is not None and version < current_champion.version
        _replace_champion(client, name, version, current_champion, is_pinned)
    return is_pinned


def roll_back_champion(client: MlflowClient, name: str) -> int:
    """Restore and pin the most recent previous champion of model `name`; return its version.

    Deleted versions are skipped.
    """
    client.get_registered_model(name)
    with lock_model(client, name):
        current_champion, champion_history = (
            find_champion(client, name),
            _read_champion_history(client, name),
        )
        while champion_history:
            previous_version = champion_history.pop()
            if not (
                current_champion and current_champion.version == previous_version
            ) and _has_version(client, name, previous_version):
                _set_champion_alias(client, name, previous_version, is_pinned=True)
                _write_champion_history(client, name, champion_history)
                return previous_version
    raise FeaturelabError(
        f"{name!r} has no previous champion; select a version with `featurelab promote`"
    )


def _has_version(client: MlflowClient, name: str, version: int) -> bool:
    with suppress_mlflow_error(DOES_NOT_EXIST):
        client.get_model_version(name, str(version))
        return True
    return False


def _replace_champion(
    client: MlflowClient,
    name: str,
    version: int,
    current_champion: Champion | None,
    is_pinned: bool,
) -> None:
    if current_champion and current_champion.version != version:
        _write_champion_history(
            client, name, [*_read_champion_history(client, name), current_champion.version]
        )
    _set_champion_alias(client, name, version, is_pinned)


def _read_champion_history(client: MlflowClient, name: str) -> list[int]:
    return json.loads(client.get_registered_model(name).tags.get(HISTORY_TAG, "[]"))


def _write_champion_history(client: MlflowClient, name: str, history: list[int]) -> None:
    history = history[-MAX_CHAMPION_HISTORY:]
    while len(json.dumps(history)) > get_tag_limit(client):
        history = history[1:]
    client.set_registered_model_tag(name, HISTORY_TAG, json.dumps(history))


def _set_champion_alias(client: MlflowClient, name: str, version: int, is_pinned: bool) -> None:
    client.set_registered_model_tag(name, PINNED_TAG, json.dumps(is_pinned))
    client.set_registered_model_alias(name, CHAMPION_ALIAS, str(version))

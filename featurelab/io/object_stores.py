"""Object store access through fsspec. Instance metadata services are queried only on opt-in."""

import atexit
import os
import re
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

from upath.implementations.cloud import CloudPath

from featurelab.errors import FeaturelabError, format_error_cause

PROVIDER_BY_SCHEME = {"s3": "aws", "s3a": "aws", "gs": "gcs", "abfs": "azure", "abfss": "azure"}
ENVIRONMENT_PREFIXES = ("AWS_", "AZURE_", "GOOGLE_", "GCE_", "CLOUDSDK_", "STORAGE_EMULATOR_HOST")
AZURE_CREDENTIAL_VARIABLES = ("ACCOUNT_KEY", "CONNECTION_STRING", "SAS_TOKEN", "CLIENT_ID")
AZURE_HOST_SUFFIX = ".dfs.core.windows.net"
Environment = frozenset[tuple[str, str]]


class ObjectPath(CloudPath):
    """An object store path that uses `get_file_system`.

    UPath's own classes would create file systems with the library defaults.
    """

    def __new__(cls, *_: Any, **__: Any) -> Self:
        return object.__new__(cls)

    @classmethod
    def _fs_factory(cls, urlpath: str, protocol: str, storage_options: Mapping[str, Any]) -> Any:
        return get_file_system(protocol, storage_options.get("account_name"))

    def __str__(self) -> str:
        """Return the URI, including the Azure account name if the parsed URI included one."""
        return _insert_azure_account(super().__str__(), self.storage_options.get("account_name"))

    def format_hadoop_uri(self) -> str:
        """Return the URI in Hadoop's format, which for Azure includes the account name."""
        if PROVIDER_BY_SCHEME[self.protocol] != "azure":
            return str(self)
        return _insert_azure_account(super().__str__(), _get_azure_account(self))

    def is_file(self, **_: Any) -> bool:
        return self._get_entry_type() == "file"

    def is_dir(self, **_: Any) -> bool:
        return self._get_entry_type() == "directory"

    def _get_entry_type(self) -> str | None:
        """Return "file", "directory", or None if the path does not exist.

        Raise OSError if the store is unreachable, which fsspec's predicates report as a missing
        path.
        """
        filesystem = self.fs
        try:
            return filesystem.info(self.path.rstrip("/"))["type"]
        except FileNotFoundError:
            return None
        except Exception as error:  # exception classes differ between the client libraries
            raise OSError(f"cannot access {self}: {format_error_cause(error)}") from error


def parse_azure_account(host: str) -> str | None:
    """Return ACCOUNT if `host` has the form ACCOUNT.dfs.core.windows.net, or else None."""
    match = re.fullmatch(rf"([a-z0-9]+){re.escape(AZURE_HOST_SUFFIX)}", host)
    return match[1] if match else None


def _insert_azure_account(uri: str, account: str | None) -> str:
    if not account:
        return uri
    return re.sub(r"^\w+://[^/]+", rf"\g<0>@{account}{AZURE_HOST_SUFFIX}", uri)


def _parse_connection_string() -> dict[str, str]:
    assignments = os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "").split(";")
    return dict(assignment.split("=", 1) for assignment in assignments if "=" in assignment)


def _get_azure_account(path: ObjectPath) -> str | None:
    return (
        path.storage_options.get("account_name")
        or _parse_connection_string().get("AccountName")
        or os.environ.get("AZURE_STORAGE_ACCOUNT_NAME")
    )


def _get_environment() -> Environment:
    """Return the environment variables with `ENVIRONMENT_PREFIXES`, as a client cache key."""
    return frozenset(
        item for item in os.environ.items() if item[0].startswith(ENVIRONMENT_PREFIXES)
    )


def get_file_system(scheme: str, azure_account: str | None = None) -> Any:
    if scheme not in PROVIDER_BY_SCHEME:
        supported_schemes = ", ".join(f"{name}://" for name in PROVIDER_BY_SCHEME)
        raise FeaturelabError(
            f"{scheme}:// is not supported; the files must be local or at {supported_schemes}"
        )
    try:
        return _create_file_system(PROVIDER_BY_SCHEME[scheme], azure_account, _get_environment())
    except ImportError as error:
        raise FeaturelabError(
            f"{scheme}:// requires {error.name}; install featurelab with its extra "
            f"[{PROVIDER_BY_SCHEME[scheme]}]"
        ) from error


@lru_cache(8)
def _create_file_system(provider: str, azure_account: str | None, environment: Environment) -> Any:
    storage_options = {"use_listings_cache": False, "skip_instance_cache": True}
    if provider == "aws":
        from aiobotocore.session import AioSession
        from s3fs import S3FileSystem

        is_anonymous = not _create_aws_session(environment).get_credentials()
        session = _configure_aws_session(AioSession())
        return S3FileSystem(anon=is_anonymous, session=session, **storage_options)
    if provider == "gcs":
        from gcsfs.core import GCSFileSystem  # the default class queries additional hosts

        return GCSFileSystem(
            token="google_default" if _has_google_credentials() else "anon", **storage_options
        )
    from adlfs import AzureBlobFileSystem

    connection_settings = _parse_connection_string()
    if not (azure_account or connection_settings or "AZURE_STORAGE_ACCOUNT_NAME" in os.environ):
        raise FeaturelabError(
            "abfs:// requires an account; set AZURE_STORAGE_ACCOUNT_NAME or "
            "AZURE_STORAGE_CONNECTION_STRING"
        )
    if azure_account and connection_settings.get("AccountName", azure_account) != azure_account:
        raise FeaturelabError(
            f"the URI names the account {azure_account!r}, but "
            f"AZURE_STORAGE_CONNECTION_STRING is for {connection_settings['AccountName']!r}"
        )
    filesystem = AzureBlobFileSystem(
        azure_account, anon=not _has_azure_credentials(), **storage_options
    )
    # Its finalisers must run before fsspec stops its thread, or the exit prints a traceback.
    for weak_reference in weakref.getweakrefs(filesystem):
        if isinstance(weak_reference.__callback__, weakref.finalize):
            atexit.register(weak_reference.__callback__)
    return filesystem


def _configure_aws_session(session: Any) -> Any:
    """Return `session` with AWS_REGION applied and the metadata service disabled by default.

    botocore itself ignores AWS_REGION.
    """
    if region := os.environ.get("AWS_REGION"):
        session.set_config_variable("region", region)
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "false":
        session.set_config_variable("metadata_service_num_attempts", 0)
    return session


@lru_cache(8)
def _create_aws_session(environment: Environment) -> Any:
    """Return a botocore session, cached by `environment`, that renews temporary credentials."""
    from botocore.session import Session

    return _configure_aws_session(Session())


@lru_cache(8)
def _resolve_s3_endpoint(session: Any) -> dict[str, str]:
    region = session.get_config_variable("region") or "us-east-1"
    endpoint = session.create_client("s3", region).meta.endpoint_url
    return {"aws_region": region, "aws_endpoint_url": endpoint, "aws_allow_http": "true"}


def _has_google_credentials() -> bool:
    config_directory = Path(os.environ.get("CLOUDSDK_CONFIG", "~/.config/gcloud")).expanduser()
    configured_variables = {"GOOGLE_APPLICATION_CREDENTIALS", "GCE_METADATA_HOST"} & set(os.environ)
    return (
        bool(configured_variables)
        or (config_directory / "application_default_credentials.json").exists()
    )


def _has_azure_credentials() -> bool:
    has_credential_variable = any(
        f"AZURE_STORAGE_{name}" in os.environ for name in AZURE_CREDENTIAL_VARIABLES
    )
    return has_credential_variable or os.environ.get("AZURE_STORAGE_ANON", "").lower() == "false"


def get_delta_options(root: ObjectPath) -> dict[str, str]:
    """Return deltalake's storage options for `root`: the current endpoint and credentials.

    deltalake has a separate client, and does not use fsspec.
    """
    unsigned_options = {"skip_signature": "true"}
    if PROVIDER_BY_SCHEME[root.protocol] == "gcs":
        emulator_host = os.environ.get("STORAGE_EMULATOR_HOST")
        storage_options = (
            {"google_base_url": emulator_host, "allow_http": "true"} if emulator_host else {}
        )
        return storage_options | ({} if _has_google_credentials() else unsigned_options)
    if PROVIDER_BY_SCHEME[root.protocol] == "azure":
        connection_settings = _parse_connection_string()
        option_names = {"AccountName": "account_name", "AccountKey": "account_key"}
        option_names |= {"SharedAccessSignature": "sas_token", "BlobEndpoint": "endpoint"}
        storage_options = {
            f"azure_storage_{option_name}": connection_settings[setting_name]
            for setting_name, option_name in option_names.items()
            if setting_name in connection_settings
        }
        return (
            storage_options
            | {"allow_http": "true"}
            | ({} if _has_azure_credentials() else unsigned_options)
        )
    session = _create_aws_session(_get_environment())
    storage_options = _resolve_s3_endpoint(session)
    if not (credentials := session.get_credentials()):
        return storage_options | {"aws_skip_signature": "true"}
    access_key, secret_key, session_token, *_ = credentials.get_frozen_credentials()
    storage_options = storage_options | {
        "aws_access_key_id": access_key,
        "aws_secret_access_key": secret_key,
    }
    return storage_options | ({"aws_session_token": session_token} if session_token else {})


@contextmanager
def use_ca_bundle(scheme: str) -> Iterator[None]:
    """Set SSL_CERT_FILE to botocore's `ca_bundle` in the context, if `scheme` is an S3 scheme.

    deltalake has no option for a CA bundle.
    """
    session = (
        _create_aws_session(_get_environment()) if PROVIDER_BY_SCHEME[scheme] == "aws" else None
    )
    if not (ca_bundle := session and session.get_config_variable("ca_bundle")):
        yield
        return
    previous_bundle, os.environ["SSL_CERT_FILE"] = os.environ.get("SSL_CERT_FILE"), ca_bundle
    try:
        yield
    finally:
        if previous_bundle is None:
            os.environ.pop("SSL_CERT_FILE", None)
        else:
            os.environ["SSL_CERT_FILE"] = previous_bundle

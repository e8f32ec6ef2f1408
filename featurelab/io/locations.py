"""File operations on local paths and object store URLs."""

import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from featurelab.errors import FeaturelabError, format_error_cause
from featurelab.io.storage import compute_file_digest, replace_atomically

MIN_CACHEABLE_AGE_SECONDS = (
    5  # a more recently modified file could change again with the same timestamp
)
READ_AHEAD_BYTES = 1 << 20

if TYPE_CHECKING:
    from featurelab.io.object_stores import ObjectPath

    Location = Path | ObjectPath
else:
    Location = Path | Any  # fsspec is imported only for a URI


def parse_location(uri: Any) -> Location:
    scheme, is_url, remainder = str(uri).partition("://")
    if not is_url:
        return Path(str(uri)).expanduser().absolute()
    from featurelab.io.object_stores import PROVIDER_BY_SCHEME, ObjectPath, parse_azure_account

    bucket, _, key = remainder.partition("/")
    container, _, host = bucket.partition("@")
    storage_options: dict[str, Any] = {}
    if PROVIDER_BY_SCHEME.get(scheme) == "azure" and (account_name := parse_azure_account(host)):
        bucket, storage_options = container, {"account_name": account_name}
    if (
        scheme not in PROVIDER_BY_SCHEME
        or not bucket
        or {"@", ":"} & set(bucket)
        or "?" in remainder
    ):
        raise FeaturelabError(  # the message omits the URI, which may contain a secret
            "a URI must be a path, s3://BUCKET/KEY, gs://BUCKET/KEY or "
            "abfss://CONTAINER@ACCOUNT.dfs.core.windows.net/KEY, "
            "with the credentials in the AWS_, GOOGLE_ or AZURE_STORAGE_ variables"
        )
    return ObjectPath(
        f"{scheme}://{PurePosixPath(f'{bucket}/{key}')}", protocol=scheme, **storage_options
    )


def format_hadoop_uri(file: Location) -> str:
    return str(file) if isinstance(file, Path) else file.format_hadoop_uri()


def open_file(file: Location) -> Any:
    if not isinstance(file, Path):
        return file.fs.open(file.path, block_size=READ_AHEAD_BYTES, cache_type="readahead")
    from pyarrow import fs

    return fs.LocalFileSystem().open_input_file(str(file.absolute()))


def list_files(directory: Location, recursive: bool = True) -> list[Location]:
    """Return the files in `directory`, sorted, following symlinks; [] if it does not exist."""
    if not directory.is_dir():
        return []
    if isinstance(directory, Path):
        return list(_walk_directory(directory, recursive, {directory.resolve()}))
    root = directory.path.rstrip("/")
    object_keys = directory.fs.find(root, maxdepth=None if recursive else 1)
    relative_paths = (
        PurePosixPath(key).relative_to(root) for key in object_keys if not key.endswith("/")
    )
    return [directory / str(relative_path) for relative_path in sorted(relative_paths)]


def _walk_directory(directory: Path, recursive: bool, ancestors: set[Path]) -> Iterator[Path]:
    """Yield the files in `directory`.

    A broken symlink is yielded as a file, and an unreadable directory raises, so that neither is
    skipped silently.
    """
    for entry in sorted(directory.iterdir()):
        if not entry.is_dir():
            yield entry
        elif recursive and entry.name != "lost+found":
            resolved_path = entry.resolve()
            # A symlink to an ancestor would form a cycle.
            if not any(ancestor.is_relative_to(resolved_path) for ancestor in ancestors):
                yield from _walk_directory(entry, recursive, ancestors | {resolved_path})


def get_relative_path(file: Location, directory: Location) -> PurePosixPath | None:
    """Return the path of `file` relative to `directory`, or None if it is outside."""
    directory_depth = len(directory.parts)
    is_inside = isinstance(file, Path) == isinstance(directory, Path)
    is_inside &= file.parts[:directory_depth] == directory.parts
    return PurePosixPath(*file.parts[directory_depth:]) if is_inside else None


def compute_content_digest(file: Location) -> str:
    """Return the SHA-256 of `file` if it is local, or its ETag if remote, to avoid a download."""
    if isinstance(file, Path):
        stat_result = file.stat()
        if time.time() - stat_result.st_ctime < MIN_CACHEABLE_AGE_SECONDS:
            return compute_file_digest(file)
        return _compute_cached_digest(
            file.absolute(), stat_result.st_ino, stat_result.st_size, stat_result.st_ctime_ns
        )
    metadata = file.fs.info(file.path)
    return metadata.get("ETag") or metadata["etag"]


@lru_cache(100_000)
def _compute_cached_digest(file: Path, *stat_key: int) -> str:
    """Return the digest of `file`, cached for as long as `stat_key` is unchanged."""
    return compute_file_digest(file)


def copy_file(source: Location, target: Location) -> None:
    """Copy `source` to `target`. If both are remote, they must be in the same store."""
    if isinstance(target, Path):
        if isinstance(source, Path):
            shutil.copyfile(source, target)
        else:
            source.fs.get_file(source.path, str(target))
    elif isinstance(source, Path):
        target.fs.put_file(str(source), target.path)
    else:
        source.fs.cp_file(source.path, target.path)


@contextmanager
def write_atomically(target: Location) -> Iterator[Path]:
    """Yield a new local path for a file or a flat directory, which replaces `target` on exit."""
    try:
        if isinstance(target, Path):
            with replace_atomically(target) as partial_path:
                yield partial_path
        else:
            with tempfile.TemporaryDirectory(prefix="featurelab-") as temporary_directory:
                yield (partial_path := Path(temporary_directory) / "partial")
                upload_path(partial_path, target)
    except FeaturelabError:
        raise
    except Exception as error:  # exception classes differ between Polars, Arrow and the stores
        raise FeaturelabError(f"cannot write {target}: {format_error_cause(error)}") from error


def upload_path(source: Path, target: Location) -> None:
    """Upload `source`, a file or a flat directory, to `target`.

    JSON files are uploaded last, since they describe the other files.
    """
    if source.is_file():
        copy_file(source, target)
        return
    files = sorted(source.iterdir(), key=lambda file: file.suffix == ".json")
    for file in files:
        copy_file(file, target / file.name)
    for stale_file in set(list_files(target, recursive=False)) - {
        target / file.name for file in files
    }:
        stale_file.unlink(missing_ok=True)


@contextmanager
def open_local_copy(directory: Location) -> Iterator[Path]:
    """Yield `directory` if it is local, or otherwise a temporary copy of its top-level files."""
    if isinstance(directory, Path):
        yield directory
        return
    with tempfile.TemporaryDirectory(prefix="featurelab-") as temporary_directory:
        for file in list_files(directory, recursive=False):
            copy_file(file, Path(temporary_directory) / file.name)
        yield Path(temporary_directory)

"""File operations that dispatch on the URI scheme and raise `StorageError` for every I/O failure."""

import os
import re
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, BinaryIO

from headcount.errors import NotFoundError, OutputExistsError, SettingsError, StorageError
from headcount.storage.file_info import FileInfo, escape_non_utf8
from headcount.storage.local import TEMP_FILE_SUFFIX, LocalStore
from headcount.storage.prefetch import prefetch_map

if TYPE_CHECKING:
    from headcount.storage.s3 import S3Store

Location = str | os.PathLike[str]

_STALE_TEMP_FILE_SECONDS = 3600  # A newer temporary file may belong to a running writer.
_MAX_CONCURRENT_REMOVALS = 16
_FILE_EXISTS_MESSAGE = "{uri} exists; pass --overwrite to replace it"


def resolve_uri(location: Location) -> str:
    """Return `location` as an absolute path or a normalized s3:// URI, which is valid in any working directory."""
    text = os.fspath(location)
    if text.startswith("s3://"):
        if not re.fullmatch(r"[\w.-]+", text.split("/")[2]):  # The message omits the URI: it may contain a secret.
            raise StorageError(
                "an s3:// URI must start with a bucket name, which must not contain credentials or wildcards"
            )
        return text.rstrip("/")
    if not text:
        raise StorageError("the path is empty")
    if "\0" in text:
        raise StorageError("the path contains a null character")
    if text.lstrip().startswith("s3:/"):  # As a relative path, this would put the output on the local disk.
        raise StorageError(
            "pass an s3:// URI as a string with two slashes and no leading space; pathlib.Path removes one slash"
        )
    if scheme := re.match(r"\s*(\w[\w+.-]*://)", text):
        raise StorageError(f"expected a local path or an s3:// URI, got the scheme {scheme[1]}")
    # Path.resolve would follow symlinks, and Path.expanduser raises on "~unknown".
    return os.path.abspath(os.path.expanduser(text))  # noqa: PTH100, PTH111


def stat(uri: str) -> FileInfo | None:
    """Return the metadata of the file at `uri`, or None if `uri` is a directory or does not exist."""
    with _open_store(uri, "read") as store:
        return store.stat(uri)


def is_directory(uri: str) -> bool:
    with _open_store(uri, "read") as store:
        return store.is_directory(uri)


def list_files(uri: str, prefix: str = "") -> list[FileInfo]:
    """List the non-hidden files under a directory recursively, sorted by URI. A missing directory is empty.

    `prefix` selects the paths, relative to `uri`, that start with it.
    """
    with _open_store(uri, "list") as store:
        return sorted(store.walk(uri, prefix))


def list_directory(uri: str) -> list[str]:
    """Return the sorted names of a directory's non-hidden subdirectories, without listing their files."""
    with _open_store(uri, "list") as store:
        return sorted(name for name in store.list_subdirectories(uri) if name and not name.startswith("."))


def expand_location(location: Location, prefix: str = "") -> Iterator[FileInfo]:
    """Lazily yield each file that a file path, directory or glob refers to, once and in no defined order.

    An existing path is never interpreted as a glob. `prefix` selects paths relative to a directory.
    """
    uri = resolve_uri(location)
    file = stat(uri)
    with _open_store(uri, "list") as store:
        if not file and store.is_directory(uri):
            yield from store.walk(uri, prefix.removeprefix("./").lstrip("/"))
        elif not file and not re.search(r"[*?\[]", os.fspath(location)):
            raise NotFoundError(f"cannot read {escape_non_utf8(uri)}: no such file or directory")
        elif prefix:
            raise SettingsError(f"prefix {prefix!r} requires a directory, but {escape_non_utf8(uri)} is not one")
        else:
            yield from [file] if file else store.glob(os.fspath(location))


def read_bytes(uri: str) -> bytes:
    with _open_store(uri, "read") as store:
        return store.read_bytes(uri)


def read_range(uri: str, offset: int, length: int) -> bytes:
    """Read at most `length` bytes from `offset`, in one request. A negative `offset` counts from the end."""
    with _open_store(uri, "read") as store:
        return store.read_range(uri, offset, length)


def validate_read_access(uri: str) -> None:
    """Read one byte. Unlike `stat`, this needs the object's KMS key, and fails for an archived object."""
    read_range(uri, 0, 1)


@contextmanager
def open_file(source: str | FileInfo, readahead_bytes: int = 2**16) -> Iterator[BinaryIO]:
    """Open a seekable binary stream.

    On S3, each range request fetches at least `readahead_bytes`, and a `FileInfo` saves the request for the metadata.
    """
    uri = source if isinstance(source, str) else source.uri
    with _open_store(uri, "read") as store, store.open_file(source, readahead_bytes) as stream:
        yield stream


def translate_read_errors(uri: str) -> AbstractContextManager[object]:
    """Return a context manager that re-raises I/O errors as `StorageError` for a read of `uri`."""
    return _open_store(uri, "read")


def write_bytes(uri: str, data: bytes, *, overwrite: bool = True) -> None:
    """Write a file atomically: readers never observe partial content.

    With `overwrite=False`, raise `OutputExistsError` if the file exists. Exactly one of concurrent writers succeeds.
    """
    _write_file(uri, data, overwrite=overwrite)


def write_chunks(uri: str, chunks: Iterable[bytes], *, overwrite: bool = True) -> None:
    """As `write_bytes`, in bounded memory. Nothing is written if the iteration of `chunks` raises."""
    _write_file(uri, chunks, overwrite=overwrite)


def create_file(uri: str, data: bytes) -> None:
    """Write a new file atomically. Raise `OutputExistsError` if it exists."""
    write_bytes(uri, data, overwrite=False)


def remove(uri: str) -> None:
    """Remove a file, or a directory recursively. A missing `uri` is not an error."""
    with _open_store(uri, "remove") as store:
        store.remove(uri)


def remove_files(uris: Iterable[str]) -> None:
    """Remove files concurrently, in no defined order. A missing file is not an error."""

    def remove_file(uri: str) -> None:
        with _open_store(uri, "remove") as store:
            store.remove_file(uri)

    deque(prefetch_map(remove_file, uris, _MAX_CONCURRENT_REMOVALS), maxlen=0)


def validate_output_file(uri: str, *, overwrite: bool) -> None:
    """Raise `OutputExistsError` if `uri` is a directory, or an existing file while `overwrite` is False."""
    if is_directory(uri):
        raise OutputExistsError(f"{uri} is a directory; expected a file path")
    if not overwrite and stat(uri):
        raise OutputExistsError(_FILE_EXISTS_MESSAGE.format(uri=uri))


def validate_output_directory(uri: str, name_pattern: str, format_name: str) -> list[FileInfo]:
    """List an output directory. Raise `OutputExistsError` if a file's relative path does not match `name_pattern`."""
    if stat(uri):
        raise OutputExistsError(f"{uri} is a file; expected a directory for the {format_name}")
    files = [file for file in list_files(uri) if not file.uri.endswith(TEMP_FILE_SUFFIX)]
    for file in files:
        if not re.fullmatch(name_pattern, name := file.uri[len(uri) + 1 :]):
            raise OutputExistsError(
                f"{uri} contains {escape_non_utf8(name)}, which is not part of a {format_name}; specify a new directory"
            )
    return files


def remove_stale_temp_files(directory: str) -> None:
    """Remove the temporary files that killed writers left in `directory`."""
    cutoff_time = time.time() - _STALE_TEMP_FILE_SECONDS
    for file in list_files(directory):
        if file.uri.endswith(TEMP_FILE_SUFFIX) and file.modified < cutoff_time:
            remove(file.uri)


def _write_file(uri: str, content: bytes | Iterable[bytes], *, overwrite: bool) -> None:
    with _open_store(uri, "write") as store:
        if not store.write_file(uri, content, overwrite=overwrite):
            raise OutputExistsError(_FILE_EXISTS_MESSAGE.format(uri=uri))


@contextmanager
def _open_store(uri: str, action: str) -> Iterator[LocalStore | S3Store]:
    """Yield the backend for `uri`, and translate its exceptions. `action` is the verb for the error message."""
    store: LocalStore | S3Store = LocalStore()
    if uri.startswith("s3://"):
        from headcount.storage import s3  # s3fs is slow to import.

        if (escaped_uri := escape_non_utf8(uri)) != uri:
            raise StorageError(f"cannot {action} {escaped_uri}: an S3 key must be valid UTF-8")
        store = s3.S3Store()
    try:
        yield store
    except store.error_types as error:
        raise store.translate_error(error, action, uri) from None

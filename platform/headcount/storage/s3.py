"""The storage backend for S3, on s3fs."""

import io
import re
import tempfile
import uuid
from collections.abc import Buffer, Iterable, Iterator
from typing import Any, BinaryIO

import s3fs
from fsspec.utils import glob_translate

from headcount.errors import NotFoundError, StorageError
from headcount.storage.file_info import FileInfo
from headcount.storage.s3_connection import get_filesystem
from headcount.storage.s3_errors import S3_ERROR_TYPES, get_http_status, translate_error

_ARCHIVE_STORAGE_CLASSES = ("GLACIER", "DEEP_ARCHIVE")  # GLACIER_IR needs no restore.
_DIRECTORY_BUCKET_SUFFIX = "--x-s3"
_WRITE_ID_KEY = "headcount-write-id"


class S3Store:
    error_types: tuple[type[Exception], ...] = S3_ERROR_TYPES

    def translate_error(self, error: Exception, action: str, uri: str) -> StorageError:
        return translate_error(error, action, uri)

    def stat(self, uri: str) -> FileInfo | None:
        if not _parse_uri(uri)["Key"]:
            return None
        try:
            response = get_filesystem().call_s3("head_object", **_parse_uri(uri))
        except OSError as error:
            # A HEAD response has no body, and so no error code. A list request reports invalid credentials and retries
            # a transient 400. A principal whose permissions are limited to a prefix also gets 403 for a missing key.
            http_status = get_http_status(error)
            if http_status == 404 or (http_status in (400, 403) and self.is_directory(uri)):
                return None
            if http_status == 400:
                return next((file for file in _list_objects(uri) if file.uri == uri), None)
            if http_status == 403 and not _is_object_listed(uri):
                return None
            raise
        if not response["ContentLength"] and self.is_directory(uri):
            return None  # Some tools mark a directory with an empty object whose key has no trailing slash.
        is_restored = 'ongoing-request="false"' in response.get("Restore", "")
        return _create_file_info(uri, response, response["ContentLength"], is_restored=is_restored)

    def is_directory(self, uri: str) -> bool:
        try:
            return next(_list_objects(f"{uri}/", MaxKeys=1), None) is not None or not _parse_uri(uri)["Key"]
        except OSError as error:
            if get_http_status(error) == 404:
                return False
            raise

    def walk(self, uri: str, prefix: str = "") -> Iterator[FileInfo]:
        for file in _list_objects(f"{uri}/{prefix}"):
            if "/." not in file.uri[len(uri) :] and not file.uri.endswith("/"):
                yield file

    def list_subdirectories(self, uri: str) -> Iterator[str]:
        bucket, key_prefix = _parse_uri(f"{uri}/").values()
        for page in _list_pages(Bucket=bucket, Prefix=key_prefix, Delimiter="/"):
            yield from (entry["Prefix"][len(key_prefix) : -1] for entry in page.get("CommonPrefixes", ()))

    def glob(self, pattern: str) -> Iterator[FileInfo]:
        """List the keys under the pattern's literal prefix and filter them. A matching directory yields its files."""
        directory, _, name_prefix = re.split(r"[*?\[]", pattern)[0].rpartition("/")
        relative_pattern = pattern[len(directory) + 1 :].rstrip("/")
        try:
            regex = re.compile(f"{glob_translate(relative_pattern)}|{glob_translate(f'{relative_pattern}/**')}")
        except ValueError as error:
            raise StorageError(f"{pattern}: {error}") from None
        return (file for file in self.walk(directory, name_prefix) if regex.match(file.uri[len(directory) + 1 :]))

    def read_bytes(self, uri: str) -> bytes:
        data: bytes = get_filesystem().cat_file(uri)
        return data

    def read_range(self, uri: str, offset: int, length: int) -> bytes:
        # With a negative start and an end, s3fs would first request the object's size.
        data: bytes = get_filesystem().cat_file(uri, start=offset, end=offset + length if offset >= 0 else None)
        return data[:length]

    def open_file(self, source: str | FileInfo, readahead_bytes: int) -> BinaryIO:
        if (file := self.stat(source) if isinstance(source, str) else source) is None:
            raise NotFoundError(f"cannot read {source}: no such file or directory")
        return io.BufferedReader(_ObjectReader(file), readahead_bytes)

    def write_file(self, uri: str, content: bytes | Iterable[bytes], *, overwrite: bool) -> bool:
        filesystem, write_id = get_filesystem(), uuid.uuid4().hex
        options = {"mode": "overwrite" if overwrite else "create", "Metadata": {_WRITE_ID_KEY: write_id}}
        try:
            if isinstance(content, Buffer):
                filesystem.pipe_file(uri, content, **options)
            else:  # Staged on disk, because s3fs's writable file commits what it has if the producer raises.
                with tempfile.NamedTemporaryFile() as staged_file:
                    staged_file.writelines(content)
                    staged_file.flush()
                    filesystem.put_file(staged_file.name, uri, **options)
        except OSError as error:
            if get_http_status(error) != 412:
                raise
            # If an attempt succeeded and its response was lost, the retry conflicts with this call's own object.
            metadata = filesystem.call_s3("head_object", **_parse_uri(uri))["Metadata"]
            return any(key.lower() == _WRITE_ID_KEY and value == write_id for key, value in metadata.items())
        return True

    def remove_file(self, uri: str) -> None:
        get_filesystem().call_s3("delete_object", **_parse_uri(uri))

    def remove(self, uri: str) -> None:
        for object_uri in [uri, *(file.uri for file in _list_objects(f"{uri}/"))]:
            self.remove_file(object_uri)


class _ObjectReader(s3fs.S3File):  # type: ignore[misc]
    """An unbuffered stream over one ETag of an object, which fails as a local file does."""

    def __init__(self, file: FileInfo) -> None:
        super().__init__(get_filesystem(), file.uri, cache_type="none", size=file.size)
        self.details = {"name": file.uri, "size": file.size, "ETag": f'"{file.version}"'}
        self.read_kw = {"IfMatch": self.details["ETag"]}

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        try:
            return int(super().seek(offset, whence))
        except ValueError as error:  # zipfile expects OSError for a position before the start.
            raise OSError(str(error)) from None

    def _fetch_range(self, start: int, end: int) -> bytes:
        try:
            data: bytes = super()._fetch_range(start, end)
        except s3fs.utils.FileExpired:
            raise StorageError(f"cannot read {self.path}: the object was replaced during the read") from None
        except S3_ERROR_TYPES as error:  # Translated here, or the calling parser would report a corrupt file.
            raise translate_error(error, "read", self.path) from None
        return data


def _parse_uri(uri: str) -> dict[str, str]:
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return {"Bucket": bucket, "Key": key}


def _create_file_info(uri: str, entry: dict[str, Any], size: int, *, is_restored: bool) -> FileInfo:
    is_archived = _has_archive_class(entry) and not is_restored
    return FileInfo(uri, entry["ETag"].strip('"'), size, entry["LastModified"].timestamp(), is_archived)


def _has_archive_class(entry: dict[str, Any]) -> bool:
    return entry.get("StorageClass") in _ARCHIVE_STORAGE_CLASSES


def _is_object_listed(uri: str) -> bool:
    try:
        return any(file.uri == uri for file in _list_objects(uri))
    except OSError as error:
        if get_http_status(error) == 403:  # The permissions start at `uri` + "/", which the caller has listed.
            return False
        raise


def _list_objects(uri_prefix: str, **parameters: Any) -> Iterator[FileInfo]:
    """Lazily yield the objects whose URIs start with `uri_prefix`. s3fs's `find` would hold them all in memory."""
    bucket, key_prefix = _parse_uri(uri_prefix).values()
    # A directory bucket accepts only a prefix that ends with the delimiter.
    request_prefix = (
        key_prefix[: key_prefix.rfind("/") + 1] if bucket.endswith(_DIRECTORY_BUCKET_SUFFIX) else key_prefix
    )
    for page in _list_pages(Bucket=bucket, Prefix=request_prefix, **parameters):
        for entry in page.get("Contents", ()):
            if entry["Key"].startswith(key_prefix):
                is_restored = entry.get("RestoreStatus", {}).get("IsRestoreInProgress") is False
                yield _create_file_info(f"s3://{bucket}/{entry['Key']}", entry, entry["Size"], is_restored=is_restored)


def _list_pages(**parameters: Any) -> Iterator[dict[str, Any]]:
    while True:
        page = get_filesystem().call_s3("list_objects_v2", **parameters)
        if "OptionalObjectAttributes" not in parameters and any(map(_has_archive_class, page.get("Contents", ()))):
            # Requested only from a server that has archived objects. Directory buckets do not support it.
            parameters["OptionalObjectAttributes"] = ["RestoreStatus"]
            continue
        yield page
        if not page["IsTruncated"]:
            return
        parameters["ContinuationToken"] = page["NextContinuationToken"]

"""URIs, local listings and writes, temporary files and prefetching."""

import errno
import os
import time
from pathlib import Path
from stat import S_ISDIR

import pytest

from headcount import storage
from headcount.errors import StorageError
from headcount.media.discovery import FileFilter, find_files
from headcount.storage import local
from headcount.storage.prefetch import prefetch_map
from support.factories import write_file


def test_file_filter_and_overlapping_sources(tmp_path):
    for mtime, name in enumerate(["2026/12/a.jpg", "2027/01/b.jpg", "2027/02/c.jpg", "2027.jpg"]):
        os.utime(write_file(tmp_path / name, b""), (mtime, mtime))

    def find_names(*sources, **filter_fields):
        """Return the last character of each file's stem."""
        return "".join(sorted(file.uri[-5] for file in find_files([tmp_path, *sources], FileFilter(**filter_fields))))

    (tmp_path / "loop").symlink_to("loop")
    assert find_names(prefix="/2026") == "a"
    assert find_names(tmp_path / "2027", f"{tmp_path}/**") == "7abc"
    assert [find_names(prefix=prefix) for prefix in ("2027/0", "2027/01/", "2027", "2028/")] == ["bc", "b", "7bc", ""]
    assert [find_names(since=1, until=3), find_names(since=9)] == ["bc", ""]


def test_only_stale_temp_files_are_removed(tmp_path):
    stale_file, recent_file = (write_file(tmp_path / f"_{name}.unfinished", b"") for name in "ab")
    os.utime(stale_file, (0, time.time() - 4000))
    storage.remove_stale_temp_files(str(tmp_path))
    assert list(tmp_path.iterdir()) == [recent_file]


@pytest.mark.parametrize(("max_bytes", "expected_consumed_count"), [(1000, 5), (25, 3), (5, 1)])
def test_prefetch_map_preserves_order_and_bounds_pending_items(max_bytes, expected_consumed_count):
    consumed = []
    items = (consumed.append(item) or item for item in range(20))
    results = prefetch_map(str, items, 4, max_bytes=max_bytes, get_size=lambda item: 10)
    assert (next(results), len(consumed)) == ("0", expected_consumed_count)
    assert list(results) == [str(item) for item in range(1, 20)]


@pytest.mark.parametrize(
    ("location", "expected_message"),
    [
        (Path("s3://bucket/counts"), "pass an s3:// URI as a string"),
        (" s3://bucket/counts", "pass an s3:// URI as a string"),
        ("git+https://user:secret@host/counts", "got the scheme git\\+https://$"),
        (" rtsp://user:secret@host/counts", "got the scheme rtsp://$"),
        ("s3://buck*/counts", "must not contain credentials or wildcards"),
        ("a\0b", "null character"),
    ],
)
def test_malformed_uri_is_not_resolved_as_a_relative_path(location, expected_message):
    with pytest.raises(StorageError, match=expected_message):
        storage.resolve_uri(location)


@pytest.mark.parametrize("error_number", [errno.EACCES, errno.EIO, errno.ESTALE])
def test_inaccessible_directory_is_not_reported_as_missing_or_empty(tmp_path, monkeypatch, error_number):
    write_file(tmp_path / "denied/a.jpg", b"")
    directory, original_stat = str(tmp_path / "denied"), os.stat

    def fail_stat(path, **options):
        if str(path).startswith(directory):
            raise OSError(error_number, os.strerror(error_number), str(path))
        return original_stat(path, **options)

    monkeypatch.setattr(os, "stat", fail_stat)
    for operation, uri in (
        (storage.stat, f"{directory}/a.jpg"),
        (storage.is_directory, directory),
        (storage.list_files, directory),
        (storage.list_files, str(tmp_path)),
    ):
        with pytest.raises(StorageError, match=f"{directory}.*: {os.strerror(error_number)}"):
            operation(uri)


def test_path_that_cannot_exist_is_missing(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    write_file(tmp_path / "file", b"")
    for name in ("absent", "file/child", "loop", "*" * 300, "a\0b"):
        assert (storage.stat(f"{tmp_path}/{name}"), storage.list_files(f"{tmp_path}/{name}")) == (None, [])


def test_overwritten_file_keeps_its_permissions(tmp_path):
    (path := write_file(tmp_path / "report.csv", b"old")).chmod(0o600)
    storage.write_bytes(str(path), b"new")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o600)


@pytest.mark.parametrize("name", ["pipe", "dev/stdout"])
def test_special_file_is_not_replaced(tmp_path, monkeypatch, name):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/stdout").symlink_to(write_file(tmp_path / "redirected", b""))
    monkeypatch.setattr(local, "_DEVICE_DIRECTORY", tmp_path / "dev")
    with pytest.raises(StorageError, match="not a regular file"):
        storage.write_bytes(str(tmp_path / name), b"content")
    assert ((tmp_path / "pipe").is_fifo(), (tmp_path / "dev/stdout").is_symlink()) == (True, True)


def test_write_names_a_parent_that_is_not_a_directory(tmp_path):
    (tmp_path / "unmounted").symlink_to("absent")
    for parent in (write_file(tmp_path / "file", b""), tmp_path / "unmounted"):
        with pytest.raises(StorageError, match=f"{parent} is not a directory"):
            storage.write_bytes(f"{parent}/counts", b"")


def test_write_succeeds_on_a_filesystem_without_directory_fsync(tmp_path, monkeypatch):
    def fail_directory_fsync(descriptor):
        if S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(os, "fsync", fail_directory_fsync)
    error_number = errno.EINVAL
    storage.write_bytes(uri := str(tmp_path / "file"), b"content")
    assert storage.read_bytes(uri) == b"content"
    error_number = errno.EIO
    with pytest.raises(StorageError, match="Input/output error"):
        storage.write_bytes(uri, b"content")

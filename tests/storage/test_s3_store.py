"""The storage functions on a real S3 server, and their agreement with the local filesystem."""

import errno
import multiprocessing
import os
import random
import re
import uuid
import zipfile
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qs, urlsplit

import pytest

from headcount import storage
from headcount.errors import (
    AccessDeniedError,
    ArchivedObjectError,
    ClusterError,
    CredentialsError,
    NotFoundError,
    OutputExistsError,
    StorageError,
    UnavailableError,
)
from headcount.runtime.storage_checks import validate_worker_access
from headcount.storage import s3 as s3_backend
from headcount.storage import s3_connection
from support.factories import write_file
from support.s3_server import ACCESS_KEY_ID, SECRET_ACCESS_KEY


@pytest.fixture
def s3_root(s3):
    return f"s3://crowds/{uuid.uuid4().hex}"


@pytest.fixture(params=["local", "s3"])
def root(request, tmp_path):
    return str(tmp_path) if request.param == "local" else request.getfixturevalue("s3_root")


def inject_faults(s3, faults):
    """Apply `faults` to the next requests in order. Return a list that records each request's method."""
    methods, remaining_faults = [], iter(faults)
    s3.inject_fault = lambda method, path: methods.append(method) or next(remaining_faults, None)
    return methods


@pytest.mark.parametrize("pattern", ["*/1.jpg", "a*", "**/[12].jpg", "a/*", "?/b/", "**"])
def test_glob_matches_the_same_files_on_s3_and_locally(s3, tmp_path, pattern):
    for name in ("1.jpg", "a/1.jpg", "a/b/2.jpg", "ab/3.jpg", "a/.4.jpg"):
        write_file(tmp_path / name, b"")
    local_names, remote_names = (
        sorted(file.uri.removeprefix(root) for file in storage.expand_location(f"{root}/{pattern}"))
        for root in (str(tmp_path), s3.upload_directory(tmp_path, "globs"))
    )
    assert local_names == remote_names != []


def test_listing_and_removal(root):
    names = ["a/1", "a/b/2", "ab/3", "c?versionId=4 #+%*é"]
    for name in [*names, ".hidden/5"]:
        storage.write_bytes(f"{root}/{name}", name.encode())
    files = storage.list_files(root)
    assert [storage.read_bytes(file.uri).decode() for file in files] == names
    assert [storage.stat(file.uri)[:3] for file in files] == [file[:3] for file in files]
    assert [storage.list_files(root, prefix) for prefix in ("a", "a/b", "d")] == [files[:3], files[1:2], []]
    assert (storage.list_directory(root), storage.list_directory(f"{root}/absent")) == (["a", "ab"], [])
    storage.remove(f"{root}/a")
    storage.remove_files([files[3].uri, f"{root}/absent"])
    assert storage.list_files(root) == files[2:3]


@pytest.mark.parametrize("size", [0, 1, 40])
def test_ranges_and_streams_equal_slices(root, size):
    uri, rng = f"{root}/data", random.Random(size)
    storage.write_bytes(uri, data := rng.randbytes(size))
    storage.validate_read_access(uri)
    with storage.open_file(storage.stat(uri), readahead_bytes=8) as stream:
        for _ in range(20):
            offset, length = rng.randint(-50, 50), rng.randint(0, 50)
            assert storage.read_range(uri, offset, length) == data[offset:][:length]
            stream.seek(abs(offset))
            assert stream.read(length) == data[abs(offset) :][:length]
        stream.seek(0)
        assert stream.read() == data
        assert not zipfile.is_zipfile(stream)
    with pytest.raises(NotFoundError), storage.open_file(f"{root}/absent"):
        pass


def test_each_read_is_one_request(s3, s3_root):
    storage.write_bytes(uri := f"{s3_root}/data", b"content")
    file, methods = storage.stat(uri), inject_faults(s3, [])
    with storage.open_file(file) as stream:
        assert [stream.read(3), stream.read(3)] == [b"con", b"ten"]
    assert (storage.read_bytes(uri), storage.read_range(uri, -3, 3)) == (b"content", b"ent")
    assert methods == ["GET"] * 3


def test_stream_never_mixes_two_versions_of_an_object(s3_root):
    storage.write_bytes(uri := f"{s3_root}/data", b"a" * 100)
    with storage.open_file(uri, readahead_bytes=10) as stream:
        stream.read(10)
        storage.write_bytes(uri, b"b" * 100)
        with pytest.raises(StorageError, match=f"{uri}: the object was replaced"):
            stream.read(10)


def test_exactly_one_concurrent_writer_creates_a_file(root):
    def try_create(content):
        try:
            storage.create_file(f"{root}/file", content)
        except OutputExistsError:
            return None
        return content

    with ThreadPoolExecutor(6) as pool:
        (winner,) = filter(None, pool.map(try_create, [b"a", b"b", b"c"] * 2))
    assert [storage.read_bytes(file.uri) for file in storage.list_files(root)] == [winner]


def test_chunks_are_written_completely_or_not_at_all(root):
    def fail_after_one_chunk():
        yield b"partial"
        raise ZeroDivisionError

    storage.write_chunks(uri := f"{root}/file", iter([b"a", b"", b"bc"]), overwrite=False)
    with pytest.raises(ZeroDivisionError):
        storage.write_chunks(uri, fail_after_one_chunk())
    with pytest.raises(OutputExistsError):
        storage.write_chunks(uri, [b"d"], overwrite=False)
    assert [storage.read_bytes(file.uri) for file in storage.list_files(root)] == [b"abc"]


def test_file_is_created_on_a_filesystem_without_hard_links(tmp_path, monkeypatch):
    def refuse_link(source, target):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse_link)
    storage.create_file(str(tmp_path / "file"), b"first")
    with pytest.raises(OutputExistsError):
        storage.create_file(str(tmp_path / "file"), b"second")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"first"]


@pytest.mark.parametrize("fault", ["drop", (409, "ConditionalRequestConflict")])
def test_retried_create_succeeds(s3, s3_root, fault):
    methods = inject_faults(s3, [fault])
    storage.create_file(f"{s3_root}/file", b"content")
    assert (methods[:2], storage.read_bytes(f"{s3_root}/file")) == (["PUT", "PUT"], b"content")


@pytest.mark.parametrize(
    "fault", [(400, "ExpiredToken"), (400, "ThrottlingException"), (429, "TooManyRequests"), (502, ""), "truncate"]
)
def test_every_operation_retries_a_transient_error(s3, s3_root, fault):
    uri = f"{s3_root}/file"
    for operation, expected in (
        (lambda: storage.write_bytes(uri, b"content"), None),
        (lambda: storage.read_bytes(uri), b"content"),
        (lambda: storage.stat(uri).size, 7),
        (lambda: len(storage.list_files(s3_root)), 1),
    ):
        inject_faults(s3, [fault])
        assert operation() == expected


@pytest.mark.parametrize(
    ("fault", "error_type", "expected_attempts"),
    [
        ("drop", UnavailableError, 4),  # aiohttp itself repeats a request once if the server closes the connection.
        ("truncate", UnavailableError, 2),
        ((503, "SlowDown"), UnavailableError, 2),
        ((400, "ExpiredToken"), CredentialsError, 2),
        ((403, "AccessDenied"), AccessDeniedError, 1),
        ((403, "InvalidObjectState"), ArchivedObjectError, 1),
    ],
)
def test_max_attempts_limits_the_requests(s3, s3_root, monkeypatch, fault, error_type, expected_attempts):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    storage.write_bytes(uri := f"{s3_root}/file", b"content")
    methods = inject_faults(s3, [fault] * 100)
    with pytest.raises(error_type, match=uri) as raised:
        storage.read_bytes(uri)
    assert len(methods) == expected_attempts
    assert ACCESS_KEY_ID not in str(raised.value)


def test_worker_access_check_fails_if_only_metadata_is_readable(s3, s3_root):
    """Under SSE-KMS, HEAD succeeds for a principal without kms:Decrypt."""
    storage.write_bytes(uri := f"{s3_root}/file", b"content")
    message = f"{ACCESS_KEY_ID} is not authorized to perform: kms:Decrypt on resource: arn:aws:kms:us-east-1:1:key/1"
    s3.inject_fault = lambda method, path: (403, "AccessDenied", message) if method == "GET" else None
    with pytest.raises(ClusterError, match=r"on the node .* which lack kms:Decrypt on the object's KMS key$"):
        validate_worker_access(uri)


def test_listing_marks_archived_objects_until_they_are_restored(s3, s3_root):
    restore_states = {"archived": None, "restored": "false", "restoring": "true"}
    for name in (*restore_states, "standard"):
        storage.write_bytes(f"{s3_root}/{name}", b"")

    def add_storage_classes(request_headers, body):
        """MinIO has no archive classes, so its listing is rewritten into the form that AWS documents."""
        text = body.decode()
        for name, state in restore_states.items():
            fields = "<StorageClass>DEEP_ARCHIVE</StorageClass>"
            if state and request_headers["x-amz-optional-object-attributes"] == "RestoreStatus":
                fields += f"<RestoreStatus><IsRestoreInProgress>{state}</IsRestoreInProgress></RestoreStatus>"
            text = re.sub(rf"({name}</Key>.*?)<StorageClass>\w+</StorageClass>", rf"\1{fields}", text, flags=re.S)
        return text.encode()

    s3.rewrite_body = add_storage_classes
    assert [file.is_archived for file in storage.list_files(s3_root)] == [True, False, True, False]


def test_directory_bucket_is_listed_by_whole_directories(s3, s3_root, monkeypatch):
    for name in ("2027/01.jpg", "2027/02.jpg", "2027/12.jpg"):
        storage.write_bytes(f"{s3_root}/{name}", b"")

    def reject_partial_prefix(method, path):
        (prefix,) = parse_qs(urlsplit(path).query).get("prefix", ["/"])
        return None if prefix.endswith("/") else (400, "InvalidRequest")

    # With a real directory bucket's name, botocore would call CreateSession, which MinIO lacks.
    monkeypatch.setattr(s3_backend, "_DIRECTORY_BUCKET_SUFFIX", "crowds")
    s3.inject_fault = reject_partial_prefix
    for files in (storage.expand_location(s3_root, "2027/0"), storage.expand_location(f"{s3_root}/2027/0*")):
        assert [file.uri[-6:] for file in files] == ["01.jpg", "02.jpg"]


def test_rewritten_credentials_file_is_reloaded(s3, s3_root, tmp_path, monkeypatch):
    if not s3.is_minio:
        pytest.skip("moto accepts any credentials")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(path := tmp_path / "credentials"))
    profile = f"[default]\naws_access_key_id = {ACCESS_KEY_ID}\naws_secret_access_key = "
    path.write_text(f"{profile}outdated")
    with pytest.raises(CredentialsError, match="the secret key is wrong"):
        storage.list_files(s3_root)
    path.write_text(f"{profile}{SECRET_ACCESS_KEY}")
    assert storage.list_files(s3_root) == []


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_child_opens_its_own_connections_even_if_the_parent_holds_the_lock(s3_root):
    storage.write_bytes(uri := f"{s3_root}/file", b"content")
    parent_filesystem = s3_connection.get_filesystem()

    def read_in_child():
        assert s3_connection.get_filesystem() is not parent_filesystem
        assert storage.read_bytes(uri) == b"content"

    child = multiprocessing.get_context("fork").Process(target=read_in_child)
    with s3_connection._locks[os.getpid()]:
        child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
    assert storage.read_bytes(uri) == b"content"


def test_principal_limited_to_a_prefix_can_create_its_output_directory(s3, s3_root):
    """Without an unconditional s3:ListBucket, S3 answers HEAD for a missing key with 403."""
    storage.write_bytes(denied_uri := f"{s3_root}/denied", b"content")

    def deny_outside_prefix(method, path):
        (prefix,) = parse_qs(urlsplit(path).query).get("prefix", [""])
        is_allowed = method == "GET" and prefix.startswith(f"{s3_root.rpartition('/')[2]}/")
        return None if is_allowed else (403, "AccessDenied")

    s3.inject_fault = deny_outside_prefix
    assert [storage.stat(uri) for uri in (s3_root, f"{s3_root}/absent", f"{s3_root}/den")] == [None] * 3
    assert storage.validate_output_directory(f"{s3_root}/counts", ".*", "table") == []
    for uri in (denied_uri, f"{s3_root}-other"):
        with pytest.raises(AccessDeniedError):
            storage.stat(uri)
    s3.bucket.Object(denied_uri.removeprefix("s3://crowds/")).delete()
    assert storage.validate_output_directory(s3_root, ".*", "table") == []


def test_empty_marker_object_does_not_hide_its_directory(s3, s3_root):
    storage.write_bytes(uri := f"{s3_root}/frames", b"")
    assert storage.stat(uri).size == 0
    key = f"{uri.removeprefix('s3://crowds/')}/a.jpg"
    entry = f"<Key>{key}</Key><ETag>1</ETag><Size>1</Size><LastModified>2027-01-01T00:00:00Z</LastModified>"
    # Unlike AWS, MinIO does not list the keys under an object's key.
    listing = f"<ListBucketResult><IsTruncated>false</IsTruncated><Contents>{entry}</Contents></ListBucketResult>"
    s3.rewrite_body = lambda request_headers, body: listing.encode()
    assert [file.uri for file in storage.expand_location(f"{uri}/")] == [f"{uri}/a.jpg"]


def test_key_that_is_not_utf8_is_a_storage_error(s3_root):
    with pytest.raises(StorageError, match=r"\\xff.jpg: an S3 key must be valid UTF-8"):
        storage.write_bytes(f"{s3_root}/\udcff.jpg", b"")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("AWS_MAX_ATTEMPTS", "ten"),
        ("AWS_ENDPOINT_URL", "user:secret@{address}"),
        ("AWS_ENDPOINT_URL_S3", "http://user:secret@{address}"),
    ],
)
def test_invalid_variable_is_named_without_its_secret(s3, s3_root, monkeypatch, name, value):
    monkeypatch.setenv(name, value.format(address=urlsplit(s3.environment["AWS_ENDPOINT_URL"]).netloc))
    with pytest.raises(CredentialsError, match=name) as raised:
        storage.stat(s3_root)
    assert "secret" not in str(raised.value)

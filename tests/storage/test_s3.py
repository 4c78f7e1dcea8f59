"""Commands on S3 URIs, with injected faults."""

import itertools
import json
import random

import numpy as np
import pytest

from headcount import Counter, read_counts, storage
from headcount.media import video_demuxer
from headcount.runtime.ray_session import connect_ray
from support.factories import build_tar, build_zip, encode_image, write_video
from support.s3_server import ACCESS_KEY_ID, SECRET_ACCESS_KEY


@pytest.fixture(scope="module")
def embedded_ray(s3_environment):
    """Start Ray after the AWS variables are set, so that its workers inherit them. Its tests run last."""
    with connect_ray("local"):
        yield


def upload_frames(s3, photo, prefix, frame_count):
    """Return the command that counts the uploaded frames, and its table's URI."""
    for index in range(frame_count):
        s3.bucket.put_object(Key=f"{prefix}/{index}.jpg", Body=encode_image(photo.crop((index, 0, 64, 48)), "JPEG"))
    table_uri = f"s3://crowds/{prefix}-counts"
    return ("count", f"s3://crowds/{prefix}", "--out", table_uri, "--json"), table_uri


def test_throttling_and_truncated_responses_do_not_change_results(headcount, s3, photo):
    command, table_uri = upload_frames(s3, photo, "flaky", 8)
    for name, build_archive in (("a.zip", build_zip), ("a.tar", build_tar)):
        s3.bucket.put_object(Key=f"flaky/{name}", Body=build_archive([("1.jpg", encode_image(photo, "JPEG"))]))
    expected = {line["uri"]: line["count"] for line in headcount(*command[:2], "--json").lines}
    injected_faults, last_faults, rng = set(), {}, random.Random(0)

    def inject_fault(*request):
        """Never fail the same request twice in a row."""
        fault = None if last_faults.get(request) else rng.choice([(503, "SlowDown"), "truncate", "drop", None])
        last_faults[request] = fault
        injected_faults.add(fault)
        return fault

    s3.inject_fault = inject_fault
    assert headcount(*command).status == 0
    actual = {row["uri"]: row["count"] for row in read_counts(table_uri).to_pylist()}
    assert actual == pytest.approx(expected, abs=0.01)
    assert len(expected) == 10
    assert len(injected_faults) == 4


def test_next_run_retries_files_with_storage_errors(headcount, s3, photo):
    command, table_uri = upload_frames(s3, photo, "retry", 3)
    s3.bucket.put_object(Key="retry/a.tar", Body=build_tar([("1.jpg", encode_image(photo, "JPEG"))]))
    faults = {"0.jpg": (503, "SlowDown"), "1.jpg": (403, "AccessDenied"), "a.tar": (500, "InternalError")}
    s3.inject_fault = lambda method, path: faults.get(path[-5:]) if method == "GET" else None
    assert headcount(*command).matches_error("503 SlowDown", "access is denied", "3 of 4 images failed")
    expected_codes = ["storage-unavailable", "access-denied", None, "storage-unavailable"]
    assert read_counts(table_uri)["error_code"].to_pylist() == expected_codes
    faults.clear()
    assert [len(headcount(*command).lines) for _ in range(2)] == [3, 0]
    assert read_counts(table_uri)["error"].to_pylist() == [None] * 4
    for file in storage.list_files(table_uri):
        assert ACCESS_KEY_ID.encode() not in storage.read_bytes(file.uri)


def test_recount_keeps_the_count_of_an_object_in_cold_storage(headcount, s3, photo):
    command, table_uri = upload_frames(s3, photo, "glacier", 2)
    assert headcount(*command).status == 0
    original_row = read_counts(table_uri).to_pylist()[1]
    s3.inject_fault = lambda method, path: (403, "InvalidObjectState") if path.endswith("glacier/1.jpg") else None
    assert headcount(*command, "--model", "mcnn-b").status == 0
    assert json.loads(storage.read_bytes(f"{table_uri}/_runs/latest.json"))["archived"] == 1
    assert read_counts(table_uri).to_pylist()[1] == original_row
    s3.inject_fault = lambda method, path: None
    assert [line["uri"] for line in headcount(*command, "--model", "mcnn-b").lines] == [original_row["uri"]]


@pytest.mark.parametrize(
    ("fault", "expected_message"),
    [
        ((400, "ExpiredToken"), "credentials were rejected, because they have expired"),
        ((403, "AccessDenied"), "access is denied"),
        ((503, "SlowDown"), "stopped after 20 consecutive failures"),
    ],
)
def test_error_that_affects_every_image_stops_the_run(headcount, s3, photo, fault, expected_message):
    http_status, error_code = fault
    command, table_uri = upload_frames(s3, photo, error_code, 24)
    methods = ("GET", "HEAD") if http_status == 403 else ("GET",)
    s3.inject_fault = lambda method, path: fault if method in methods and path.endswith(".jpg") else None
    result = headcount(*command)
    assert result.matches_error(expected_message)
    assert ACCESS_KEY_ID not in result.err + result.out
    if http_status != 403:
        summary = json.loads(storage.read_bytes(f"{table_uri}/_runs/latest.json"))
        assert (summary["status"], expected_message in summary["error"]) == ("failed", True)
        assert len(read_counts(table_uri)) >= 20 if http_status == 503 else not read_counts(table_uri)


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"AWS_SECRET_ACCESS_KEY": f"{SECRET_ACCESS_KEY}!"}, "the secret key is wrong"),
        ({"AWS_ACCESS_KEY_ID": f"{ACCESS_KEY_ID}X"}, "the access key is unknown"),
        ({"AWS_ACCESS_KEY_ID": f"{ACCESS_KEY_ID}\n"}, "a line break"),
        ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "no AWS credentials"),
        ({"AWS_ACCESS_KEY_ID": "", "AWS_WEB_IDENTITY_TOKEN_FILE": "/absent", "AWS_ROLE_ARN": "role"}, "/absent"),
        ({"AWS_PROFILE": "nobody"}, "nobody"),
    ],
)
def test_invalid_credentials_are_reported_and_redacted(
    headcount, s3, monkeypatch, tmp_path, overrides, expected_message
):
    if "key is" in expected_message and not s3.is_minio:
        pytest.skip("moto accepts any credentials")
    for name, value in (overrides | {"AWS_DEFAULT_REGION": "us-east-1", "HOME": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    requests = []
    s3.inject_fault = lambda *request: requests.append(request)
    result = headcount("count", "s3://crowds/a.jpg", "--out", "s3://crowds/rejected")
    assert result.matches_error(expected_message)
    assert sum("rejected" in path for _, path in requests) <= 2
    assert ACCESS_KEY_ID not in result.err
    assert SECRET_ACCESS_KEY not in result.err


def test_video_is_streamed_and_a_storage_error_is_not_reported_as_corruption(
    headcount, s3, tmp_path, photo, monkeypatch
):
    monkeypatch.setattr(video_demuxer, "_READAHEAD_BYTES", 40_000)
    write_video(tmp_path / "a.mkv", (np.roll(photo, 50 * step, 1) for step in range(60)), range(0, 6000, 100), g="2")
    remote_uri, request_indices = s3.upload_directory(tmp_path, "video"), itertools.count()
    local_counts, remote_counts = (
        [line["count"] for line in headcount("count", source, "--json").lines] for source in (tmp_path, remote_uri)
    )
    assert local_counts == remote_counts != []
    s3.inject_fault = lambda _, path: (403, "AccessDenied") if "mkv" in path and next(request_indices) > 12 else None
    assert headcount("count", remote_uri, "--json").lines[-1]["error_code"] == "access-denied"


@pytest.mark.usefixtures("embedded_ray")
def test_worker_without_the_drivers_read_access_stops_the_run(headcount, s3, photo):
    (command, table_uri), request_indices = upload_frames(s3, photo, "roles", 2), itertools.count()
    s3.inject_fault = lambda _, path: (403, "AccessDenied") if path.endswith(".jpg") and next(request_indices) else None
    assert headcount(*command).matches_error("node", "access is denied")
    assert not read_counts(table_uri)


@pytest.mark.usefixtures("embedded_ray")
def test_preprocess_train_and_count_run_from_s3_to_s3(headcount, s3, scenes):
    dataset_uri = s3.upload_directory(scenes, "a [b] #1+%")
    for expected_count in (16, 0):
        summary = headcount("preprocess", dataset_uri, "s3://crowds/table", "--json").lines[0]
        assert summary["succeeded"] == expected_count
    options = ("--recipe", "demo", "--passes", 3, "--executor", "local")  # test_cluster.py trains on Ray from S3.
    assert headcount("train", "s3://crowds/table", "s3://crowds/model/", *options).status == 0
    for expected_count in (4, 0):
        options = ("--prefix", "test_", "--model", "s3://crowds/model", "--out", "s3://crowds/counts", "--json")
        assert len(headcount("count", dataset_uri, *options).lines) == expected_count
    counter = Counter("s3://crowds/model")
    expected = [counter.count(path).count for path in sorted(scenes.glob("test_data/images/*"))]
    assert read_counts("s3://crowds/counts")["count"].to_pylist() == pytest.approx(expected, abs=0.01)
    assert not list(s3.bucket.objects.filter(Prefix="model/_training"))
    assert headcount("count", "s3://crowds/missing").matches_error("no such file")
    assert headcount("count", "s3://missing/a.jpg").matches_error("s3://missing/a.jpg")

"""The HTTP API, over a backend in this process."""

import base64
import http.client
import io
import json
import socket
import struct
import subprocess
import sys
import time
import zlib
from pathlib import Path

import numpy as np
import pytest
import requests
from PIL import Image

from headcount import Camera, Counter
from headcount.errors import HeadcountError
from headcount.models.model_directory import load_model, save_model
from headcount.serving import uploads
from headcount.serving.catalog import load_catalog
from headcount.web import server as http_server
from support.factories import HALVES, encode_image, write_file
from support.http_server import BEARER_HEADERS, TOKEN, InProcessBackend, start_test_server
from support.processes import wait_until


def open_connection(url):
    return socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), timeout=30)


def read_error_response(stream):
    response = http.client.HTTPResponse(stream)
    response.begin()
    return response.status, json.load(response)["code"]


def test_raw_and_multipart_uploads_return_the_cli_json_fields(url, jpeg, headcount, tmp_path):
    for model in ("default", "mcnn-a"):
        (expected,) = headcount("count", write_file(tmp_path / "é.jpg", jpeg), "--model", model, "--json").lines
        for name, upload in ((None, {"data": jpeg}), ("é.jpg", {"files": {"image": ("é.jpg", jpeg)}})):
            response = requests.post(f"{url}/count?model={model}", **upload).json()
            approximate_fields = {field: pytest.approx(expected[field], abs=0.05) for field in ("count", "low", "high")}
            assert response == expected | approximate_fields | {
                "uri": name,
                "density": None,
                "overlay": None,
                "preview": None,
            }
    assert [(entry["name"], entry["default"]) for entry in requests.get(f"{url}/models").json()] == [
        (load_model("default").name, True),
        ("mcnn-a", False),
    ]
    assert 'headcount_requests_total{status="200"}' in requests.get(f"{url}/metrics").text


def test_density_and_overlay_are_included_on_request(url, jpeg, counter):
    response = requests.post(f"{url}/count?density=true&overlay=1", jpeg).json()
    density = np.frombuffer(base64.b64decode(response["density"]["data"]), "<f4").reshape(
        response["density"]["height"], -1
    )
    np.testing.assert_allclose(density, counter.count(jpeg).density, atol=1e-4)
    overlay, original = (Image.open(io.BytesIO(data)) for data in (base64.b64decode(response["overlay"][23:]), jpeg))
    overlay = overlay.resize(original.size)
    change = np.abs(np.subtract(overlay.reduce(4), original.reduce(4), dtype=float)).sum(axis=2)
    change, density = change[:45], density[:45]  # Above the legend.
    assert change[density > np.percentile(density, 95)].mean() > 3 * change[density < np.median(density)].mean()


def test_zones_come_from_the_servers_file_or_with_the_request(url, jpeg, counter):
    expected = counter.count(jpeg, camera=Camera(**HALVES)).zones
    for query, form in (("?camera=north", None), ("", {"settings": json.dumps(HALVES)})):
        response = requests.post(f"{url}/count{query}", form, files={"image": jpeg}).json()
        assert {zone["name"]: (zone["count"], zone["per_m2"]) for zone in response["zones"]} == {
            name: pytest.approx(tuple(zone), abs=0.05) for name, zone in expected.items()
        }
    for query, settings, code in (
        ("?camera=south", None, "unknown_camera"),
        ("?camera=north", "{}", "bad_request"),
        ("", "[1]", "bad_request"),
        ("", '{"zone": 1}', "bad_request"),
        ("", json.dumps(HALVES | {"frame_wh": [320, 100]}), "bad_image"),
    ):
        assert (
            requests.post(f"{url}/count{query}", {"settings": settings}, files={"image": jpeg}).json()["code"] == code
        )


def test_a_cameras_model_applies_unless_the_request_names_one(url, jpeg):
    own, named = (requests.post(f"{url}/count?camera=gate{query}", jpeg).json() for query in ("", "&model=default"))
    camera = Camera(frame_wh=[320, 240], ignore_xy=[[[0, 0], [90, 0], [0, 90]]])
    expected_count = Counter("mcnn-a").count(jpeg, camera=camera).count
    assert (own["model"], own["count"]) == ("mcnn-a", pytest.approx(expected_count, abs=0.05))
    assert named["model"] == load_model("default").name


@pytest.mark.parametrize("key", ["model", "stream_url", "Stream-URL", "connection"])
def test_a_requests_settings_cannot_name_a_model_or_a_url(url, jpeg, key):
    response = requests.post(f"{url}/count", {"settings": json.dumps({key: "mcnn-b"})}, files={"image": jpeg})
    assert (response.status_code, "unknown key" in response.json()["error"]) == (400, True)


def test_no_response_has_a_secret_of_the_cameras_file(url, jpeg):
    responses = [requests.get(f"{url}/{path}") for path in ("cameras", "models", "metrics", "openapi.json")]
    responses += [requests.post(f"{url}/count?camera=gate", body) for body in (jpeg, b"x")]
    assert not [response.url for response in responses if "secret" in response.text or ".example" in response.text]
    assert [(camera["name"], camera["model"]) for camera in responses[0].json()] == [
        ("north", None),
        ("gate", "mcnn-a"),
    ]


def test_camera_models_with_one_directory_name_are_distinct_and_show_no_path(tmp_path, jpeg):
    for camera, model in (("north", "mcnn-a"), ("south", "mcnn-b")):
        save_model(str(tmp_path / camera / "model"), load_model(model))
    text = "".join(f'[cameras.{name}]\nmodel = "{name}/model"\n' for name in ("north", "south"))
    with start_test_server(load_catalog(["mcnn-a"], write_file(tmp_path / "cameras.toml", text.encode()))) as url:
        default, north, south = (
            requests.post(f"{url}/count{query}", jpeg).json() for query in ("", "?camera=north", "?camera=south")
        )
        assert default["count"] == north["count"] != south["count"]
        assert (north["model"], south["model"][:6]) == ("model", "model-")
        assert str(tmp_path) not in requests.get(f"{url}/models").text + requests.get(f"{url}/cameras").text
    with pytest.raises(HeadcountError, match="the camera 'west'"):
        load_catalog(["mcnn-a"], write_file(tmp_path / "cameras.toml", b'cameras.west.model = "missing"'))


def build_gigapixel_png():
    header = b"IHDR" + struct.pack(">2I5B", 40_000, 25_000, 8, 0, 0, 0, 0)
    start = encode_image(Image.new("L", (1, 1)), "PNG")
    return start[:12] + header + struct.pack(">I", zlib.crc32(header)) + start[33:]


@pytest.mark.parametrize(
    ("path", "upload", "status", "code", "expected_message"),
    [
        ("count", {"data": b""}, 422, "bad_image", "empty"),
        ("count", {"data": b"s3://bucket/a.jpg"}, 422, "bad_image", "not an image"),
        ("count", {"data": build_gigapixel_png()}, 413, "too_many_pixels", "160 megapixels"),
        ("count", {"files": {"photo": b"x"}}, 400, "bad_request", "field 'image'"),
        ("count", {"files": [("image", b"x")] * 2}, 400, "bad_request", "one file"),
        ("count", {"data": b"x", "headers": {"Content-Type": "multipart/form-data"}}, 400, "bad_request", "boundary"),
        ("count?model=/etc", {}, 404, "unknown_model", "mcnn-a"),
        ("count?url=http://127.0.0.1", {}, 400, "bad_request", "unknown parameter 'url'"),
        ("count?density=perhaps", {}, 400, "bad_request", "density"),
        ("models", {}, 405, "method_not_allowed", "method"),
        ("cuont", {}, 404, "not_found", "/docs"),
    ],
)
def test_bad_request_returns_a_code_and_a_message(url, path, upload, status, code, expected_message):
    response = requests.post(f"{url}/{path}", **upload)
    assert (response.status_code, response.json()["code"]) == (status, code)
    assert expected_message in response.json()["error"]


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({"Host": "localhost:9000", "Origin": "http://localhost:9000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "other.example"}, 403),
        ({"Host": "127.0.0.1.other.example"}, 403),
        ({"Host": "localhost:9000", "Origin": "http://localhost:9001"}, 403),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "other.example@localhost"}, 403),
        ({"Host": "localhost/other.example"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "script"}, 403),
        ({"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "iframe"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 200),
    ],
)
def test_foreign_host_or_origin_requires_a_token(url, authenticated_url, jpeg, headers, expected_status):
    for path in ("", "static/main.js", "healthz", "models", "cameras", "metrics", "docs", "openapi.json"):
        assert requests.get(f"{url}/{path}", headers=headers).status_code == expected_status
    assert requests.post(f"{url}/count", jpeg, headers=headers).status_code == expected_status
    assert requests.get(f"{authenticated_url}/models", headers=headers | BEARER_HEADERS).status_code == 200


def test_health_reflects_backend_readiness(url, monkeypatch):
    assert requests.get(f"{url}/healthz").status_code == 200
    monkeypatch.setattr(InProcessBackend, "ready", False)
    assert requests.get(f"{url}/healthz").status_code == 503


def test_oversized_body_is_rejected_before_it_is_fully_received(url):
    with open_connection(url) as stream:
        stream.sendall(b"POST /count HTTP/1.1\r\nHost: localhost\r\nContent-Length: 500000000\r\n\r\n")
        assert read_error_response(stream) == (413, "body_too_large")
    with open_connection(url) as stream:
        stream.sendall(b"POST /count HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n")
        for _ in range(uploads.MAX_BODY_BYTES // 2**20 + 1):
            stream.sendall(b"100000\r\n" + bytes(2**20) + b"\r\n")
        assert read_error_response(stream) == (413, "body_too_large")


def test_total_buffered_bytes_are_limited_and_released(url, jpeg, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_BUFFERED_BYTES", 100_000)
    with open_connection(url) as stream:
        stream.sendall(b"POST /count HTTP/1.1\r\nHost: localhost\r\nContent-Length: 200000\r\n\r\n" + bytes(99_999))
        time.sleep(0.3)
        assert requests.post(f"{url}/count", jpeg).headers["Retry-After"] == "1"
    wait_until(lambda: requests.post(f"{url}/count", jpeg).status_code == 200, 10)


def test_slow_clients_time_out_without_blocking_other_requests(url, jpeg, monkeypatch):
    for module in (uploads, http_server):
        monkeypatch.setattr(module, "IDLE_TIMEOUT_SECONDS", 2)
    body_streams, header_streams = ([open_connection(url) for _ in range(100)] for _ in range(2))
    for body, header_stream in zip(body_streams, header_streams, strict=True):
        body.sendall(b"POST /count HTTP/1.1\r\nHost: localhost\r\nContent-Length: 90000000\r\n\r\nx")
        header_stream.sendall(b"POST /count HTTP/1.1\r\nHo")
    body_streams[0].sendall(bytes(5_000_000))  # A burst extends the deadline by at most IDLE_TIMEOUT_SECONDS.
    assert requests.post(f"{url}/count", jpeg).status_code == 200
    for body, header_stream in zip(body_streams, header_streams, strict=True):
        with body, header_stream:
            assert (read_error_response(body), header_stream.recv(1)) == ((408, "slow_upload"), b"")


@pytest.mark.parametrize("header", [None, "Bearer", "Bearer wrong", f"Bearer {TOKEN}x", TOKEN, "Basic é", "Basic OmE="])
def test_only_health_and_the_page_are_public(authenticated_url, header):
    def get_status(method, path):
        return requests.request(method, authenticated_url + path, headers={"Authorization": header}).status_code

    protected_paths = (
        "/count",
        "/models",
        "/metrics",
        "/cameras",
        "/editor/parse",
        "/static/x.js",
        "/docs",
        "/docs/static/favicon.png",
        "/openapi.json",
        "/x",
        "/healthz/",
    )
    assert {get_status(method, path) for method in ("GET", "POST") for path in protected_paths} == {401}
    assert [get_status("GET", path) for path in ("/", "/static/main.js", "/healthz")] == [200] * 3


def test_basic_auth_is_accepted_only_for_the_docs(authenticated_url):
    assert [requests.get(authenticated_url + path, auth=("", TOKEN)).status_code for path in ("/docs", "/models")] == [
        200,
        401,
    ]


def test_responses_conform_to_the_openapi_schema(authenticated_url, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    command = [
        Path(sys.executable).with_name("schemathesis"),
        "run",
        f"{authenticated_url}/openapi.json",
        "--checks",
        checks,
    ]
    options = ["--header", f"Authorization: Bearer {TOKEN}", "--max-examples", "50", "--seed", "0"]
    result = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_count_response_matches_the_exported_schema(url, jpeg):
    import jsonschema

    document = json.loads((Path(__file__).parents[2] / "schemas/openapi.json").read_text())
    response = requests.post(f"{url}/count?density=1&overlay=1", jpeg).json()
    jsonschema.validate(response, document | {"$ref": "#/components/schemas/CountResponse"})

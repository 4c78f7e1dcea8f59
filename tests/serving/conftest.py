import json

import pytest

from headcount.serving.catalog import load_catalog
from support.factories import HALVES, encode_image, write_file
from support.http_server import TOKEN, InProcessBackend, start_test_server


@pytest.fixture(scope="session")
def catalog(tmp_path_factory):
    gate = {
        "model": "mcnn-a",
        "stream_url": "rtsp://viewer:secret@camera.example/stream",
        "frame_wh": [320, 240],
        "ignore_xy": [[[0, 0], [90, 0], [0, 90]]],
    }
    document = {"webhook_url": "https://hook.example/secret", "cameras": {"north": HALVES, "gate": gate}}
    path = write_file(tmp_path_factory.mktemp("server") / "cameras.json", json.dumps(document).encode())
    return load_catalog(["default"], path)


@pytest.fixture(scope="session")
def backend(catalog):
    return InProcessBackend(catalog)


@pytest.fixture(scope="module")
def url(catalog, backend):
    with start_test_server(catalog, None, backend) as address:
        yield address


@pytest.fixture(scope="module")
def authenticated_url(catalog, backend):
    with start_test_server(catalog, TOKEN, backend) as address:
        yield address


@pytest.fixture(scope="session")
def jpeg(photo):
    return encode_image(photo, "JPEG")

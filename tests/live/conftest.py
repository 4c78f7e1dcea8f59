from contextlib import closing

import pytest

from support.live_servers import HttpServer, start_mediamtx


@pytest.fixture
def http_server():
    with closing(HttpServer()) as server:
        yield server


@pytest.fixture(scope="module")
def rtsp_server(tmp_path_factory):
    with closing(start_mediamtx(tmp_path_factory.mktemp("mediamtx"), password="s3cr@t#1")) as server:
        yield server

import pytest

from support.s3_server import S3Server


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    server = S3Server(tmp_path_factory.mktemp("s3"))
    yield server
    server.close()


@pytest.fixture(scope="module")
def s3_environment(s3_server):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (s3_server.environment | {"AWS_MAX_ATTEMPTS": "4"}).items():
            patch.setenv(name, value)
        yield


@pytest.fixture
def s3(s3_server, s3_environment):
    yield s3_server
    s3_server.reset_hooks()

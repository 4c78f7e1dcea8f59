"""Calls over Unix sockets, with a listener in this process."""

import asyncio
import socket
import tempfile
from pathlib import Path

import pytest

from headcount.serving.local_transport import LocalReplicas, remove_socket, start_listener


@pytest.fixture
def directory():
    with tempfile.TemporaryDirectory() as name:  # tmp_path can exceed the length limit of a socket's address.
        yield Path(name)


def test_concurrent_calls_return_their_own_results(directory):
    start_listener(directory, lambda data, count: data * count)
    replicas, payloads = LocalReplicas(directory, 1), [bytes([index]) * 10**index for index in range(7)]

    async def call_all():
        return await asyncio.gather(*(replicas.call(payload, 2) for payload in payloads))

    assert asyncio.run(call_all()) == [payload * 2 for payload in payloads]


def test_no_call_is_sent_unless_every_replica_listens(directory):
    start_listener(directory / "on-another-machine", len)
    start_listener(directory, len)
    assert asyncio.run(LocalReplicas(directory, 2).call(b"x")) is None
    assert asyncio.run(LocalReplicas(directory / "removed", 1).call(b"x")) is None


def test_no_call_is_sent_to_a_removed_socket(directory):
    start_listener(directory, len)
    assert asyncio.run(LocalReplicas(directory, 1).call(b"x")) == 1
    remove_socket(directory)
    assert asyncio.run(LocalReplicas(directory, 1).call(b"x")) is None


def test_a_replica_that_exits_fails_its_call_and_is_then_skipped(directory):
    listener = socket.create_server(str(directory / "1.sock"), family=socket.AF_UNIX)

    async def call_and_close():
        asyncio.get_running_loop().call_soon(listener.close)
        await LocalReplicas(directory, 1).call(b"x")

    with pytest.raises(ConnectionError):
        asyncio.run(call_and_close())
    assert asyncio.run(LocalReplicas(directory, 1).call(b"x")) is None
    assert list(directory.iterdir()) == []


@pytest.mark.parametrize("replacement", ["shared directory", "symbolic link"])
def test_a_directory_that_is_not_private_is_not_used(directory, replacement):
    socket_directory = directory / "sockets"
    socket_directory.mkdir(mode=0o700)
    start_listener(socket_directory, len)
    assert asyncio.run(LocalReplicas(socket_directory, 1).call(b"x")) == 1
    if replacement == "shared directory":
        socket_directory.chmod(0o777)
    else:
        socket_directory.symlink_to(socket_directory.rename(directory / "target"))
    assert asyncio.run(LocalReplicas(socket_directory, 1).call(b"x")) is None

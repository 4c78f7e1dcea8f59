"""Calls from the gateway to replicas on its own machine, over Unix sockets.

A call through a Serve handle costs about as much CPU time as counting the image. Each connection here carries one
pickled call and its result. The sockets are in a directory that only the server's user can open.
"""

import asyncio
import os
import pickle
import socket
import stat
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

_BACKLOG = 256  # Waiting connections are the replica's queue. The gateway's in-flight limit keeps it shorter.
_RECEIVE_BYTES = 2**16
_TRUNCATION_ERRORS = (EOFError, pickle.UnpicklingError)


def start_listener(directory: Path, function: Callable[..., object]) -> None:
    """Serve calls to `function` on a background thread, if this process can use the gateway's `directory`."""
    with suppress(OSError):  # On another machine, the directory does not exist.
        if _is_private_directory(directory):
            address = str(_get_socket_path(directory))
            listener = socket.create_server(address, family=socket.AF_UNIX, backlog=_BACKLOG)
            threading.Thread(target=_serve_calls, args=(listener, function), daemon=True).start()


def remove_socket(directory: Path) -> None:
    """Stop the gateway from sending calls to this process's listener."""
    with suppress(OSError):
        _get_socket_path(directory).unlink()


def _get_socket_path(directory: Path) -> Path:
    return directory / f"{os.getpid()}.sock"


def _is_private_directory(directory: Path) -> bool:
    """Return True if only this user can open `directory`. Both sides unpickle what they receive through it."""
    status = directory.lstat()
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077


def _serve_calls(listener: socket.socket, function: Callable[..., object]) -> None:
    with listener:  # If the thread fails, calls are refused and go through Serve, instead of waiting.
        while True:
            connection, _ = listener.accept()
            # The gateway closes the connection of a request that has timed out.
            with connection, connection.makefile("rb") as stream, suppress(ConnectionError, *_TRUNCATION_ERRORS):
                connection.sendall(pickle.dumps(function(*pickle.load(stream))))


class LocalReplicas:
    """The gateway's side. It is used only while all `replica_count` replicas listen, so that none is left idle."""

    def __init__(self, directory: Path, replica_count: int) -> None:
        self._directory, self._replica_count = directory, replica_count
        self._in_flight_counts = Counter[str]()

    async def call(self, *arguments: object) -> Any:
        """Return the least loaded replica's result, or None if the call was not sent.

        Raise ConnectionError if the replica exits before it responds.
        """
        try:  # A cleaner of temporary files may remove the directory, and another user may then create it.
            if not _is_private_directory(self._directory):
                return None
            addresses = [entry.path for entry in os.scandir(self._directory)]
        except FileNotFoundError:
            return None
        if len(addresses) < self._replica_count:
            return None
        address, loop = min(addresses, key=self._in_flight_counts.__getitem__), asyncio.get_running_loop()
        with socket.socket(socket.AF_UNIX) as connection:
            connection.setblocking(False)
            try:
                connection.connect(address)  # A Unix socket connects or fails at once.
            except ConnectionRefusedError:  # The replica has exited. Its replacement creates another socket.
                Path(address).unlink(missing_ok=True)
                return None
            except BlockingIOError, FileNotFoundError:
                return None
            self._in_flight_counts[address] += 1
            try:
                await loop.sock_sendall(connection, pickle.dumps(arguments))
                chunks = []
                while chunk := await loop.sock_recv(connection, _RECEIVE_BYTES):
                    chunks.append(chunk)
                return pickle.loads(b"".join(chunks))
            except _TRUNCATION_ERRORS:
                raise ConnectionError("the replica closed the connection before its response was complete") from None
            finally:
                self._in_flight_counts[address] -= 1

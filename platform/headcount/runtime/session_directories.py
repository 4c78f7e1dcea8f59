"""Bounding the disk space of embedded Ray sessions. Ray never removes a session's directory."""

import fcntl
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_LOCK_FILE_NAME = "headcount.lock"


@contextmanager
def claim_session_directory(directory: Path) -> Iterator[None]:
    """Lock `directory` for the duration of the block, and remove the directories of headcount's finished sessions.

    A session's logs thus remain until the next one starts, even after SIGKILL. Other programs' sessions are kept.
    """
    temp_path = directory / f"{_LOCK_FILE_NAME}.new"
    with temp_path.open("w") as lock_file:
        with suppress(OSError):  # The filesystem does not support locks.
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            temp_path.rename(directory / _LOCK_FILE_NAME)  # Only now, so that no other process finds it unlocked.
        for path in directory.parent.glob(f"session_2*/{_LOCK_FILE_NAME}"):
            with suppress(OSError), path.open("r+") as other_lock_file:
                fcntl.flock(other_lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(path.parent)
        yield

"""The storage backend for local filesystems."""

import errno
import glob
import os
import shutil
import time
import uuid
from collections.abc import Buffer, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from stat import S_IMODE, S_ISDIR, S_ISREG
from typing import BinaryIO

from headcount.errors import NotFoundError, StorageError
from headcount.storage.file_info import FileInfo, escape_non_utf8

TEMP_FILE_SUFFIX = ".unfinished"
_DEVICE_DIRECTORY = Path("/dev")
_MISSING_PATH_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)


class LocalStore:
    error_types: tuple[type[Exception], ...] = (OSError,)

    def translate_error(self, error: Exception, action: str, uri: str) -> StorageError:
        assert isinstance(error, OSError)
        failed_path = error.filename if action == "list" and isinstance(error.filename, str) else uri
        message_prefix = f"cannot {action} {escape_non_utf8(failed_path)}"
        if isinstance(error, FileNotFoundError):
            return NotFoundError(f"{message_prefix}: no such file or directory")
        return StorageError(f"{message_prefix}: {error.strerror or error}")

    def stat(self, uri: str) -> FileInfo | None:
        return _get_file_info(uri, Path(uri)) if S_ISREG(_read_mode(uri)) else None

    def is_directory(self, uri: str) -> bool:
        return S_ISDIR(_read_mode(uri))

    def walk(self, uri: str, prefix: str = "", ancestors: frozenset[str] = frozenset()) -> Iterator[FileInfo]:
        # Datasets are often assembled from symlinks, so these are followed. `ancestors` detects cycles.
        if not self.is_directory(uri) or (real_path := os.path.realpath(uri)) in ancestors:
            return
        name_prefix, separator, remaining_prefix = prefix.partition("/")
        try:
            directory_fd = os.open(uri, os.O_RDONLY)  # A stat relative to it does not resolve the entire path.
        except FileNotFoundError:  # Deleted concurrently, for example by a retention job.
            return
        directory, subdirectories = f"{uri.rstrip('/')}/", []
        with ExitStack() as stack:
            stack.callback(os.close, directory_fd)
            for entry in stack.enter_context(os.scandir(directory_fd)):
                name = entry.name
                if name[0] == "." or name == "lost+found":
                    continue
                if prefix and not (name == name_prefix if separator else name.startswith(name_prefix)):
                    continue
                if not entry.is_file(follow_symlinks=False):
                    if entry.is_dir(follow_symlinks=False) or Path(directory, name).is_dir():
                        subdirectories.append(directory + name)
                        continue
                    if not entry.is_symlink():
                        continue
                if not separator:
                    yield _get_file_info(directory + name, entry)
        for subdirectory in subdirectories:
            yield from self.walk(subdirectory, remaining_prefix, ancestors | {real_path})

    def list_subdirectories(self, uri: str) -> Iterator[str]:
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(uri) as entries:
            yield from (entry.name for entry in entries if entry.is_dir())

    def glob(self, pattern: str) -> Iterator[FileInfo]:
        # Match before making paths absolute, because the working directory's path may contain glob characters.
        matches = set(map(os.path.abspath, glob.iglob(os.path.expanduser(pattern), recursive=True)))  # noqa: PTH111, PTH207
        for match in matches:
            path = Path(match)
            if not path.name.startswith(".") and matches.isdisjoint(map(str, path.parents)):
                if path.is_dir():
                    yield from self.walk(match)
                elif path.is_file():
                    yield _get_file_info(match, path)

    def read_bytes(self, uri: str) -> bytes:
        return Path(uri).read_bytes()

    def read_range(self, uri: str, offset: int, length: int) -> bytes:
        with Path(uri).open("rb") as stream:
            size = stream.seek(0, os.SEEK_END)
            stream.seek(offset if offset >= 0 else max(0, size + offset))
            return stream.read(min(length, size))

    def open_file(self, source: str | FileInfo, readahead_bytes: int) -> BinaryIO:
        return Path(source if isinstance(source, str) else source.uri).open("rb")

    def write_file(self, uri: str, content: bytes | Iterable[bytes], *, overwrite: bool) -> bool:
        with _stage_file(Path(uri), [content] if isinstance(content, Buffer) else content) as temp_path:
            if overwrite:
                temp_path.replace(uri)
                return True
            try:
                os.link(temp_path, uri)  # Unlike a rename, this fails if `uri` exists.
            except OSError:
                if os.path.lexists(uri):
                    return False
                temp_path.replace(uri)  # exFAT and some network filesystems have no hard links.
        return True

    def remove_file(self, uri: str) -> None:
        Path(uri).unlink(missing_ok=True)

    def remove(self, uri: str) -> None:
        if self.is_directory(uri):
            shutil.rmtree(uri)
        else:
            self.remove_file(uri)


@contextmanager
def _stage_file(path: Path, chunks: Iterable[bytes]) -> Iterator[Path]:
    """Yield a temporary file beside `path` that durably contains `chunks`, for the caller to rename or link."""
    existing_mode = _read_mode(str(path))
    # /dev/stdout is a symlink, which resolves to a regular file if stdout is redirected.
    if path.parent == _DEVICE_DIRECTORY or (existing_mode and not S_ISREG(existing_mode) and not path.is_dir()):
        raise OSError("it is a device or a pipe, not a regular file")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except FileExistsError as error:
        raise OSError(f"{escape_non_utf8(str(error.filename))} is not a directory") from None
    temp_path = path.with_name(f"_{uuid.uuid4().hex}{TEMP_FILE_SUFFIX}")
    try:
        with temp_path.open("wb") as stream:
            if S_ISREG(existing_mode):
                with suppress(OSError):  # exFAT and some network filesystems have no permission bits.
                    os.fchmod(stream.fileno(), S_IMODE(existing_mode))
            stream.writelines(chunks)
            stream.flush()
            os.fsync(stream.fileno())
        yield temp_path
    finally:
        temp_path.unlink(missing_ok=True)
    # Without this fsync, a power failure could lose the rename but persist a later removal of compacted parts.
    directory_fd = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(directory_fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network filesystems cannot fsync a directory.
            raise
    finally:
        os.close(directory_fd)


def _read_mode(uri: str) -> int:
    """Return the `st_mode` of `uri`, or 0 if it does not exist. `Path.is_dir` would also hide EACCES and EIO."""
    try:
        return Path(uri).stat().st_mode
    except ValueError:  # A null character.
        return 0
    except OSError as error:
        if error.errno in _MISSING_PATH_ERRNOS:
            return 0
        raise


def _get_file_info(uri: str, entry: Path | os.DirEntry[str]) -> FileInfo:
    try:
        stat_result = entry.stat()
    except OSError:  # A dangling symlink, or a file deleted during the listing. The later read reports the error.
        return FileInfo(uri, "missing", 0, time.time())
    size = stat_result.st_size
    # A named tuple's own constructor is a Python function, which would take a tenth of the listing time.
    return tuple.__new__(FileInfo, (uri, f"{size}-{stat_result.st_mtime_ns}", size, stat_result.st_mtime, False))

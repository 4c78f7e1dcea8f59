"""Streams the images in tar and zip archives, one at a time."""

import errno
import logging
import re
import tarfile
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, BinaryIO, NamedTuple, Self

from headcount import storage
from headcount.errors import ChecksumError, HeadcountError, ImageError, StorageError
from headcount.media.discovery import is_container, is_ignored, is_image, record_skipped, validate_file_size
from headcount.media.image_decoder import DecodedImage

logger = logging.getLogger(__name__)

MEMBER_SEPARATOR = "!/"  # Between an archive's URI and a member's name.
_MAX_HEADER_BYTES = 2**20
_READAHEAD_BYTES = 2**22
_ZIP_SIGNATURES = (b"PK\3\4", b"PK\5\6")
_TAR_EXTENDED_HEADER_TYPES = (b"x", b"g", b"X", b"L", b"K")  # PAX headers and GNU long names.
_TAR_END_PATTERN = re.compile("empty header|truncated header|unexpected end of data|Not a gzipped file")
_HIDDEN_PATH_PATTERN = re.compile(r"(^|/)\.(?!\./)")


class ArchiveMember(NamedTuple):
    uri: str
    read: Callable[[], bytes | DecodedImage]  # Valid only until the iterator advances.
    video_seconds: float | None = None


def iter_members(
    uri: str, zip_encoding: str | None = None, skipped: Counter[str] | None = None
) -> Iterator[ArchiveMember]:
    """Yield the images of the archive at `uri` in stored order. Raise ImageError if corruption prevents continuing."""
    name_counts: Counter[str] = Counter()
    with storage.open_file(uri, _READAHEAD_BYTES) as stream, _translate_archive_errors("archive"):
        is_zip = stream.read(4) in _ZIP_SIGNATURES or uri.lower().endswith(".zip")
        stream.seek(0)
        entries = _iter_zip_entries(_open_zip(stream, uri, zip_encoding)) if is_zip else _iter_tar_entries(stream)
        for stored_name, read_entry in entries:
            name = "/".join(part for part in re.split(r"[/\\]", stored_name) if part not in ("", "."))
            if _HIDDEN_PATH_PATTERN.search(name) or is_ignored(name):
                continue
            if not (is_image(name) or is_container(name)):
                record_skipped(skipped, name)
                continue
            name_counts[name] += 1  # `tar --append` can store the same name again.
            suffix = f"#{name_counts[name]}" if name_counts[name] > 1 else ""
            yield ArchiveMember(f"{uri}{MEMBER_SEPARATOR}{name}{suffix}", partial(_read_member, uri, name, read_entry))


def _read_member(archive_uri: str, name: str, read_entry: Callable[[], bytes]) -> bytes:
    if is_container(name):
        raise ImageError("an archive or a video inside an archive is not supported")
    with storage.translate_read_errors(archive_uri), _translate_archive_errors("archive member"):
        return read_entry()


@contextmanager
def _translate_archive_errors(subject: str) -> Iterator[None]:
    """Convert parser and decompressor exceptions to ImageError. I/O errors propagate."""
    try:
        yield
    except HeadcountError:
        raise
    except Exception as error:  # Each decompressor has its own exception types. Some raise OSError with no errno.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):  # EINVAL: seek to a corrupt offset.
            raise
        cause = str(error).partition(":")[0] or "unexpected end of file"
        raise ImageError(f"the {subject} is truncated or corrupt ({cause})") from None


def _open_zip(stream: BinaryIO, uri: str, encoding: str | None) -> zipfile.ZipFile:
    """Open a zip file. Names without the UTF-8 flag are read as UTF-8 if all are valid, and as `encoding` otherwise."""
    with suppress(UnicodeDecodeError):
        return zipfile.ZipFile(stream, metadata_encoding="utf-8")
    try:
        archive = zipfile.ZipFile(stream, metadata_encoding=encoding or "cp437")
    except UnicodeDecodeError:
        raise ImageError(
            f"the zip file's member names are not valid {encoding or 'UTF-8'}; see --zip-encoding"
        ) from None
    if not encoding:
        logger.warning("%s: member names are not UTF-8, and are read as cp437; pass --zip-encoding to change that", uri)
    return archive


def _iter_zip_entries(archive: zipfile.ZipFile) -> Iterator[tuple[str, Callable[[], bytes]]]:
    def read_entry(entry: zipfile.ZipInfo) -> bytes:
        validate_file_size(entry.file_size)
        if entry.flag_bits & 1:
            raise ImageError("the archive member is encrypted")
        # zipfile does not bound the output size of the other decompressors.
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ImageError(f"the zip member uses compression method {entry.compress_type}; expected Deflate or none")
        with archive.open(entry) as member:
            return member.read(entry.file_size + 1)  # Without a size, zipfile inflates everything before any check.

    with archive:
        for entry in sorted(archive.infolist(), key=lambda entry: entry.header_offset):
            if not entry.is_dir():
                yield entry.filename, partial(read_entry, entry)


def _iter_tar_entries(stream: BinaryIO) -> Iterator[tuple[str, Callable[[], bytes]]]:
    is_at_end_marker = False
    read_errors: list[Exception] = []

    class StrictTarInfo(tarfile.TarInfo):
        """Rejects a corrupt or missing header, which tarfile treats as the end, and bounds extended headers."""

        @classmethod
        def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
            nonlocal is_at_end_marker
            try:
                header = super().fromtarfile(archive)
            except tarfile.HeaderError as error:
                if str(error) == "end of file header":
                    is_at_end_marker = True
                elif str(error) != "empty header" or not is_at_end_marker:
                    raise tarfile.ReadError(error) from None
                raise
            is_at_end_marker = False
            return header

        def _proc_member(self, archive: tarfile.TarFile) -> Any:
            if self.type in _TAR_EXTENDED_HEADER_TYPES and not 0 <= self.size <= _MAX_HEADER_BYTES:
                raise ImageError("the archive is corrupt (a header is over 1 MB)")
            return super()._proc_member(archive)  # type: ignore[misc]

    def read_entry(entry: tarfile.TarInfo) -> bytes:
        validate_file_size(entry.size)
        if not entry.isfile() or (member := archive.extractfile(entry)) is None:
            raise ImageError("the archive member is a link, not a file")
        try:
            return member.read()
        except Exception as error:
            read_errors.append(error)  # A decompressor reports a failed checksum only once.
            raise

    # With ignore_zeros, concatenated tar files are read completely, and the decompressor verifies its checksum.
    with (
        tarfile.open(fileobj=stream, mode="r:*", tarinfo=StrictTarInfo, ignore_zeros=True) as archive,
        _detect_stream_corruption(is_compressed=archive.fileobj is not stream),
    ):
        while entry := archive.next():
            if entry.size < 0 or archive.offset <= entry.offset:  # tarfile would loop forever.
                raise tarfile.ReadError("negative member size")
            archive.members.clear()  # type: ignore[attr-defined]
            if not entry.isdir():
                yield entry.name, partial(read_entry, entry)
            if read_errors:
                raise read_errors[0]


@contextmanager
def _detect_stream_corruption(*, is_compressed: bool) -> Iterator[None]:
    """Raise ChecksumError if a compressed tar fails other than by ending early or by having trailing bytes."""
    try:
        yield
    except Exception as error:
        is_io_error = isinstance(error, StorageError) or getattr(error, "errno", None) is not None
        if not is_compressed or is_io_error or isinstance(error, EOFError) or _TAR_END_PATTERN.match(str(error)):
            raise
        raise ChecksumError(f"the archive is corrupt ({error!s:.100})") from None

"""Reads many images. An image that cannot be read produces a result that contains the error."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from headcount import storage
from headcount.errors import CredentialsError, HeadcountError, ImageError, StorageError
from headcount.media.archives import ArchiveMember, iter_members
from headcount.media.discovery import is_archive, is_container, is_image, validate_file_size
from headcount.media.image_decoder import DecodedImage, has_image_signature
from headcount.schemas.cameras import RecordingConfig
from headcount.storage import FileInfo
from headcount.storage.prefetch import prefetch_map

_MAX_PREFETCH_BYTES = 2**26

type ConfigGetter = Callable[[str], RecordingConfig]  # Returns the settings that apply to a URI.


class FetchResult(NamedTuple):
    uri: str
    version: str
    content: bytes | DecodedImage | HeadcountError
    video_seconds: float | None = None

    @property
    def size_bytes(self) -> int:
        """The size of the encoded image, or 0 for a video frame or an error."""
        return len(self.content) if isinstance(self.content, bytes) else 0


def fetch_files(
    files: Iterable[FileInfo],
    frame_interval_seconds: float,
    get_config: ConfigGetter | None = None,
    skipped: Counter[str] | None = None,
) -> Iterator[FetchResult]:
    """Yield a result for each image file, archive member and sampled video frame in `files`.

    A container that cannot be read to its end also yields a failed result under its own URI.
    """
    for is_container_group, group in groupby(files, is_container_file):
        if not is_container_group:
            yield from prefetch_map(fetch_file, group, max_bytes=_MAX_PREFETCH_BYTES, get_size=lambda file: file.size)
            continue
        for container in group:
            try:
                for member in iter_container_members(container.uri, frame_interval_seconds, get_config, skipped):
                    yield fetch_member(member, container.version)
            except (ImageError, StorageError) as error:
                yield build_failed_result(container.uri, container.version, error)


def iter_container_members(
    uri: str, frame_interval_seconds: float, get_config: ConfigGetter | None = None, skipped: Counter[str] | None = None
) -> Iterator[ArchiveMember]:
    """Yield the images of an archive, or one frame of a video per `frame_interval_seconds`.

    `skipped` is incremented for each archive member that is not an image, under its suffix.
    """
    config = get_config(uri) if get_config else RecordingConfig()
    if is_archive(uri):
        return iter_members(uri, config.zip_encoding, skipped)
    from headcount.media.video_frames import iter_frames  # Deferred: importing av is slow.

    return iter_frames(uri, frame_interval_seconds, config)


def is_container_file(file: FileInfo) -> bool:
    """Decide by the suffix. A file with an unknown suffix, which the user named explicitly, is probed for video."""
    if is_container(file.uri) or is_image(file.uri) or not file.size:
        return is_container(file.uri)
    try:
        if has_image_signature(storage.read_range(file.uri, 0, 16)):
            return False
        from headcount.media.video_demuxer import open_video  # Deferred: importing av is slow.

        with open_video(file.uri, frame_rate=1):
            return True
    except ImageError, StorageError:  # `fetch_file` reports the error.
        return False


def fetch_file(file: FileInfo) -> FetchResult:
    def read_file() -> bytes:
        validate_file_size(file.size)
        return storage.read_bytes(file.uri)

    return fetch_member(ArchiveMember(file.uri, read_file), file.version)


def fetch_member(member: ArchiveMember, version: str) -> FetchResult:
    try:
        return FetchResult(member.uri, version, member.read(), member.video_seconds)
    except (ImageError, StorageError) as error:
        return build_failed_result(member.uri, version, error)._replace(video_seconds=member.video_seconds)


def build_failed_result(uri: str, version: str, error: HeadcountError) -> FetchResult:
    """Wrap `error` in a result. A CredentialsError is raised instead, because every other read would fail too."""
    if isinstance(error, CredentialsError):
        raise error
    return FetchResult(uri, version, error)

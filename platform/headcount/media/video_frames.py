"""Iterates over a video's frames, with the display rotation and pixel aspect ratio applied."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from fractions import Fraction
from functools import partial
from typing import Any

import av
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter
from numpy.typing import NDArray

from headcount.errors import ImageError
from headcount.media.archives import ArchiveMember
from headcount.media.bit_depth import convert_to_8_bits
from headcount.media.image_decoder import DecodedImage, validate_pixel_count
from headcount.media.video_demuxer import VideoDemuxer, open_video
from headcount.media.video_reader import VideoReader
from headcount.schemas.cameras import RecordingConfig

_MAX_DURATION_SECONDS = 366 * 86_400
_TOLERANCE_SECONDS = Fraction(1, 1000)  # Matroska rounds timestamps to milliseconds.
_INTERPOLATION = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


@dataclass(frozen=True)
class VideoFrame:
    """A decoded frame, or its decoding error."""

    uri: str
    seconds: float  # Of real time since the recording started. In a timelapse, this exceeds the playback time.
    creation_time: datetime | None
    content: Any = field(repr=False)  # An av.VideoFrame, or an ImageError.
    sample_aspect_ratio: Fraction | None

    @property
    def error(self) -> ImageError | None:
        return self.content if isinstance(self.content, ImageError) else None

    def to_rgb(self, max_side: int | None = None, reformatter: VideoReformatter | None = None) -> NDArray[np.uint8]:
        if self.error:
            raise self.error
        return convert_frame(self.content, self.sample_aspect_ratio, max_side, reformatter)


def iter_frames(
    uri: str, frame_interval_seconds: float, config: RecordingConfig | None = None
) -> Iterator[ArchiveMember]:
    """Yield the first frame at or after each multiple of `frame_interval_seconds` of playback time, not yet decoded.

    If the video is truncated, raise ImageError after its last readable frame.
    """
    config = config or RecordingConfig()
    with open_video(uri, config.frame_rate) as demuxer:
        reader, creation_time = VideoReader(demuxer), demuxer.creation_time

        def read_image(pts: int, frame_uri: str, seconds: float) -> DecodedImage:
            rgb = convert_frame(reader.decode_frame(pts), demuxer.stream.sample_aspect_ratio)
            return DecodedImage(rgb, creation_time, uri=frame_uri, video_seconds=seconds)

        interval, next_sample_seconds = Fraction(str(frame_interval_seconds)), Fraction(0)
        for pts, playback_seconds, seconds in _iter_frame_times(demuxer, reader, config):
            if playback_seconds + _TOLERANCE_SECONDS >= next_sample_seconds:
                next_sample_seconds = ((playback_seconds + _TOLERANCE_SECONDS) // interval + 1) * interval
                frame_uri = _format_frame_uri(uri, playback_seconds)
                yield ArchiveMember(frame_uri, partial(read_image, pts, frame_uri, seconds), seconds)


def iter_decoded_frames(uri: str, config: RecordingConfig) -> Iterator[VideoFrame]:
    """Yield every frame. If the video is truncated, raise ImageError after its last readable frame."""
    with open_video(uri, config.frame_rate) as demuxer:
        reader, creation_time = VideoReader(demuxer), demuxer.creation_time
        for pts, playback_seconds, seconds in _iter_frame_times(demuxer, reader, config):
            try:
                content = reader.decode_frame(pts)
            except ImageError as error:
                content = error
            frame_uri = _format_frame_uri(uri, playback_seconds)
            yield VideoFrame(frame_uri, seconds, creation_time, content, demuxer.stream.sample_aspect_ratio)


def convert_frame(
    frame: Any,
    sample_aspect_ratio: Fraction | None = None,
    max_side: int | None = None,
    reformatter: VideoReformatter | None = None,
) -> NDArray[np.uint8]:
    """Convert an av.VideoFrame to upright RGB with square pixels, and with no side longer than `max_side`.

    A `reformatter`, which one thread may reuse for a video's frames, selects a faster conversion that rounds coarsely.
    """
    width, height = max(1, round(frame.width * (sample_aspect_ratio or 1))), frame.height
    validate_pixel_count(width, height)
    if max_side and (scale := max_side / max(width, height)) < 1:
        width, height = max(1, round(width * scale)), max(1, round(height * scale))
    # Raw sensor data may use only the low bits of 16.
    is_sensor_data = frame.format.name.startswith(("gray16", "rgb48", "gbrp16"))
    try:
        rgb: NDArray[Any] = (
            (reformatter or VideoReformatter())
            .reformat(
                frame,
                width,
                height,
                "rgb48le" if is_sensor_data else "rgb24",
                interpolation=None if reformatter else _INTERPOLATION,
            )
            .to_ndarray()
        )
    except av.FFmpegError as error:
        raise ImageError(f"cannot convert the frame from {frame.format.name} to RGB ({error.strerror})") from None
    if is_sensor_data:
        rgb = convert_to_8_bits(rgb)
    if matrix := frame.side_data.get("DISPLAYMATRIX"):
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()  # Maps (x, y) to (ax + cy, bx + dy).
        rgb, y_scale, x_scale = (rgb.swapaxes(0, 1), b, c) if abs(b) > abs(a) else (rgb, d, a)
        rgb = rgb[:: -1 if y_scale < 0 else 1, :: -1 if x_scale < 0 else 1]
    return np.ascontiguousarray(rgb)


def _iter_frame_times(
    demuxer: VideoDemuxer, reader: VideoReader, config: RecordingConfig
) -> Iterator[tuple[int, Fraction, float]]:
    """Yield each frame's PTS, its playback time and its real time. Both times are seconds from the start."""
    start_seconds, capture_interval = None, config.capture_interval_seconds or demuxer.capture_interval_seconds
    for index, pts in enumerate(reader.iter_timestamps()):
        start_seconds = demuxer.get_start_seconds(pts) if start_seconds is None else start_seconds
        playback_seconds = pts * demuxer.time_base - start_seconds
        if playback_seconds > _MAX_DURATION_SECONDS:
            raise ImageError("the video is corrupt: a timestamp is over a year after its start")
        if capture_interval:
            yield pts, playback_seconds, (demuxer.skipped_frame_count + index) * capture_interval
        else:
            yield pts, playback_seconds, float(playback_seconds)


def _format_frame_uri(video_uri: str, seconds: Fraction) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{video_uri}#t={minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"

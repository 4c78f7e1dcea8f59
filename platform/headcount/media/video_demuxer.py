"""Opens a video, and yields the packets of its main stream with timestamps. Detects truncation and lost packets."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from fractions import Fraction
from typing import Any

import av
from av.stream import Disposition

from headcount import storage
from headcount.errors import ImageError
from headcount.media.h264 import H264GapDetector
from headcount.media.image_decoder import validate_pixel_count
from headcount.media.mpeg2 import Mpeg2GapDetector

# Formats that open other files or URLs, and those that render text as video.
_EXCLUDED_FORMATS = {"concat", "dash", "hls", "image2", "imf", "lavfi", "rtp", "rtsp", "sap", "sdp", "vobsub"}
_EXCLUDED_FORMATS |= {"adf", "bin", "idf", "tty", "xbin"}
# Other formats have no duration, or one that FFmpeg estimates from the data that is present.
_FORMATS_WITH_DURATION = ("mov", "matroska", "avi", "flv", "asf", "dhav", "mxf")
_COVER_DISPOSITIONS = Disposition.attached_pic | Disposition.timed_thumbnails | Disposition.still_image
_READAHEAD_BYTES = 2**22
_DURATION_TOLERANCE_SECONDS = 0.5
_MAX_AUDIO_LEAD_SECONDS = 60  # A larger difference means that the streams have unrelated clocks.
_MPEGTS_PACKET_SIZES = (188, 192, 204)


@contextmanager
def open_video(uri: str, frame_rate: float | None = None) -> Iterator[VideoDemuxer]:
    """Open the video at `uri`. `frame_rate` applies only to a raw stream that states none."""
    formats = ",".join(name for name in av.formats_available if name not in _EXCLUDED_FORMATS)
    options = {"format_whitelist": formats, "protocol_whitelist": "none"}
    with storage.open_file(uri, _READAHEAD_BYTES) as file:
        if not file.read(1):
            raise ImageError("the file is empty")
        file.seek(0)
        try:
            container = av.open(file, "r", container_options=options)
        except av.FFmpegError:
            raise ImageError("not a video in a known format, or one that is truncated before its index") from None
        with container:
            yield VideoDemuxer(container, frame_rate)


class VideoDemuxer:
    def __init__(self, container: Any, frame_rate: float | None) -> None:
        self._container, self._format_name = container, container.format.name.partition(",")[0]
        self.stream = stream = _select_stream(container)
        validate_pixel_count(stream.codec_context.width, stream.codec_context.height)
        self.time_base: Fraction = stream.time_base
        self._is_raw = bool(container.format.flags & av.format.Flags.no_timestamps.value)
        self._is_raw |= self._format_name.endswith(("_pipe", "mpjpeg"))
        if self._is_raw:  # FFmpeg would assume 25 frames per second.
            if not (rate := stream.codec_context.framerate or frame_rate):
                raise ImageError("the video stream states no frame rate; pass --frame-rate, or set frame_rate")
            self.time_base = 1 / Fraction(str(rate))
        # These provide the decode order and no reliable PTS, so each packet's `pts` holds its DTS.
        self.uses_dts = self._is_raw or self._format_name in ("avi", "mpeg")
        self.uses_intra_refresh = False  # True once a keyframe is known to only start a multi-frame refresh.
        self.skipped_frame_count = 0  # The frames before the first keyframe, which cannot be decoded.
        self._min_skipped_pts: float = math.inf
        self._gap_detector = _create_gap_detector(stream.codec_context)
        self._recovery_pts: float = -math.inf  # Of the last keyframe that directly follows a loss.

    @property
    def creation_time(self) -> datetime | None:
        """The start time in the container's metadata. It is naive, which means local time, if it states no offset."""
        metadata = {key.lower(): value for key, value in self._container.metadata.items()}
        for key in ("com.apple.quicktime.creationdate", "creation_time", "date"):
            if ":" in metadata.get(key, ""):  # A date without a time is not a capture time.
                with suppress(ValueError):
                    return datetime.fromisoformat(metadata[key].strip())
        return None

    @property
    def capture_interval_seconds(self) -> float | None:
        """The real time between frames, if the metadata states one far from the playback rate, as Android's does."""
        with suppress(KeyError, ValueError):
            capture_rate, rate = float(self._container.metadata["com.android.capture.fps"]), self.stream.average_rate
            if rate and 1e-5 < capture_rate < rate / 2:
                return 1 / capture_rate
        return None

    def get_start_seconds(self, first_pts: int) -> Fraction:
        """Return the timestamp at which the recording starts, which may precede its first decodable frame."""
        video_start = int(min(first_pts, self._min_skipped_pts)) * self.time_base
        if self._container.streams.audio and self._container.start_time is not None:
            container_start = Fraction(self._container.start_time, av.time_base)
            if _DURATION_TOLERANCE_SECONDS < video_start - container_start < _MAX_AUDIO_LEAD_SECONDS:
                return container_start
        return video_start

    def iter_packets(self) -> Iterator[Any]:
        """Yield the video packets from the first keyframe on. Raise ImageError at the end if the video is truncated.

        Each has `pts` set, in units of `time_base`, and `is_corrupt` if it is incomplete or follows a lost packet.
        """
        container, stream = self._container, self.stream
        end_seconds, max_gap_seconds, has_keyframe, is_incomplete, pts = -math.inf, 0.0, False, False, 0
        packets = (packet for packet in container.demux() if packet.size)
        try:
            for packet in _clear_duplicate_dts(packets, stream) if self._format_name == "mpeg" else packets:
                if packet.stream is stream:
                    packet.pts = pts = self._compute_pts(packet, pts)
                    is_incomplete = packet.is_corrupt
                    self._detect_loss(packet)
                    if has_keyframe:
                        max_gap_seconds = max(max_gap_seconds, float(pts * self.time_base) - end_seconds)
                    if has_keyframe := has_keyframe or packet.is_keyframe:
                        yield packet
                    elif not packet.is_discard:
                        self.skipped_frame_count += 1
                        self._min_skipped_pts = min(self._min_skipped_pts, pts)
                if packet.pts is not None and packet.time_base:
                    end_seconds = max(end_seconds, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        except av.FFmpegError as error:
            raise ImageError(f"the video is truncated or corrupt ({error.strerror})") from None
        if is_incomplete:
            raise ImageError("the video is truncated or corrupt: its last frame's data is incomplete")
        if has_keyframe:
            self._validate_length(end_seconds, max_gap_seconds)

    def _detect_loss(self, packet: Any) -> None:
        """Set `packet.is_corrupt` if it directly follows a loss, or if it is an open GOP's leading frame after one."""
        if (detector := self._gap_detector) is None:
            return
        has_gap = detector.detect_gap(packet)
        is_predicted = not packet.is_keyframe or (isinstance(detector, H264GapDetector) and detector.is_predicted)
        self.uses_intra_refresh |= packet.is_keyframe and is_predicted
        if has_gap and not is_predicted:
            self._recovery_pts = packet.pts
        elif has_gap or packet.pts < self._recovery_pts:
            packet.is_corrupt = True

    def _compute_pts(self, packet: Any, previous_pts: int) -> int:
        if self._is_raw:
            return previous_pts + 1
        stored_pts = packet.dts if self.uses_dts or packet.pts is None else packet.pts
        if stored_pts is not None:
            return int(stored_pts)
        return previous_pts + int(packet.duration or round(1 / (self.stream.guessed_rate or 25) / self.time_base))

    def _validate_length(self, end_seconds: float, max_gap_seconds: float) -> None:
        container, stream = self._container, self.stream
        # MPEG-TS declares no duration, so only a partial packet reveals truncation.
        if self._format_name == "mpegts" and all((container.size or 0) % size for size in _MPEGTS_PACKET_SIZES):
            raise ImageError("the video is truncated inside a packet")
        if self._format_name not in _FORMATS_WITH_DURATION:
            return
        # FFmpeg scales a truncated AVI file's duration to its size, but keeps its declared frame count.
        is_avi = self._format_name == "avi"
        declared_seconds = float(stream.frames * stream.time_base) if is_avi else (container.duration or 0) / 1e6
        end_seconds -= min(0, container.start_time or 0) / 1e6
        if end_seconds + max_gap_seconds + _DURATION_TOLERANCE_SECONDS < declared_seconds:
            raise ImageError(f"the video is truncated after {end_seconds:,.1f} of its {declared_seconds:,.1f} seconds")


def _create_gap_detector(codec: Any) -> H264GapDetector | Mpeg2GapDetector | None:
    """Return a detector for a codec that numbers its frames. FFmpeg itself reports a missing H.265 reference."""
    if codec.name in ("mpeg1video", "mpeg2video"):
        return Mpeg2GapDetector(codec.framerate or Fraction(0))
    return H264GapDetector(codec.extradata) if codec.name == "h264" else None


def _select_stream(container: Any) -> Any:
    """Return the main video stream, which is never a cover picture."""
    streams = [
        stream
        for stream in container.streams.video
        if stream.codec_context is not None and stream.time_base and not stream.disposition & _COVER_DISPOSITIONS
    ]
    if not streams:
        raise ImageError("the file has no video in a known codec")
    best_stream = container.streams.best("video")
    # A muxer may also store a cover as an ordinary track, with one frame in a still-image codec.
    return max(
        streams,
        key=lambda stream: (
            stream.frames != 1,
            stream.codec_context.name not in ("mjpeg", "png"),
            stream is best_stream,
        ),
    )


def _clear_duplicate_dts(packets: Iterator[Any], stream: Any) -> Iterator[Any]:
    """Clear the DTS of each packet of `stream` that equals the next packet's.

    FFmpeg gives a frame its successor's DTS if an MPEG-PS packet ends within the frame's first bytes.
    """
    previous = None
    for packet in packets:
        if packet.stream is stream:
            if previous is not None and previous.dts == packet.dts:
                previous.dts = None
            previous, packet = packet, previous
        if packet is not None:
            yield packet
    if previous is not None:
        yield previous

"""Reads one camera on its own thread, so that a stalled connection delays no other camera."""

import errno
import math
import random
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from headcount.errors import ImageError
from headcount.live.decoder import LazyDecoder
from headcount.live.urls import SecretUrl
from headcount.media.image_decoder import decode_image, validate_pixel_count
from headcount.media.video_frames import convert_frame

TIMEOUT_SECONDS = 10.0  # For connecting, and for each packet.
_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.5, 10.0
_STABLE_CONNECTION_SECONDS = 10  # A connection that lasts this long resets the backoff.
_MAX_CLOCK_LAG_SECONDS = 0.5
_MICROSECOND = Fraction(1, 10**6)
_OPEN_OPTIONS = {
    # Without "file", a playlist from a camera cannot name a local path.
    "protocol_whitelist": "http,https,tcp,tls,rtp,udp,crypto,httpproxy",
    "rtsp_transport": "tcp",  # UDP loses packets whenever a reader is busy, and few firewalls pass it.
    "allowed_media_types": "video",
    "analyzeduration": "500000",
    "fpsprobesize": "0",
    "threads": "1",
    "tls_verify": "1",
}


class LiveFrame(NamedTuple):
    timestamp: float  # The POSIX time at which the frame arrived.
    read_rgb: Callable[[], NDArray[np.uint8]]


class StreamReader:
    """Keeps the newest frame of a video stream or a snapshot URL, and reconnects with exponential backoff.

    All times in its attributes are from `time.monotonic()`.
    """

    def __init__(self, url: SecretUrl) -> None:
        self.url = url
        self.error: str | None = None  # Why the last connection failed. None once data arrives.
        self.is_snapshot = False
        self.last_packet_time = -math.inf
        self.next_keyframe_time = math.inf  # Extrapolated from the last two keyframes.
        self.packet_event = threading.Event()  # Set on each packet. A consumer of every frame clears it.
        self._last_keyframe_time = -math.inf
        self._decoder: LazyDecoder | None = None
        self._sample_aspect_ratio: Fraction | None = None
        self._snapshot: LiveFrame | None = None
        self._snapshot_request, self._stop_request = threading.Event(), threading.Event()
        threading.Thread(target=self._run_connections, name="headcount-stream", daemon=True).start()

    @property
    def pending_packet_count(self) -> int:
        """The number of packets that `read_frame` would have to decode."""
        return decoder.pending_packet_count if (decoder := self._decoder) else 0

    def request_snapshot(self) -> None:
        self._snapshot_request.set()

    def read_frame(self, reformatter: VideoReformatter | None = None) -> LiveFrame | None:
        """Return the newest frame, or None if there is no intact one yet. `reformatter` goes to `convert_frame`."""
        if (decoder := self._decoder) is None:
            return self._snapshot
        if (frame := decoder.decode_newest()) is None or frame.pts is None:
            return None
        return LiveFrame(frame.pts / 1e6, partial(convert_frame, frame, self._sample_aspect_ratio, None, reformatter))

    def close(self) -> None:
        """Make the thread disconnect at its next packet or timeout, without waiting for that."""
        self._stop_request.set()
        self._snapshot_request.set()

    def _run_connections(self) -> None:
        backoff_seconds = _MIN_BACKOFF_SECONDS
        while not self._stop_request.is_set():
            start_time = time.monotonic()
            try:
                self._read_connection()
            except Exception as error:  # Any other outcome would leave the camera offline until a restart.
                self.error = f"{self.url}: {_describe_error(error)}"
            else:
                backoff_seconds = _MIN_BACKOFF_SECONDS
                self._snapshot_request.clear()
                if not self._stop_request.is_set():
                    self._snapshot_request.wait()
                continue
            if self.last_packet_time - start_time > _STABLE_CONNECTION_SECONDS:
                backoff_seconds = _MIN_BACKOFF_SECONDS
            self._stop_request.wait(backoff_seconds * random.uniform(0.5, 1))
            backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)

    def _read_connection(self) -> None:
        """Return after a snapshot or on `close`. Raise when a stream fails or ends."""
        options = dict(_OPEN_OPTIONS)
        if ca_file := ssl.get_default_verify_paths().cafile:  # Honors SSL_CERT_FILE, for a private CA.
            options["ca_file"] = ca_file
        with av.open(self.url.value, options=options, timeout=TIMEOUT_SECONDS) as container:
            stream: Any = container.streams.best("video")
            if stream is None or stream.codec_context is None:
                raise ImageError("the stream has no video in a known codec")
            validate_pixel_count(stream.codec_context.width, stream.codec_context.height)
            packets = (packet for packet in container.demux(stream) if packet.size)
            if container.format.name.endswith(("_pipe", "image2")):  # One image, or a stream of concatenated ones.
                first, second = next(packets, None), next(packets, None)
                if second is None:
                    self._store_snapshot(bytes(first or b""))
                    return
                packets = (packet for packet in chain([second], packets))
            self._read_packets(stream, packets)
        if not self._stop_request.is_set():
            raise ImageError("the stream ended")

    def _store_snapshot(self, data: bytes) -> None:
        self._snapshot, self._decoder = LiveFrame(time.time(), lambda: decode_image(data).rgb), None
        self.is_snapshot, self.error, self.last_packet_time = True, None, time.monotonic()
        self.packet_event.set()

    def _read_packets(self, stream: Any, packets: Iterator[Any]) -> None:
        decoder, clock_offset = LazyDecoder(stream), math.inf
        self._decoder, self._snapshot, self.is_snapshot = decoder, None, False
        self._sample_aspect_ratio = stream.sample_aspect_ratio
        self._last_keyframe_time = -math.inf
        has_timestamps = stream.codec_context.name != "mjpeg"  # FFmpeg assumes 25 frames a second for MJPEG.
        for packet in packets:
            if self._stop_request.is_set():
                return
            timestamp, now = time.time(), time.monotonic()
            if has_timestamps and packet.pts is not None:
                # Map the PTS to this machine's clock by the lowest recent latency, which removes network jitter.
                stream_seconds = float(packet.pts * packet.time_base)
                if not 0 <= timestamp - stream_seconds - clock_offset <= _MAX_CLOCK_LAG_SECONDS:
                    clock_offset = timestamp - stream_seconds
                timestamp = stream_seconds + clock_offset
            packet.pts, packet.dts, packet.time_base = round(timestamp * 1e6), None, _MICROSECOND
            decoder.add_packet(packet)
            if packet.is_keyframe:
                self.next_keyframe_time, self._last_keyframe_time = 2 * now - self._last_keyframe_time, now
            self.error, self.last_packet_time = None, now
            self.packet_event.set()


def _describe_error(error: Exception) -> str:
    """Describe `error` without `str(error)`, in which PyAV includes the URL and its credentials."""
    if isinstance(error, ImageError):
        return str(error)
    if isinstance(error, av.error.ExitError | TimeoutError):
        return f"no data for {TIMEOUT_SECONDS:g} s"
    if isinstance(error, av.error.InvalidDataError):
        return "the response is not a video stream or an image"
    if isinstance(error, av.FFmpegError | OSError) and error.errno == errno.EIO:  # FFmpeg has one code for these.
        return "an unknown host name, an untrusted TLS certificate, or a connection that closed without video"
    return getattr(error, "strerror", None) or type(error).__name__

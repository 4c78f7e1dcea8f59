"""Decodes a live stream on demand. Decoding every frame costs more CPU time than counting one every few seconds."""

import threading
from typing import Any

import av

_MAX_BUFFER_BYTES = 2**23
_MAX_BUFFER_PACKETS = 1000


class LazyDecoder:
    """Buffers the packets since the last keyframe, and decodes them when a frame is requested.

    One thread may call `add_packet` while others call `decode_newest`.
    """

    def __init__(self, stream: Any) -> None:
        # The stream's own context is freed when its container closes, possibly during a decode in another thread.
        self._context: Any = av.CodecContext.create(stream.codec_context.name, "r")
        self._context.extradata = stream.codec_context.extradata
        self._context.thread_count = 1
        self._lock = threading.Lock()
        self._packets: list[Any] = []
        self._buffer_bytes = 0
        self._next_index = 0  # In `_packets`, of the first packet that has not been decoded.
        self._has_keyframe = self._needs_reset = False
        self._is_sequential = False  # True if a keyframe cannot be decoded on its own, as with intra refresh.
        self._frame: Any = None

    @property
    def pending_packet_count(self) -> int:
        return len(self._packets) - self._next_index

    def add_packet(self, packet: Any) -> None:
        with self._lock:
            if packet.is_keyframe and not (self._is_sequential and self._has_keyframe):
                self._clear_buffer()
                self._has_keyframe = self._needs_reset = True
            if not self._has_keyframe:
                return
            self._packets.append(packet)
            self._buffer_bytes += packet.size
            if self._buffer_bytes > _MAX_BUFFER_BYTES or len(self._packets) > _MAX_BUFFER_PACKETS:
                self._decode_pending()
                self._clear_buffer()

    def decode_newest(self) -> Any:
        """Return the newest `av.VideoFrame`, or None if there is none or it is corrupt."""
        with self._lock:
            starts_at_keyframe = self._needs_reset
            self._decode_pending()
            if starts_at_keyframe and self._frame is None and not self._is_sequential:
                # With B-frames, the decoder delays its output. Draining it means restarting from the keyframe.
                self._decode_packet(None)
                self._is_sequential = self._frame is None
                self._next_index, self._needs_reset = 0, True
            return None if self._frame is None or self._frame.is_corrupt else self._frame

    def _decode_pending(self) -> None:
        if self._needs_reset:
            self._context.flush_buffers()
            self._frame, self._needs_reset = None, False
        for packet in self._packets[self._next_index :]:
            self._decode_packet(packet)
        self._next_index = len(self._packets)

    def _decode_packet(self, packet: Any) -> None:
        try:
            for frame in self._context.decode(packet):
                self._frame = frame
        except av.FFmpegError:
            self._frame = None

    def _clear_buffer(self) -> None:
        self._packets, self._buffer_bytes, self._next_index = [], 0, 0

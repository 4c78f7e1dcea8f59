"""Reads a video's frames by presentation timestamp (PTS), decoding only the packets that each requested frame needs.

Packets are demuxed sequentially, which is cheap and needs no index, and are buffered back to the last two keyframes.
A frame is decoded from its keyframe, or from the decoder's current position if that is closer.
"""

import heapq
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import av

from headcount.errors import ImageError
from headcount.media.video_demuxer import VideoDemuxer

_MAX_REORDER_PACKETS = 32  # Upper bound on the distance between decode order and presentation order.
_MAX_BUFFER_BYTES = 2**26
_PACKET_OVERHEAD_BYTES = 1000


class _Keyframe(NamedTuple):
    packet_index: int
    pts: int


class _DecodedFrame(NamedTuple):
    pts: int
    frame: Any  # None if it is corrupt.


class VideoReader:
    def __init__(self, demuxer: VideoDemuxer) -> None:
        self._demuxer, self._decoder = demuxer, demuxer.stream.codec_context
        self._decoder.thread_count = 1
        self._decoder.options = {"err_detect": "explode"}  # Otherwise FFmpeg conceals missing data.
        self._packet_buffer: deque[Any] = deque()
        self._buffer_bytes = 0
        # Packet indices count from the first demuxed packet.
        self._buffer_start_index = self._next_decode_index = self._reset_index = 0
        self._keyframes: deque[_Keyframe] = deque()  # Those in `_packet_buffer`.
        self._uses_intra_refresh = False  # True once a keyframe has turned out to only start a multi-frame refresh.
        self._decoded_frames: deque[_DecodedFrame] = deque()
        self._corrupt_index: int | None = None  # The first corrupt packet since the decoder was reset.
        self._reset_pts: int | None = None  # Of the keyframe at which the decoder was reset.
        self._is_refreshing = False  # True from a reset until the first frame, if the stream uses intra refresh.
        self._intact_pts: set[int] = set()  # Of the packets in the decoder that were sent before any corruption.
        self._uses_dts = demuxer.uses_dts
        self._pending_dts: deque[int] = deque()  # With `_uses_dts`, these are assigned to frames in output order.

    def iter_timestamps(self) -> Iterator[int]:
        """Yield each frame's PTS in presentation order. If the video is truncated, raise ImageError at the end."""
        pts_heap: list[int] = []
        last_pts, demux_error = None, None
        try:
            for packet in self._demuxer.iter_packets():
                if last_pts is not None and packet.pts < last_pts:
                    raise ImageError("the video's timestamps decrease, as in concatenated recordings; split the file")
                self._buffer_packet(packet)
                if not packet.is_discard:  # An edit list excludes this frame, but later frames reference it.
                    heapq.heappush(pts_heap, packet.pts)
                if len(pts_heap) > _MAX_REORDER_PACKETS:
                    last_pts = heapq.heappop(pts_heap)
                    self._trim_buffer(last_pts)
                    yield last_pts
        except ImageError as error:
            demux_error = error
        # After truncation, the last DTS values may belong to missing frames.
        unreliable_count = self._decoder.reorder_depth if demux_error and self._uses_dts else 0
        for pts in sorted(pts_heap)[: max(0, len(pts_heap) - unreliable_count)]:
            self._trim_buffer(pts)
            yield pts
        if demux_error or not pts_heap:
            raise demux_error or ImageError("the video has no frames")

    def decode_frame(self, pts: int) -> Any:
        """Decode the frame at `pts`, which must be the value that `iter_timestamps` yielded last."""
        self._uses_intra_refresh |= self._demuxer.uses_intra_refresh
        keyframe_indices = [keyframe.packet_index for keyframe in self._keyframes if keyframe.pts <= pts]
        # With intra refresh, the last keyframe's refresh may be incomplete at `pts`, so start one keyframe earlier.
        start_index = (keyframe_indices[-2 if self._uses_intra_refresh else -1 :] or [self._buffer_start_index])[0]
        if skips_packets := self._next_decode_index < start_index:
            self._reset_decoder(start_index)
        frame = self._decode_until(pts)
        # A decoder may not recover from corruption at a keyframe of an open GOP, unless it is reset.
        is_recoverable = self._corrupt_index is not None and max(self._corrupt_index, self._reset_index) < start_index
        if frame is None and keyframe_indices and is_recoverable:
            self._reset_decoder(start_index)
            frame = self._decode_until(pts)
        if frame is None and skips_packets and not self._uses_intra_refresh:
            self._uses_intra_refresh = True
            self._reset_decoder(self._buffer_start_index)
            frame = self._decode_until(pts)
            self._uses_intra_refresh = frame is not None
        if frame is None:
            raise ImageError("the frame is corrupt, or references a corrupt or missing frame")
        return frame

    @property
    def _buffer_end_index(self) -> int:
        return self._buffer_start_index + len(self._packet_buffer)

    def _buffer_packet(self, packet: Any) -> None:
        if packet.is_keyframe:
            self._keyframes.append(_Keyframe(self._buffer_end_index, packet.pts))
        self._packet_buffer.append(packet)
        self._buffer_bytes += packet.size + _PACKET_OVERHEAD_BYTES

    def _trim_buffer(self, pts: int) -> None:
        """Drop the packets that no frame at or after `pts` can reference."""
        while len(self._keyframes) > 2 and self._keyframes[2].pts <= pts:
            self._drop_packets_before(self._keyframes[1].packet_index)
        if self._buffer_bytes > _MAX_BUFFER_BYTES:  # The keyframe interval is long, so decode to free the buffer.
            with suppress(ImageError):
                self.decode_frame(pts)
            self._drop_packets_before(self._next_decode_index)

    def _drop_packets_before(self, packet_index: int) -> None:
        while self._buffer_start_index < packet_index:
            self._buffer_bytes -= self._packet_buffer.popleft().size + _PACKET_OVERHEAD_BYTES
            self._buffer_start_index += 1
        while self._keyframes and self._keyframes[0].packet_index < packet_index:
            self._keyframes.popleft()

    def _reset_decoder(self, packet_index: int) -> None:
        self._decoder.flush_buffers()
        self._decoded_frames.clear()
        self._pending_dts.clear()
        self._intact_pts.clear()
        self._next_decode_index, self._corrupt_index, self._is_refreshing = packet_index, None, self._uses_intra_refresh
        self._reset_index = packet_index
        self._reset_pts = self._packet_buffer[packet_index - self._buffer_start_index].pts

    def _decode_until(self, pts: int) -> Any:
        """Return the frame at `pts`, or None if it is corrupt or missing."""
        is_drained = False
        while True:
            while self._decoded_frames and self._decoded_frames[0].pts < pts:
                self._decoded_frames.popleft()
            if self._decoded_frames or is_drained:
                has_frame = self._decoded_frames and self._decoded_frames[0].pts == pts
                return self._decoded_frames[0].frame if has_frame else None
            # Passing None drains the frames that the decoder has delayed for reordering.
            is_drained = self._next_decode_index == self._buffer_end_index
            buffer_offset = self._next_decode_index - self._buffer_start_index
            self._decode_packet(None if is_drained else self._packet_buffer[buffer_offset])

    def _decode_packet(self, packet: Any) -> None:
        if packet is not None:
            self._next_decode_index += 1
            self._pending_dts.append(packet.pts)
            if packet.is_corrupt:
                self._is_refreshing = False
                self._mark_corrupt(packet.pts)
        try:
            frames = self._decoder.decode(packet)
            if packet is not None and self._corrupt_index is None:
                self._intact_pts.add(packet.pts)
        except av.FFmpegError:
            frames = []
            self._mark_corrupt(packet and packet.pts)
        # Discard the timestamps of packets that produced no frame.
        while len(self._pending_dts) > self._decoder.reorder_depth + max(len(frames), 1):
            self._pending_dts.popleft()
        for frame in frames:
            self._is_refreshing = False
            if frame.is_corrupt and self._mark_corrupt(frame.pts):
                self._intact_pts.clear()
                # The frame's packet may precede a keyframe that was sent while the decoder delayed the frame.
                self._corrupt_index = min(self._corrupt_index or 0, self._find_packet_index(frame.pts))
            is_intact = not frame.is_corrupt and (self._corrupt_index is None or frame.pts in self._intact_pts)
            self._intact_pts.discard(frame.pts)
            pts = self._pending_dts.popleft() if self._uses_dts and self._pending_dts else frame.pts or 0
            self._decoded_frames.append(_DecodedFrame(pts, frame if is_intact else None))

    def _find_packet_index(self, pts: int) -> int:
        """Return the index of the recently decoded packet at `pts`, or of the oldest candidate if it is not found."""
        first_index = max(self._buffer_start_index, self._next_decode_index - _MAX_REORDER_PACKETS)
        indices = range(first_index, self._next_decode_index)
        return next((i for i in indices if self._packet_buffer[i - self._buffer_start_index].pts == pts), first_index)

    def _mark_corrupt(self, pts: int | None) -> bool:
        """Record an error in the frame at `pts`, and return True if later frames may depend on that frame."""
        # After a reset, errors are expected in an open GOP's leading frames, and until an intra refresh is complete.
        if self._is_refreshing or (pts is not None and self._reset_pts is not None and pts < self._reset_pts):
            return False
        if self._corrupt_index is None:
            # An error in a leading frame counts as preceding its keyframe, at which a reset then recovers.
            later_keyframes = [key.packet_index for key in self._keyframes if pts is not None and pts < key.pts]
            self._corrupt_index = min([self._next_decode_index, *later_keyframes]) - 1
        return True

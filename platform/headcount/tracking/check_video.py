"""The check video: the counted footage with its lines, tracks and running totals."""

import bisect
import io
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from itertools import chain
from operator import attrgetter

import av
import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageDraw, ImageFont, ImageOps

from headcount.errors import ImageError
from headcount.media.video_frames import iter_decoded_frames
from headcount.tracking.lines import CountingLine, build_lines
from headcount.tracking.tracker import Sample, SettledSamples, Track
from headcount.tracking.videos import VideoCrossings

_MAX_SIDE = 1280
_TIME_BASE = Fraction(1, 1000)
_MIN_FRAME_INTERVAL_SECONDS = 0.06
_TRAIL_SECONDS = 1.5
_FLASH_SECONDS = 0.4  # A line changes color for this long at each crossing.
_MIN_TRAIL_MASS = 0.15
_LINE_COLOR = (255, 220, 0)
_FLASH_COLORS = {"in": (0, 255, 80), "out": (255, 60, 60)}
_TRACK_COLORS = [(0, 255, 255), (255, 0, 255), (255, 140, 0), (120, 160, 255), (160, 255, 0), (255, 255, 255)]


class TrackLog:
    """Collects the tracks of one call of `count_videos`, indexed by the whole second on its clock."""

    def __init__(self) -> None:
        self._samples: dict[int, list[tuple[int, Sample]]] = defaultdict(list)
        self._track_ids: dict[Track, int] = {}
        self._track_count = 0

    def add_samples(self, settled: SettledSamples) -> None:
        if settled.track not in self._track_ids:
            self._track_ids[settled.track], self._track_count = self._track_count, self._track_count + 1
        for sample in settled.samples:
            self._samples[int(sample.seconds)].append((self._track_ids[settled.track], sample))
        if settled.is_final:
            del self._track_ids[settled.track]

    def get_trails(self, seconds: float) -> dict[int, list[Sample]]:
        """Return each track's samples of the last `_TRAIL_SECONDS`, by track ID."""
        trails = defaultdict(list)
        for second in range(int(seconds - _TRAIL_SECONDS), int(seconds) + 1):
            for track_id, sample in self._samples.get(second, ()):
                if seconds - _TRAIL_SECONDS <= sample.seconds <= seconds and sample.mass >= _MIN_TRAIL_MASS:
                    trails[track_id].append(sample)
        return trails


def encode_check_video(videos: Sequence[tuple[VideoCrossings, TrackLog]]) -> bytes | None:
    """Decode `videos` again, and return them as one annotated H.264 MP4 file, or None if none was counted."""
    frames = _render_frames([(video, tracks) for video, tracks in videos if video.duration_seconds])
    if (first := next(frames, None)) is None:
        return None
    width, height = (side + side % 2 for side in first[1].size)  # 4:2:0 chroma needs even sides.
    buffer = io.BytesIO()
    with av.open(buffer, "w", "mp4") as container:
        stream = container.add_stream("libx264", options={"preset": "veryfast", "crf": "26"})
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt, encoder.time_base = width, height, "yuv420p", _TIME_BASE
        for seconds, image in chain([first], frames):
            frame = av.VideoFrame.from_ndarray(np.asarray(ImageOps.pad(image, (width, height))), "rgb24")
            frame.pts, frame.time_base = round(seconds / _TIME_BASE), _TIME_BASE
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return buffer.getvalue()


def _render_frames(videos: Sequence[tuple[VideoCrossings, TrackLog]]) -> Iterator[tuple[float, Image.Image]]:
    """Yield each annotated frame with its time in the check video. Totals run on across a camera's videos."""
    totals_by_camera: dict[str | None, Counter[tuple[str, str]]] = defaultdict(Counter)
    output_offset_seconds, last_seconds = 0.0, -1.0
    for video, tracks in videos:
        crossings = sorted(video.crossings, key=attrgetter("seconds"))
        times, totals, counted = [item.seconds for item in crossings], totals_by_camera[video.camera.name], 0
        with suppress(ImageError):  # The video's result already has this error.
            for frame in iter_decoded_frames(video.file.uri, video.camera.settings):
                seconds = output_offset_seconds + frame.seconds - video.start_seconds
                if frame.error or seconds - last_seconds < _MIN_FRAME_INTERVAL_SECONDS:
                    continue
                last_seconds, index = seconds, bisect.bisect_right(times, frame.seconds)
                totals.update((item.line, item.direction) for item in crossings[counted:index])
                counted, recent = index, crossings[bisect.bisect_left(times, frame.seconds - _FLASH_SECONDS) : index]
                image = _draw_tracks(frame.to_rgb(), tracks.get_trails(frame.seconds + video.clock_offset_seconds))
                colors = {item.line: _FLASH_COLORS[item.direction] for item in recent}
                _draw_lines(image, build_lines(video.camera.settings, (image.height, image.width)), totals, colors)
                yield seconds, image
        totals.update((item.line, item.direction) for item in crossings[counted:])
        output_offset_seconds += video.duration_seconds


def _draw_tracks(rgb: NDArray[np.uint8], trails: dict[int, list[Sample]]) -> Image.Image:
    scale = min(1, _MAX_SIDE / max(rgb.shape))
    canvas = cv2.resize(rgb, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    for track_id, samples in trails.items():
        points_xy = np.rint(np.array([(sample.x, sample.y) for sample in samples]) * scale).astype(np.int32)
        color = _TRACK_COLORS[track_id % len(_TRACK_COLORS)]
        cv2.polylines(canvas, [points_xy], False, color, 2, cv2.LINE_AA)
        cv2.circle(canvas, points_xy[-1].tolist(), 4, color, -1, cv2.LINE_AA)
    return Image.fromarray(canvas)


def _draw_lines(
    image: Image.Image,
    lines: Sequence[CountingLine],
    totals: Counter[tuple[str, str]],
    colors: dict[str, tuple[int, int, int]],
) -> None:
    """Draw each line with its name and an arrow in the direction "in", and list the totals in the corner."""
    draw, size = ImageDraw.Draw(image), max(12, image.height // 32)
    font = ImageFont.load_default(size)

    def draw_text(point_xy: ArrayLike, text: str, color: tuple[int, int, int]) -> None:
        draw.text(np.asarray(point_xy).tolist(), text, color, font, stroke_width=2, stroke_fill="black")

    for index, line in enumerate(lines):
        color, center_xy = colors.get(line.name, _LINE_COLOR), (line.start_xy + line.end_xy) / 2
        draw.line([*line.start_xy, *line.end_xy], color, 2)
        arrow_xy = center_xy + size * np.array([line.normal_xy, line.tangent_xy / 2, -line.tangent_xy / 2])
        draw.polygon(arrow_xy.ravel().tolist(), color)
        draw_text(center_xy + size / 2, line.name, color)
        text = f"{line.name}: {totals[line.name, 'in']:,} in, {totals[line.name, 'out']:,} out"
        draw_text((size / 2, size * (0.5 + 1.3 * index)), text, color)

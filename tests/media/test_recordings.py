"""Videos as recorders write them: raw streams, lost packets, late keyframes, clock wraps and timelapses."""

from datetime import datetime
from fractions import Fraction

import av
import numpy as np
import pytest
from av.stream import Disposition
from PIL import Image

from headcount.errors import ImageError
from headcount.media.discovery import find_files
from headcount.media.loader import fetch_files
from headcount.media.quality import detect_quality_flags
from headcount.media.timestamps import resolve_capture_time
from headcount.media.video_frames import iter_decoded_frames
from headcount.schemas.cameras import RecordingConfig
from support.factories import encode_image, write_file, write_video
from support.videos import generate_frames, read_frame_index, remux_video, write_raw_stream

NO_B_FRAMES = {"bf": "0"}
QUIET_X265 = {"x265-params": "log-level=none:pools=none:frame-threads=1"}


def fetch_frames(path, interval_seconds=1, **settings):
    return list(fetch_files(find_files([path]), interval_seconds, lambda uri: RecordingConfig(**settings)))


def sample_frames(path, interval_seconds=1, **settings):
    """Return (seconds, frame index) for each sample. The index is None for an error."""
    return [
        (
            frame.video_seconds and round(frame.video_seconds, 3),
            None if isinstance(frame.content, ImageError) else read_frame_index(frame.content.rgb),
        )
        for frame in fetch_frames(path, interval_seconds, **settings)
    ]


def read_capture_times(path, **settings):
    config = RecordingConfig(**settings)
    return [
        f"{resolve_capture_time(config, frame.uri, frame.content.timestamp, frame.video_seconds).utc:%H:%M:%S}"
        for frame in fetch_frames(path, **settings)
    ]


def write_clip(path, frame_count=60, codec="libx264", **options):
    return write_video(path, generate_frames(frame_count), range(0, frame_count * 100, 100), codec, **options)


@pytest.mark.parametrize(
    ("suffix", "container_format", "codec", "options"),
    [
        ("h264", "h264", "libx264", {}),
        ("264", "h264", "libx264", NO_B_FRAMES),
        ("265", "hevc", "libx265", QUIET_X265),
        ("vob", "vob", "mpeg2video", {"qmax": "2"}),
        ("m2v", "mpeg2video", "mpeg2video", {"qmax": "2", "bf": "2"}),
        ("ogv", "ogg", "libvpx", {}),
        ("ivf", "ivf", "libvpx", {}),
        ("nut", "nut", "ffv1", {}),
        ("y4m", "yuv4mpegpipe", "wrapped_avframe", {}),
    ],
)
def test_every_format_is_sampled_at_its_stated_rate(tmp_path, suffix, container_format, codec, options):
    write_raw_stream(tmp_path / f"a.{suffix}", generate_frames(30), container_format, codec, **options)
    assert sample_frames(tmp_path, frame_rate=25) == [(0, 0), (1, 10), (2, 20)]


def test_file_with_an_unknown_suffix_is_a_video_if_it_is_named(tmp_path):
    path = write_clip(tmp_path / "a.mkv", 20).rename(tmp_path / "a.rec")
    assert sample_frames(path) == [(0, 0), (1, 10)]


@pytest.mark.parametrize("kind", ["mjpeg", "multipart", "hevc"])
def test_stream_without_a_frame_rate_needs_the_setting(tmp_path, kind):
    if kind == "hevc":
        options = {"x265-params": QUIET_X265["x265-params"] + ":vui-timing-info=0"}
        path = write_raw_stream(tmp_path / "a.265", generate_frames(12), "hevc", "libx265", **options)
    else:
        jpegs = [encode_image(Image.fromarray(frame), "JPEG") for frame in generate_frames(12)]
        part = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%s\r\n"
        parts = [part % (len(jpeg), jpeg) for jpeg in jpegs]
        path = write_file(tmp_path / "a.mjpeg", b"".join(parts if kind == "multipart" else jpegs))
    (result,) = fetch_frames(path)
    assert "--frame-rate" in str(result.content)
    assert sample_frames(path, frame_rate=5) == [(0, 0), (1, 5), (2, 10)]


@pytest.mark.parametrize("seconds_before_wrap", [1.3, 61])
def test_transport_stream_is_whole_across_a_clock_wrap(tmp_path, seconds_before_wrap):
    source = write_video(tmp_path / "a.mp4", generate_frames(8), [0, 1000, 2000, *range(59_000, 64_000, 1000)])
    path = remux_video(source, tmp_path / "a.ts", offset_seconds=2**33 / 90_000 - seconds_before_wrap)
    assert sample_frames(path) == list(zip([0, 1, 2, 59, 60, 61, 62, 63], range(8), strict=True))


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_times_include_the_frames_before_the_first_keyframe(tmp_path, suffix):
    source = write_clip(tmp_path / "source.ts", g="40", **NO_B_FRAMES)
    path = remux_video(source, tmp_path / f"20270131_180000.{suffix}", dropped_indices=range(10))
    assert sample_frames(path) == [(3, 40), (4, 50)]
    assert read_capture_times(path, timezone="UTC") == ["18:00:03", "18:00:04"]


def test_timelapse_times_follow_the_capture_interval(tmp_path):
    path = write_video(tmp_path / "20270131-180000-timelapse.mp4", generate_frames(11), range(0, 2200, 200))
    assert read_capture_times(path, timezone="UTC", capture_interval_seconds=10) == ["18:00:00", "18:00:50", "18:01:40"]


def test_timelapse_that_states_its_capture_rate_needs_no_setting(tmp_path):
    with av.open(tmp_path / "a.mp4", "w", container_options={"movflags": "use_metadata_tags"}) as container:
        container.metadata["com.android.capture.fps"] = "0.100000"
        stream = container.add_stream("libx264", 5, width=64, height=48)
        for pixels in generate_frames(11):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())
    assert sample_frames(tmp_path) == [(0, 0), (50, 5), (100, 10)]


def test_creation_time_without_an_offset_is_local_time(tmp_path):
    data = write_clip(tmp_path / "a.avi", 2).read_bytes()
    start = data.index(b"JUNK")
    size = int.from_bytes(data[start + 4 : start + 8], "little")
    chunks = (
        b"IDIT" + (26).to_bytes(4, "little") + b"Sun Jan 31 18:04:05 2027\n\0JUNK" + (size - 34).to_bytes(4, "little")
    )
    idit_path = write_file(tmp_path / "idit.avi", data[:start] + chunks + data[start + len(chunks) :])
    icrd_path = write_clip(tmp_path / "icrd.avi", 2, metadata={"date": "2027-01-31 18:04:05"})
    for path in (idit_path, icrd_path):
        assert fetch_frames(path)[0].content.timestamp == datetime(2027, 1, 31, 18, 4, 5)
        assert read_capture_times(path, timezone="Europe/Berlin") == ["17:04:05"]


@pytest.mark.parametrize("suffix", ["mp4", "ts"])
@pytest.mark.parametrize(
    ("codec", "options", "dropped_indices", "recovery_index"),
    [
        ("libx264", NO_B_FRAMES, range(25, 30), 40),
        ("libx264", NO_B_FRAMES, [20], 40),
        ("libx264", {"x264-params": "b-adapt=0:cqm=jvt"}, range(25, 30), 40),
        ("libx264", {"x264-params": "b-adapt=0:open-gop=1:interlaced=1"}, range(25, 30), 40),
        ("libx264", {"x264-params": "b-adapt=0:open-gop=1"}, range(33, 37), 40),
        ("libx264", {"x264-params": "intra-refresh=1:keyint=10:bframes=0"}, range(25, 28), 40),
        ("libx265", {"x265-params": QUIET_X265["x265-params"] + ":bframes=0:scenecut=0"}, range(25, 30), 40),
        ("libx265", {"x265-params": QUIET_X265["x265-params"] + ":b-adapt=0:scenecut=0"}, range(25, 30), 40),
        ("mpeg2video", {"sc_threshold": "1000000000"}, range(25, 30), 40),
        ("mpeg2video", {"sc_threshold": "1000000000", "bf": "2"}, range(25, 28), 40),
    ],
)
def test_frames_after_lost_packets_are_errors_until_a_keyframe(
    tmp_path, suffix, codec, options, dropped_indices, recovery_index
):
    source = write_raw_stream(tmp_path / "source.mp4", generate_frames(60), "mp4", codec, **options)
    intact_frames = [frame.to_rgb() for frame in iter_decoded_frames(str(source), RecordingConfig())]
    path = remux_video(source, tmp_path / f"a.{suffix}", dropped_indices=dropped_indices)
    for interval_seconds in (0.1, 0.7):
        frames = {round(frame.video_seconds * 10): frame.content for frame in fetch_frames(path, interval_seconds)}
        error_indices = [index for index, content in frames.items() if isinstance(content, ImageError)]
        assert error_indices or interval_seconds > 0.1
        assert all(min(dropped_indices) - 4 < index < recovery_index for index in error_indices)
        assert all(np.array_equal(frames[index].rgb, intact_frames[index]) for index in frames.keys() - error_indices)


def test_lost_transport_packet_fails_only_the_frames_that_depend_on_it(tmp_path):
    data = write_clip(tmp_path / "a.ts", **NO_B_FRAMES).read_bytes()
    offset = len(data) // 2 // 188 * 188
    while data[offset + 1 : offset + 3] != b"\x01\x00":  # Find a video packet that does not start a frame.
        offset -= 188
    samples = sample_frames(write_file(tmp_path / "a.ts", data[:offset] + data[offset + 188 :]), 0.1)
    assert samples[:15] + samples[-15:] == [(index / 10, index) for index in (*range(15), *range(45, 60))]
    assert (3.9, None) in samples


def test_frame_that_was_decoded_without_its_keyframe_is_flagged(tmp_path, photo):
    frames = [np.asarray(photo).copy() for _ in range(10)]
    for index, frame in enumerate(frames):
        frame[100:150, 10 * index : 10 * index + 30] = (200, 0, 0)
    source = write_video(tmp_path / "a.mp4", frames, range(0, 1000, 100), **NO_B_FRAMES)
    with av.open(source) as container:
        stream = container.streams.video[0]
        stream.codec_context.options = {"flags2": "+showall"}
        snapshots = [frame for packet in list(container.demux(stream))[1:] for frame in packet.decode()]
    snapshot = np.asarray(Image.open(write_file(tmp_path / "a.jpg", encode_image(snapshots[-1].to_image(), "JPEG"))))
    assert detect_quality_flags([snapshot]) == [("corrupt",)]
    assert "corrupt" not in detect_quality_flags([frames[-1]])[0]


@pytest.mark.parametrize(
    ("frame_count", "disposition"), [(0, "attached_pic"), (1, "attached_pic"), (12, "attached_pic"), (12, "default")]
)
def test_cover_picture_is_never_counted(tmp_path, photo, frame_count, disposition):
    with av.open(tmp_path / "a.mp4", "w") as container:
        cover = container.add_stream("mjpeg", width=320, height=240, pix_fmt="yuvj420p")
        cover.disposition = Disposition[disposition]
        video = container.add_stream("libx264", 10, width=64, height=48)
        container.mux([*cover.encode(av.VideoFrame.from_image(photo)), *cover.encode()])
        for pixels in generate_frames(frame_count):
            container.mux(video.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(video.encode())
    assert sample_frames(tmp_path) == {0: [(None, None)], 1: [(0, 0)], 12: [(0, 0), (1, 10)]}[frame_count]


def test_decoded_frames_stay_valid_and_can_be_reduced(tmp_path):
    frames = list(iter_decoded_frames(str(write_clip(tmp_path / "a.mp4", 30)), RecordingConfig()))
    assert [(Fraction(str(frame.seconds)) * 10, read_frame_index(frame.to_rgb())) for frame in frames] == [
        (index, index) for index in range(30)
    ]
    reformatter = av.video.reformatter.VideoReformatter()
    assert [read_frame_index(frame.to_rgb(reformatter=reformatter)) for frame in frames] == list(range(30))
    assert frames[0].to_rgb(max_side=32).shape == (24, 32, 3)

"""Video sampling. Each test frame encodes its index as a pattern of black and white blocks."""

from contextlib import suppress
from datetime import UTC, datetime
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headcount import Camera, Counter, HeadcountError
from headcount.errors import ImageError
from headcount.media import video_frames, video_reader
from headcount.media.image_decoder import load_image
from support.factories import write_file, write_video
from support.videos import generate_frames, read_frame_index

VIDEO_FORMATS = [
    ("mp4", "libx264", {}),
    ("mp4", "libx264", {"x264-params": "open-gop=1:b-adapt=0"}),
    ("mkv", "libx265", {"x265-params": "log-level=none"}),
    ("ts", "libx264", {}),
    ("avi", "mjpeg", {"qmax": "2"}),
    ("avi", "libx264", {"x264-params": "b-adapt=0"}),
    ("mp4", "libx264", {"x264-params": "intra-refresh=1:keyint=24"}),
    ("avi", "mpeg4", {"bf": "2", "qmax": "2"}),
    ("mpg", "libx264", {}),
    ("avi", "libx264", {"x264-params": "open-gop=1:b-adapt=0"}),
    ("webm", "libvpx-vp9", {}),
]


def sample_frames(path, interval_seconds):
    return [
        (round(frame.video_seconds, 3), read_frame_index(frame.read().rgb))
        for frame in video_frames.iter_frames(str(path), interval_seconds)
    ]


@pytest.fixture(scope="module", params=VIDEO_FORMATS, ids=lambda video_format: f"{video_format[0]}-{video_format[1]}")
def clip(request, tmp_path_factory):
    """A 12-second video at 10 frames per second."""
    suffix, codec, options = request.param
    return write_video(
        tmp_path_factory.mktemp("video") / f"a.{suffix}", generate_frames(120), range(0, 12_000, 100), codec, **options
    )


@pytest.mark.parametrize("step", [1, 7, 39, 119])
def test_each_sample_is_the_frame_at_its_time(clip, step):
    assert sample_frames(clip, step / 10) == [(index / 10, index) for index in range(0, 120, step)]


def test_mpeg_ps_timestamps_are_independent_of_packet_boundaries(tmp_path):
    for quality in range(14, 24):  # In about one file in four, an MPEG-PS packet ends within a frame's first bytes.
        path = write_video(tmp_path / "a.mpg", generate_frames(120), range(0, 12_000, 100), crf=str(quality))
        assert sample_frames(path, 0.1) == [(index / 10, index) for index in range(120)]


def test_truncated_video_yields_its_valid_frames_and_an_error(clip, tmp_path):
    data, valid_frames, error_count = clip.read_bytes(), [], 0
    # An odd length is never on an MPEG-TS packet boundary, where truncation can leave a valid shorter stream.
    path = write_file(tmp_path / clip.name, data[: len(data) * 6 // 10 | 1])
    try:
        for frame in video_frames.iter_frames(str(path), 0.1):
            try:
                valid_frames.append((round(frame.video_seconds * 10), read_frame_index(frame.read().rgb)))
            except ImageError:
                error_count += 1
    except ImageError:
        error_count += 1
    assert error_count
    assert len(valid_frames) > 40
    assert all(time == index for time, index in valid_frames)


@given(st.lists(st.tuples(st.floats(0, 1), st.integers(0, 255)), min_size=1, max_size=4))
def test_corrupt_bytes_produce_frames_or_an_image_error(tmp_path_factory, clip, changes):
    data = bytearray(clip.read_bytes())
    for fraction, value in changes:
        data[int(fraction**3 * (len(data) - 1))] = value
    with suppress(ImageError):
        for frame in video_frames.iter_frames(str(write_file(tmp_path_factory.getbasetemp() / clip.name, data)), 4):
            assert frame.read().rgb.shape[2] == 3


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_variable_frame_rate(tmp_path, suffix):
    path = write_video(tmp_path / f"a.{suffix}", generate_frames(8), [0, 40, 900, 1030, 1100, 7500, 7540, 8000])
    assert sample_frames(path, 1) == [(0, 0), (1.03, 3), (7.5, 5), (8, 7)]


@pytest.mark.parametrize("degrees", [90, 180, -90])
def test_display_rotation_is_applied(tmp_path, degrees):
    rotated_frames = [np.rot90(frame, -degrees // 90) for frame in generate_frames(12)]
    assert sample_frames(write_video(tmp_path / "a.mp4", rotated_frames, range(0, 1200, 100), rotation=degrees), 1) == [
        (0, 0),
        (1, 10),
    ]


@pytest.mark.parametrize(
    ("keyframe_interval", "max_buffer_bytes", "max_decoded_count"), [("20", 2**26, 70), ("9999", 60_000, 3000)]
)
def test_sparse_sampling_bounds_decoding_and_buffering(
    tmp_path, monkeypatch, keyframe_interval, max_buffer_bytes, max_decoded_count
):
    path, buffer_lengths = (
        write_video(tmp_path / "a.mp4", generate_frames(3000), range(0, 300_000, 100), g=keyframe_interval),
        [],
    )
    monkeypatch.setattr(video_reader, "_MAX_BUFFER_BYTES", max_buffer_bytes)
    decode_packet = video_reader.VideoReader._decode_packet

    def record_buffer_length(reader, packet):
        buffer_lengths.append(len(reader._packet_buffer))
        decode_packet(reader, packet)

    with patch.object(video_reader.VideoReader, "_decode_packet", record_buffer_length):
        assert sample_frames(path, 99.9) == [(0, 0), (99.9, 999), (199.8, 1998), (299.7, 2997)]
    assert len(buffer_lengths) <= max_decoded_count
    assert max(buffer_lengths) < 80


def test_capture_times_are_correct_across_a_dst_transition(headcount, tmp_path, counter):
    metadata = {"creation_time": "2027-01-01T10:00:00Z"}
    path = write_video(tmp_path / "20270328_015959.MP4", generate_frames(21), range(0, 2100, 100), metadata=metadata)
    lines = headcount("count", tmp_path, "--every", 2, "--json", "--timezone", "Europe/Berlin").lines
    assert [(line["uri"], line["video_seconds"], line["captured_at"]) for line in lines] == [
        (f"{path}#t=00:00:00.000", 0, "2027-03-28T00:59:59+00:00"),
        (f"{path}#t=00:00:02.000", 2, "2027-03-28T01:00:01+00:00"),
    ]
    results = list(counter.count_video(path, every=2, camera=Camera()))
    assert [result.count for result in results] == [line["count"] for line in lines]
    assert results[1].captured_at == datetime(2027, 1, 1, 10, 0, 2, tzinfo=UTC)


@pytest.mark.parametrize("text", ["", "<html>", "ffconcat version 1.0\nfile real.mkv\n"])
def test_non_video_file_is_rejected_and_a_playlist_is_not_followed(tmp_path, counter, monkeypatch, text):
    monkeypatch.chdir(write_video(tmp_path / "real.mkv", generate_frames(2), [0, 100]).parent)
    with pytest.raises(HeadcountError, match=r"a\.mp4: (the file is empty|not a video)"):
        list(counter.count_video(write_file(tmp_path / "a.mp4", text)))


@pytest.mark.parametrize(("model", "tolerance"), [("mcnn-b", 0.04), ("default", 0.1)])
def test_mall_frames_have_similar_counts_in_a_video(datasets, tmp_path, model, tolerance):
    counter = Counter(model)
    frames = [load_image(path).rgb for path in sorted(datasets.glob("mall/**/seq_*.jpg"))[:20]]
    results = list(counter.count_video(write_video(tmp_path / "a.mp4", frames, range(0, 100_000, 5000)), every=5))
    assert [result.video_seconds for result in results] == list(range(0, 100, 5))
    expected_counts = [counter.count(frame).count for frame in frames]
    assert [result.count for result in results] == pytest.approx(expected_counts, rel=tolerance)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi"])
def test_video_with_non_utf8_metadata_is_counted(tmp_path, counter, suffix):
    path = write_video(tmp_path / f"a.{suffix}", generate_frames(2), [0, 100], metadata={"title": "cafXX"})
    data = path.read_bytes()
    assert b"cafXX" in data
    path.write_bytes(data.replace(b"cafXX", b"caf\xe9\xff"))
    assert sample_frames(path, 0.1) == [(0, 0), (0.1, 1)]
    assert [result.video_seconds for result in counter.count_video(path, every=0.1)] == [0, 0.1]

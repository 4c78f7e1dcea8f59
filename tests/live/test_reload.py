"""A reload of the cameras file, and a stream that repeats a frame, in the worker and the table writer."""

import itertools
from contextlib import closing
from datetime import UTC, datetime

import pytest

import headcount as api
from headcount.errors import SettingsError
from headcount.inference.row_hashes import compute_geometry_hash
from headcount.live import line_follower
from headcount.live.config import load_watch_config
from headcount.live.messages import Sample
from headcount.live.stream_reader import StreamReader
from headcount.live.table_writer import TableWriter
from headcount.live.worker import CameraWorker, WorkerOptions
from headcount.schemas.count_record import CountRecord
from support.live_servers import draw_frames, encode_video
from support.processes import wait_until

FRAMES = draw_frames(20)


def load_config(directory, text):
    (directory / "cameras.toml").write_text(text)
    return load_watch_config(str(directory / "cameras.toml"), "mcnn-b")


def list_samples(worker, timeout_seconds=0.1):
    return [message for message in worker.exchange_messages([], timeout_seconds) if isinstance(message, Sample)]


def test_a_pending_row_keeps_the_zones_that_it_was_counted_with(tmp_path):
    text = '[cameras.a]\nstream_url = "rtsp://127.0.0.1"\nframe_wh = [9, 9]\nzones.z.polygon_xy = [[0, 0], [9, 0], %s]'
    configs = [load_config(tmp_path, text % vertex) for vertex in ([9, 9], [0, 9])]
    with closing(TableWriter(str(tmp_path / "counts"), configs[0], "auto")) as writer:
        for index, config in enumerate(configs):
            writer.set_config(config)
            record = CountRecord(f"live://a/{index}", "m", index, camera="a", captured_at=datetime.now(UTC))
            writer.add_record(record, config.tasks["a"].model)
    hashes = api.read_counts(tmp_path / "counts").sort_by("uri")["geometry_hash"].to_pylist()
    assert hashes == [compute_geometry_hash(config.cameras["a"]) for config in configs]


def test_a_refused_reload_keeps_the_previous_cameras(http_server, tmp_path, monkeypatch):
    def refuse_model(*arguments):
        raise SettingsError("the model has a perspective")

    monkeypatch.setattr(line_follower, "LineCounter", refuse_model)
    url = http_server.add_snapshot("/a.jpg", lambda: FRAMES[0])
    text = f'[cameras.new]\nstream_url = "{url}"\nframe_wh = [160, 120]\nlines.gate.line_xy = [[80, 0], [80, 120]]'
    with closing(CameraWorker(WorkerOptions(0.1, 1))) as worker:
        worker.set_tasks(load_config(tmp_path, f'cameras.old.stream_url = "{url}"').tasks)
        with pytest.raises(SettingsError, match="perspective"):
            worker.set_tasks(load_config(tmp_path, text).tasks)
        refusal_timestamp = datetime.now(UTC).timestamp()
        samples = wait_until(lambda: [item for item in list_samples(worker) if item.timestamp > refusal_timestamp])
    assert {sample.camera for sample in samples} == {"old"}


def test_a_frame_is_counted_once_if_later_packets_give_no_frame(http_server, tmp_path, monkeypatch):
    video, frames, calls = encode_video(FRAMES, container_format="mpegts"), [], []
    url = http_server.add_stream("/video", "video/mp2t", lambda: itertools.repeat(video), 0.05)
    read_frame = StreamReader.read_frame

    def read_first_frame(reader):
        frames[:] = frames or filter(None, [read_frame(reader)])
        calls.extend(frames)
        return frames[0] if frames else None

    monkeypatch.setattr(StreamReader, "read_frame", read_first_frame)
    with closing(CameraWorker(WorkerOptions(0.05, 1))) as worker:
        worker.set_tasks(load_config(tmp_path, f'cameras.a.stream_url = "{url}"').tasks)
        wait_until(lambda: len(calls) > 3)
        assert len(list_samples(worker)) == 1

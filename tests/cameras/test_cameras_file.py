"""The keys of a cameras file beyond zones: connections, lines, groups, alerts and heights."""

import pytest

from headcount import Camera, HeadcountError, load_cameras
from support.factories import write_file

TOML = """timezone = "Europe/Berlin"
webhook_url = "https://example.org/secret"
mqtt_url = "mqtt://user:secret@broker/headcount"
[cameras.south]
model = "mcnn-b"
[cameras.north]
stream_url = "rtsp://viewer:secret${UNSET}@camera.example/stream"
model = "models/north"
frame_wh = [640, 480]
zones.queue.polygon_xy = [[0, 0], [320, 0], [320, 480]]
lines.door.line_xy = [[320, 480], [320, 0]]
[groups.central]
members = ["north/queue", "south"]
[alerts.full]
camera = "north"
zone = "queue"
threshold = 80
"""
SQUARE = [[0, 0], [10, 0], [10, 10], [0, 10]]


def test_every_key_is_loaded_and_no_url_is_in_a_repr(tmp_path):
    write_file(tmp_path / "models/north/manifest.json", "{}")
    cameras = load_cameras(write_file(tmp_path / "cameras.toml", TOML))
    assert cameras["north"].connection.stream_url == "rtsp://viewer:secret${UNSET}@camera.example/stream"
    assert [camera.connection.model for camera in cameras.values()] == ["mcnn-b", f"{tmp_path}/models/north"]
    assert cameras["north"].settings.lines["door"].line_xy == ((320, 480), (320, 0))
    assert (cameras.site.alerts["full"].threshold, cameras.site.webhook_url) == (80, "https://example.org/secret")
    assert "secret" not in repr([cameras.site, vars(cameras["north"])])


def test_connection_and_lines_do_not_change_the_fingerprint(tmp_path):
    minimal_text = "\n".join(line for line in TOML.splitlines() if not line.startswith(("stream", "model", "lines")))
    paths = write_file(tmp_path / "a.toml", TOML), write_file(tmp_path / "b.toml", minimal_text)
    assert len({load_cameras(path)["north"].fingerprint for path in paths}) == 1


@pytest.mark.parametrize("key", ["model", "stream_url"])
def test_camera_settings_cannot_name_a_path_or_a_url(key):
    with pytest.raises(HeadcountError, match=f"unknown key '{key}'"):
        Camera("north", **{key: "a"})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[[320, 480], [320, 0]]", "[[320, 480], [320, 480]]", "two different points"),
        ("[[320, 480], [320, 0]]", "[[0.5, 1], [0.5, 0]]", "'door' covers at most one pixel"),
        ("[[320, 480], [320, 0]]", "[[700, 480], [700, 0]]", "'door' is outside the 640×480 frame"),
        ('zone = "queue"', 'zone = "queues"', "did you mean 'queue'"),
        ('"https://example.org/secret"', '["https://example.org/secret"]', "webhook_url"),
        ('model = "mcnn-b"', 'zip_encoding = "hex"', "unknown encoding 'hex'"),
        ("threshold = 80", "threshold = true", "not a boolean"),
        ("[640, 480]", "[640, true]", "not a boolean"),
    ],
)
def test_invalid_file_is_rejected_with_the_cause_and_no_password(tmp_path, old, new, message):
    with pytest.raises(HeadcountError, match=message) as error:
        load_cameras(write_file(tmp_path / "cameras.toml", TOML.replace(old, new)))
    assert "secret" not in str(error.value)


def test_floor_points_without_a_camera_height_give_no_density(counter, photo):
    zones = {"a": {"polygon_xy": SQUARE}, "b": {"polygon_xy": SQUARE, "area_m2": 4}}
    camera = Camera(frame_wh=photo.size, zones=zones, ground={"image_xy": SQUARE, "metres_xy": SQUARE})
    result = counter.count(photo, camera=camera)
    assert (result.zones["a"].per_m2, result.zones["b"].per_m2) == (None, result.zones["b"].count / 4)

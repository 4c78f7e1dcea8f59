"""Camera health in a count table, and the privacy of stored heat maps."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from PIL import Image

import headcount as api
from headcount.media.view_signature import compute_view_signature
from headcount.reports.health import find_view_change
from headcount.schemas.count_record import CountRecord
from support.count_tables import append_rows

NOW = datetime.now(UTC)


def draw_view(seed, degrees=0, people=10, frame_seed=0):
    """Return a frame of the background `seed`, with `people` dark discs at positions that follow `frame_seed`."""
    blocks = np.random.default_rng(seed).integers(60, 255, (9, 12, 3), np.uint8)
    rgb = np.array(Image.fromarray(blocks).resize((240, 180), Image.Resampling.BICUBIC))
    y, x = np.ogrid[:180, :240]
    for center_x, center_y in np.random.default_rng(frame_seed).uniform(0, (240, 180), (people, 2)):
        rgb[(x - center_x) ** 2 + (y - center_y) ** 2 < 25] = 20
    return np.asarray(Image.fromarray(rgb).rotate(degrees, Image.Resampling.BILINEAR))


def compute_signatures(seed, frame_count, **options):
    return [compute_view_signature(draw_view(seed, frame_seed=index, **options)) for index in range(frame_count)]


def write_camera(table, name, signatures, end=NOW, step=timedelta(minutes=10), scheme="file", scored_at=NOW, **fields):
    """`fields` apply to the last three rows."""
    rows = []
    for index, signature in enumerate(signatures):
        captured_at = end and end - step * (len(signatures) - 1 - index)
        values = {"count": index + 0.5, "flags": ()} | (fields if index >= len(signatures) - 3 else {})
        uri = f"{scheme}://{name}/{end}/frame{index}"
        record = CountRecord(uri, "m", camera=name, captured_at=captured_at, view_signature=signature, **values)
        rows.append(record.to_row("weights", "settings") | {"scored_at": scored_at})
    append_rows(str(table), rows)


def get_states(table, **options):
    return {health.camera: health.state for health in api.check_cameras(table, **options)}


def test_view_changes():
    fixed, turned = compute_signatures(0, 10), compute_signatures(0, 3, degrees=15)
    assert find_view_change(fixed + turned) == 10
    assert find_view_change(fixed + turned[:2]) is None
    assert find_view_change(fixed + turned + fixed[:1]) is None
    assert find_view_change(fixed + compute_signatures(0, 3, degrees=1)) is None
    assert find_view_change(fixed[:5] + turned + fixed[5:] + turned) is None  # A patrol.
    assert (
        find_view_change(fixed + [compute_signatures(seed, 1)[0] for seed in range(1, 5)]) is None
    )  # Passing vehicles.
    filling = [compute_view_signature(draw_view(0, people=people)) for people in range(0, 600, 30)]
    assert find_view_change(fixed + filling) is None


def test_status_reports_each_fault(headcount, tmp_path):
    fixed, end = (
        compute_signatures(0, 12),
        NOW - timedelta(days=400),
    )  # An old archive is not silent because of its age.
    write_camera(tmp_path, "ok", fixed, end)
    assert headcount("status", tmp_path).status == 0
    write_camera(tmp_path, "silent", fixed, end - timedelta(hours=2))
    write_camera(tmp_path, "silent-for-months", fixed, end - timedelta(days=90))
    write_camera(tmp_path, "failing", fixed, end, timedelta(hours=1), count=None, error="truncated")
    write_camera(tmp_path, "dark", fixed, end, flags=("dark",))
    write_camera(tmp_path, "frozen", fixed + fixed[-1:] * 2, end)
    write_camera(tmp_path, "frozen-version-1", [None] * 9, end, count=7.25)
    write_camera(tmp_path, "moved", fixed + compute_signatures(0, 3, degrees=15), end)
    write_camera(tmp_path, "moved-undated", fixed[:8] + compute_signatures(0, 4, degrees=15), None)
    result = headcount("status", tmp_path, "--json")
    assert result.status == 1
    lines = {line["camera"]: line for line in result.lines}
    assert {name: line["state"] for name, line in lines.items()} == {
        "dark": "dark",
        "failing": "ok",  # Three intervals have not been exceeded yet.
        "frozen": "frozen",
        "frozen-version-1": "frozen",
        "moved": "view-changed",
        "moved-undated": "view-changed",
        "ok": "ok",
        "silent": "silent",
        "silent-for-months": "silent",
    }
    assert datetime.fromisoformat(lines["moved"]["since"]) == end - timedelta(minutes=20)
    assert "truncated" in headcount("status", tmp_path, "--camera=fail*", "--max-silence=60").out
    assert get_states(tmp_path, cameras="moved", since=end - timedelta(minutes=20)) == {"moved": "ok"}
    assert headcount("status", tmp_path, "--camera=movd").matches_error("did you mean 'moved'")
    assert headcount("status", tmp_path / "missing").matches_error("no such file")


def test_silence_follows_the_schedule_and_the_clock(tmp_path):
    views, now = compute_signatures(0, 6), datetime.now(UTC)
    write_camera(tmp_path / "a", "always", views)
    for day in range(3):
        write_camera(tmp_path / "a", "daytime", views, NOW - timedelta(days=day, hours=10))
    write_camera(tmp_path / "a", "live", views, now, timedelta(seconds=30), "live")
    write_camera(tmp_path / "a", "live-stopped", views, now - timedelta(minutes=2), timedelta(seconds=5), "live")
    assert get_states(tmp_path / "a") == {"always": "ok", "daytime": "ok", "live": "ok", "live-stopped": "silent"}
    write_camera(tmp_path / "b", "all-stopped", views, NOW - timedelta(days=3), scored_at=NOW - timedelta(days=2))
    assert get_states(tmp_path / "b") == {"all-stopped": "silent"}


@pytest.mark.parametrize("show_faces", [False, True])
def test_stored_heat_maps_hide_detail_unless_asked(headcount, tmp_path, show_faces):
    # A face that is a sixth of the image's width has features of this size.
    stripes = np.broadcast_to((np.arange(480) // 10 % 2 * 255).astype(np.uint8), (480, 480))
    Image.fromarray(stripes).save(tmp_path / "a.png")
    flags = ["--show-faces"] * show_faces
    assert headcount("count", tmp_path / "a.png", "--model=mcnn-b", "--pictures", tmp_path / "out", *flags).status == 0
    (path,) = (tmp_path / "out").rglob("*.jpg")
    contrast = np.asarray(Image.open(path).convert("L"))[40:200, 40:-40].std(axis=1).mean()
    assert contrast > 50 if show_faces else contrast < 10

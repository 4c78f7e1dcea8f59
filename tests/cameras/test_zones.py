"""Zones, ignored regions, floor areas, fingerprints, capture times and heat maps."""

import io
import json
from datetime import datetime

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from headcount import Camera, HeadcountError, density_map, load_cameras
from headcount.inference.heatmap import render_overlay
from support.factories import HALVES, build_tar, encode_image, write_file

TOML = """timezone = "Europe/Berlin"
[cameras.north]
frame_wh = [320, 240]
[cameras.north.zones.Queue]
polygon_xy = [[0, 0], [160, 0], [160, 240], [0, 240]]
area_m2 = 12.5
"""
SQUARE = [[0, 0], [10, 0], [10, 10], [0, 10]]


def build_triangle_zones(points_xy, width, height):
    corners = shapely.MultiPoint([*points_xy, (0, 0), (width, 0), (0, height), (width, height)])
    parts = shapely.get_parts(shapely.delaunay_triangles(corners))
    return {f"{n}": {"polygon_xy": part.exterior.coords[:3]} for n, part in enumerate(parts) if part.area > 1e-9}


@given(
    st.integers(41, 90), st.integers(41, 90), st.sets(st.tuples(*[st.integers(1, 9)] * 2), max_size=6), st.booleans()
)
def test_zones_that_tile_an_image_sum_to_its_count(width, height, cells, has_ignored_region):
    zones = build_triangle_zones([(x * width / 10, y * height / 10) for x, y in cells], width, height)
    mask = [[(-5, 7.3), (width + 9, 30.1), (width + 9, 30.9), (-5, 8.2)]] * has_ignored_region
    geometry = Camera(frame_wh=(width, height), zones=zones, ignore_xy=mask).geometry
    density = np.random.default_rng(width).random((-(-height // 4), -(-width // 4)), np.float32)
    masked_density, zone_counts = geometry.split_density(density, (height, width), 4)
    assert sum(zone_counts.values()) == pytest.approx(masked_density.sum(), rel=1e-5)
    assert (masked_density.sum() == pytest.approx(density.sum())) != has_ignored_region


def test_zone_weights_cells_by_covered_area_at_any_resolution():
    zone, hole = [(3, -4), (41.5, 9), (20, 15), (50, 29), (1.2, 22)], [(8, 8), (14, 9), (9, 17)]
    geometry = Camera(frame_wh=(45, 30), zones={"a": {"polygon_xy": zone}}, ignore_xy=[hole]).geometry
    density = np.random.default_rng(0).random((15, 23), np.float32)
    y, x = np.indices(density.shape) * 2
    cells, shape = shapely.box(x, y, (x + 2).clip(max=45), y + 2), shapely.Polygon(zone) - shapely.Polygon(hole)
    expected = (density * shapely.area(shapely.intersection(cells, shape)) / shapely.area(cells)).sum()
    assert geometry.split_density(density, (60, 90), 4)[1] == {"a": pytest.approx(expected)}


def test_people_per_square_meter_in_a_scene_of_known_geometry():
    def project_points(points_xy, height):
        """Project points at `height` meters into a camera that is 6 m high and tilted down by 35 degrees."""
        x, y = np.transpose(points_xy)
        cos, sin, vertical_distance = np.cos(np.radians(35)), np.sin(np.radians(35)), 6 - height
        return np.column_stack([x, vertical_distance * cos - y * sin]) / (y * cos + vertical_distance * sin)[
            :, None
        ] * 500 + (320, 240)

    reference_xy, floor = [(-3, 5), (4, 6), (2, 14), (-4, 12)], [(-2, 5), (2, 5), (2, 10), (-2, 10)]
    heads_xy = np.mgrid[-2.75:3:0.5, 4.5:12:1].reshape(2, -1).T  # Two people per square meter.
    density = density_map(project_points(heads_xy, 1.6), (480, 640), kernel="fixed", sigma=1)
    for height, height_setting in (
        (0, {"camera_height_m": 6}),
        (1.6, {"point_height_m": 1.6}),
        (1, {"point_height_m": 1, "camera_height_m": 6}),
    ):
        ground = {
            "image_xy": project_points(reference_xy, height).tolist(),
            "metres_xy": reference_xy,
            **height_setting,
        }
        geometry = Camera(
            frame_wh=(640, 480), zones={"a": {"polygon_xy": project_points(floor, 1.6).tolist()}}, ground=ground
        ).geometry
        assert geometry.areas_m2["a"] == pytest.approx(20)
        assert geometry.split_density(density, (480, 640), 4)[1]["a"] / geometry.areas_m2["a"] == pytest.approx(
            2, rel=0.01
        )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"frame_wh": None}, "frame_wh is missing"),
        ({"zone": {}}, "did you mean 'zones'"),
        ({"zones": {"a": {"polygon_xy": [[0, 0], [9, 9], [9, 0], [0, 9]]}}}, "'a' is self-intersecting"),
        ({"zones": {"a": {"polygon_xy": [[0, 0], [1, 0], [1, 1]]}}}, "must be in pixels"),
        ({"ignore_xy": [[[-1, -1], [999, -1], [-1, 999]]]}, "the whole frame"),
        ({"ground": {"image_xy": [[0, 0], [1, 1], [2, 2], [0, 5]], "metres_xy": SQUARE}}, "collinear"),
        ({"ground": {"image_xy": [[0, 0], [9, 0], [0, 9], [9, 9]], "metres_xy": SQUARE}}, "the same order"),
        ({"ground": {"image_xy": [[150, 99], [170, 99], [320, 240], [0, 240]], "metres_xy": SQUARE}}, "horizon"),
        ({"timezone": "Europe/Berln"}, "did you mean 'Europe/Berlin'"),
        ({"time_pattern": "%Y%m%d%H"}, "needs a timezone"),
        ({"time_pattern": "%H%M"}, "expected a year"),
    ],
)
def test_invalid_settings_are_rejected_with_the_cause(settings, message):
    with pytest.raises(HeadcountError, match=message):
        Camera("north", **HALVES | settings)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + TOML.replace("\n", "\r\n"),
        "# The gates\n\n" + TOML.replace("frame_wh", "Frame-WH").replace("cameras", "Cameras").replace("Eu", "eu"),
    ],
)
def test_zones_file_accepts_bom_crlf_and_any_key_case(tmp_path, text):
    expected = load_cameras(write_file(tmp_path / "expected.toml", TOML))["north"]
    assert load_cameras(write_file(tmp_path / "z.TOML", text))["north"].fingerprint == expected.fingerprint


@pytest.mark.parametrize(("name", "text"), [("z.toml", "[cameras]"), ("z.json", "{}")])
def test_file_may_state_that_it_has_no_cameras(tmp_path, name, text):
    assert not load_cameras(write_file(tmp_path / name, text))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("z.toml", "", "is empty"),
        ("z.toml", "# [cameras.north]\n", "is empty"),
        ("z.toml", TOML.encode("utf-16"), "not UTF-8"),
        ("z.toml", TOML.replace("12.5", "12,5"), "not valid TOML.*line 6"),
        ("z.toml", TOML + "Area_m2 = 3", "'area_m2' is given twice"),
        ("z.json", '{"cameras": {"a": {}, "a": {}}}', "duplicate key 'a'"),
    ],
)
def test_ambiguous_zones_file_is_rejected(tmp_path, name, text, message):
    with pytest.raises(HeadcountError, match=message):
        load_cameras(write_file(tmp_path / name, text))


def test_images_are_matched_to_their_camera(headcount, tmp_path, photo, counter):
    zones = write_file(tmp_path / "z.toml", TOML + '[cameras.hall]\nmatch = "h_*.jpg"')
    jpeg, cropped_jpeg = encode_image(photo, "JPEG"), encode_image(photo.crop((0, 0, 99, 9)), "JPEG")
    files = {"North/2027/a.jpg": jpeg, "north/b.jpg": cropped_jpeg, "x/h_1.jpg": jpeg, "x/oh_1.jpg": jpeg}
    for name, data in (*files.items(), ("y.tar", build_tar([("north/1.jpg", jpeg)]))):
        write_file(tmp_path / "in" / name, data)
    result = headcount("count", tmp_path / "in", "--zones", zones, "--json")
    assert [line["camera"] for line in result.lines] == ["north", "north", "hall", None, "north"]
    assert "1 image" in result.err
    assert "99×9, but its camera's zones are drawn on 320×240" in result.lines[1]["error"]
    queue_count = pytest.approx(counter.count(jpeg).density[:, :40].sum(), rel=1e-4)
    assert result.lines[0]["zones"] == [
        {"name": "Queue", "count": queue_count, "per_m2": pytest.approx(queue_count.expected / 12.5)}
    ]
    assert headcount("count", tmp_path / "in/x/oh_1.jpg", "--zones", zones).matches_error("--camera")
    assert "in Queue" in headcount("count", tmp_path / "in/x/oh_1.jpg", "--zones", zones, "--camera", "north").out


BERLIN = {"timezone": "Europe/Berlin"}


@pytest.mark.parametrize(
    ("name", "exif_time", "settings", "expected"),
    [
        ("a", "12:00:00+02:00", {}, "2024-05-01T10:00Z"),
        ("a", "12:00:00-03:00", BERLIN, "2024-05-01T15:00Z"),
        ("a", "12:00:00", {}, None),
        ("PXL_20240501_100000123", "12:00:00", BERLIN, "2024-05-01T10:00Z"),
        ("20270131_180000", None, {}, None),
        ("cam2_20270131_180000", None, BERLIN, "2027-01-31T17:00Z"),
        ("2027-07-31T18-00-00Z", None, BERLIN, "2027-07-31T18:00Z"),
        ("2027/07/31/180000", None, BERLIN, "2027-07-31T16:00Z"),
        ("20270101_000000/20270131180000-20270131190000", None, BERLIN, "2027-01-31T17:00Z"),
        ("2027-01-31T18:00:00.123456+00:00", None, BERLIN, "2027-01-31T18:00:00.123456Z"),
        ("2027-01-31T18:00:00-05:00", None, BERLIN, "2027-01-31T23:00Z"),
        ("20270131_180000_UTC", None, BERLIN, "2027-01-31T18:00Z"),
        ("20270131_180000_Zone1-0001", None, BERLIN, "2027-01-31T17:00Z"),
        ("2027-01-31 06.00.00 PM", None, BERLIN, "2027-01-31T17:00Z"),
        ("export_20270201_090000/0001", None, BERLIN, None),
        ("20270231_180000", None, BERLIN, None),
        ("2027-10-31 02.30.00", None, BERLIN, "2027-10-31T00:30Z"),
        ("31.01.27/18h05", "12:00:00+02:00", BERLIN | {"time_pattern": "%d.%m.%y/%Hh%M"}, "2027-01-31T17:05Z"),
        ("cam_1800000000", None, {"time_pattern": "_%s"}, "2027-01-15T08:00Z"),
    ],
)
def test_capture_time_is_parsed_from_path_or_exif(counter, tmp_path, name, exif_time, settings, expected):
    exif = Image.Exif()
    if exif_time:
        tags = {
            ExifTags.Base.DateTimeOriginal: f"2024:05:01 {exif_time[:8]}",
            ExifTags.Base.OffsetTimeOriginal: exif_time[8:],
        }
        exif.get_ifd(ExifTags.IFD.Exif).update(tags)
    path = write_file(tmp_path / f"{name}.jpg", encode_image(Image.new("RGB", (8, 8)), "JPEG", exif=exif))
    result = counter.count(path, camera=Camera(**settings))
    assert result.captured_at == (expected and datetime.fromisoformat(expected))
    assert ("unsure-time" in result.flags) == ("02.30" in name)


def test_heat_maps_use_the_same_color_scale():
    def render_color(people_per_percent, cells, peak=0):
        density = np.full((cells, cells), people_per_percent * 100 / cells**2, np.float32)
        density[0, 0] += peak
        return render_overlay(np.zeros((480, 480, 3), np.uint8), density, {}, "").getpixel((300, 200))

    assert (
        render_color(0, 120)
        == (0, 0, 0)
        != render_color(10, 120)
        == render_color(10, 900)
        == render_color(10, 120, 500)
        != render_color(20, 120)
    )


def test_cli_and_notebook_render_the_same_heat_map(headcount, tmp_path, photo, counter):
    jpeg, zones = encode_image(photo, "JPEG"), write_file(tmp_path / "z.json", json.dumps({"cameras": {"in": HALVES}}))
    for name, data in (("a/1.jpg", jpeg), ("b/1.jpg", jpeg), ("c.tar", build_tar([("../../../1.jpg", jpeg)]))):
        write_file(tmp_path / "in" / name, data)
    flags = ("--pictures", tmp_path / "out", "--show-faces", "--zones", zones)
    assert headcount("count", tmp_path / "in", *flags).status == 0
    assert len(list(tmp_path.rglob("*.heat.jpg"))) == len(list((tmp_path / "out").rglob("*.jpg"))) == 3
    assert len(headcount("count", tmp_path, "--json").lines) == 3
    for source in (jpeg, tmp_path / "in/a/1.jpg", np.asarray(Image.open(io.BytesIO(jpeg)))):
        notebook_jpeg = counter.count(source, camera=Camera(**HALVES))._repr_jpeg_()
        assert notebook_jpeg == (tmp_path / "out/in/a/1.jpg.heat.jpg").read_bytes()


def test_legend_fits_in_a_panorama():
    overlay = np.asarray(
        render_overlay(np.full((768, 12288, 3), 200, np.uint8), np.zeros((192, 3072), np.float32), {}, "7")
    )
    assert (overlay[0] == 200).all()


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        (None, {}, "None {}"),
        ("Süd", {"match": "s_*", "zones": {}, "ignore_xy": []}, "'Süd' {}"),
        (
            "north",
            {
                "ground": {"camera_height_m": 6, "metres_xy": SQUARE, "image_xy": SQUARE},
                "ignore_xy": [[[0, 0], [2, 1e-5], [0, 2]]],
                "zones": {
                    "é": {"area_m2": 12.5, "polygon_xy": [[0, 0], [9, 0], [9, 9]]},
                    "a": {"polygon_xy": [[0, 0], [9, 9], [1e-7, 9]]},
                },
                "frame_wh": [320, 240],
                "time_pattern": "%Y%m%d%H",
                "timezone": "europe/berlin",
            },
            """'north' {"timezone":"Europe/Berlin","time_pattern":"%Y%m%d%H","frame_wh":[320,240],"""
            '"zones":{"é":{"polygon_xy":[[0.0,0.0],[9.0,0.0],[9.0,9.0]],"area_m2":12.5},'
            '"a":{"polygon_xy":[[0.0,0.0],[9.0,9.0],[1e-7,9.0]]}},'
            '"ignore_xy":[[[0.0,0.0],[2.0,0.00001],[0.0,2.0]]],'
            '"ground":{"image_xy":[[0.0,0.0],[10.0,0.0],[10.0,10.0],[0.0,10.0]],'
            '"metres_xy":[[0.0,0.0],[10.0,0.0],[10.0,10.0],[0.0,10.0]],"camera_height_m":6.0}}',
        ),
    ],
)
def test_fingerprint_matches_the_one_in_stored_tables(name, settings, expected):
    assert Camera(name, **settings).fingerprint == expected

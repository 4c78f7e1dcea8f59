"""The server's half of the cameras editor."""

import copy
import json
import random

import pytest
import requests

from headcount import load_cameras
from headcount.errors import SettingsError
from headcount.serving.cameras_document import format_document, parse_document
from support.factories import write_file

TRIANGLE = [[0, 0], [90, 0], [0, 90]]
TABLES = """# The station.
Timezone = "europe/berlin"

[cameras.north]
Frame-WH = [320, 240]  # Half of the sensor.
stream_url = "rtsp://viewer:${PASSWORD}@camera.example/stream"

# Above the stairs.
[cameras.south]
frame_wh = [320, 240]

[cameras.north.zones.2]
polygon_xy = [[0, 0], [90.5, 0], [0, 90]]  # By the door.

[cameras.north.zones.1]
Polygon_XY = [[0, 0], [90, 0], [0, 90]]
"""
LAYOUTS = {
    "tables.toml": TABLES,
    "crlf.toml": TABLES.replace("\n", "\r\n"),
    "inline.toml": "# The station.\ncameras = {north = {frame_wh = [320, 240], zones = {a = {polygon_xy = "
    f"{TRIANGLE}}}}}}}, south = {{frame_wh = [320, 240]}}}}\n",
    "dotted.toml": "# The station.\ncameras.north.frame_wh = [320, 240]\ncameras.south.frame_wh = [320, 240]\n"
    f"cameras.north.zones.a.polygon_xy = {TRIANGLE}\n",
    "file.json": json.dumps(parse_document(TABLES.encode(), "a.toml")),
}


@pytest.mark.parametrize("file_name", [name for name in LAYOUTS if name.endswith(".toml")])
def test_an_unchanged_file_is_saved_byte_for_byte(file_name):
    text = LAYOUTS[file_name]
    assert format_document(parse_document(text.encode(), file_name), file_name, text) == text


def test_an_edit_keeps_comments_spellings_and_other_cameras():
    document = parse_document(TABLES.encode(), "a.toml")
    document["cameras"]["north"]["zones"]["1"]["polygon_xy"][1] = [80, 0]
    assert format_document(document, "a.toml", TABLES) == TABLES.replace("[90, 0]", "[80, 0]")


def test_a_heading_comment_is_deleted_only_with_its_own_table():
    sections = ["# The station.\n\n", *(f"# About {name}.\n[cameras.{name}]\n\n" for name in "abc")]
    text = format_document({"cameras": {"a": {}, "c": {}}}, "a.toml", "".join(sections))
    assert text == "".join([*sections[:2], sections[3]])


def test_a_renamed_camera_keeps_its_comments():
    document = parse_document(TABLES.encode(), "a.toml")
    document["cameras"]["east gate"] = document["cameras"].pop("north")
    text = format_document(document, "a.toml", TABLES, {("cameras", "east gate"): "north"})
    assert sorted(text.replace('"east gate"', "north").split()) == sorted(TABLES.split())


@pytest.mark.parametrize("file_name", ["tables.toml", "file.json"])
def test_zones_that_javascript_reorders_keep_their_fingerprint(file_name, tmp_path):
    source_text = LAYOUTS[file_name]
    document = json.loads(json.dumps(parse_document(source_text.encode(), file_name), sort_keys=True))
    texts = (source_text, format_document(document, file_name, source_text))
    before, after = (load_cameras(write_file(tmp_path / file_name, text.encode()))["north"] for text in texts)
    assert after.fingerprint == before.fingerprint


@pytest.mark.parametrize("file_name", LAYOUTS)
def test_random_edits_are_saved_exactly(file_name):
    source_text, generator = LAYOUTS[file_name], random.Random(0)
    original = parse_document(source_text.encode(), file_name)
    for _ in range(15):
        document, source_names = copy.deepcopy(original), {}
        cameras, document["cameras"] = document["cameras"], {}
        for name, old_name in zip(generator.sample(["north", "south", 'é."x"'], 3), [*cameras, None], strict=True):
            if generator.random() < 0.2:
                continue
            camera = document["cameras"][name] = cameras.get(old_name, {"frame_wh": [320, 240]})
            source_names |= {("cameras", name): old_name} if old_name not in (None, name) else {}
            if generator.random() < 0.5:
                camera.setdefault("zones", {})[generator.choice("a12")] = {"polygon_xy": TRIANGLE, "area_m2": 2.5}
            if generator.random() < 0.5:
                camera |= {"ignore_xy": [[[200, 0], [300, 0], [300, 90]]], "lines": {"a": {"line_xy": TRIANGLE[:2]}}}
        text = format_document(document, file_name, source_text, source_names)
        assert parse_document(text.encode(), file_name) == document


@pytest.mark.parametrize(
    "document",
    [
        {"cameras": {"Mall": {}, "mall": {}}},
        {"cameras": {"a": {"frame_wh": [99, 99], "zones": {"z": {"polygon_xy": [[0, 0], [9, 9], [9, 0], [0, 9]]}}}}},
        {"cameras": {"a": {"zones": {"z": {"polygon_xy": TRIANGLE}}}}},
        {"groups": {"all": {"members": ["missing"]}}},
        {"timezone": "Berlin"},
    ],
)
def test_the_editor_reports_the_error_of_the_command_line(url, document, tmp_path):
    path = write_file(tmp_path / "zones.json", json.dumps(document).encode())
    with pytest.raises(SettingsError) as raised:
        load_cameras(path)
    for operation in ("validate", "format"):
        response = requests.post(f"{url}/editor/{operation}", json={"file_name": str(path), "document": document})
        assert (response.status_code, response.json()["error"]) == (400, str(raised.value))


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"[", 400),
        (b'{"file_name": "a.toml", "source_text": "a = "}', 400),
        (b'{"file_name": "a.json", "source_text": "{\\"timezone\\": \\"\\\\ud800\\"}"}', 400),
        (bytes(4_000_001), 413),
    ],
    ids=["json", "toml", "surrogate", "size"],
)
def test_an_invalid_editor_request_is_rejected(url, body, status):
    assert requests.post(f"{url}/editor/parse", body).status_code == status


@pytest.mark.parametrize("source_text", ["", '[cameras.a]\nmatch = "x"\n'])
def test_a_document_without_keys_is_saved_as_a_loadable_file(source_text):
    assert format_document({}, "cameras.toml", source_text) == "[cameras]\n"

"""Editing a cameras file on the web page, in a real browser."""

import re
import tomllib

import numpy as np
from playwright.sync_api import expect

from support.browsers import PHONE, drag_by_touch
from support.factories import encode_image
from support.web_page import (
    LEFT_HALF,
    SITE,
    add_corners,
    answer_dialog,
    assert_no_horizontal_overflow,
    commit_text,
    download_text,
    finish_shape,
    load_saved_cameras,
    open_editor,
    open_site,
    set_file,
    to_viewport,
)


def test_a_new_camera_is_blank_and_changes_no_other(url, jpeg, photo, open_page):
    page = open_page(url)
    open_site(page)
    set_file(page, "#camera-photo", "east.jpg", jpeg)
    expect(page.locator("#frame")).to_be_visible()
    assert download_text(page) == SITE

    page.locator("#add-camera").click()
    expect(page.locator("#canvas")).to_be_hidden()
    commit_text(page.locator("#camera"), "__proto__")
    set_file(page, "#camera-photo", "portrait.jpg", encode_image(photo.resize((200, 300)), "JPEG"))
    expect(page.locator("#frame")).to_have_js_property("naturalHeight", 300)
    add_corners(page, [(100, 300), (100, 0)], frame_wh=(200, 300))
    page.locator("#camera-list").select_option(label="west")  # Refused, because it would discard the two corners.
    expect(page.locator("#editor-error")).to_contain_text("Finish the shape")
    assert page.locator("#camera-list option:checked").inner_text() == "__proto__"
    finish_shape(page, "door", "#finish-line")
    arrow, line = (page.locator(f"#shapes .line {tag}").bounding_box() for tag in (".direction", "polygon"))
    assert arrow["x"] > line["x"]  # Walking up the image, "in" is to the right.
    page.locator(".reverse").click()

    page.locator("#camera-list").select_option(label="east")
    expect(page.locator("#frame")).to_have_js_property("naturalHeight", 240)
    text, expected = download_text(page), tomllib.loads(SITE)
    expected["cameras"]["__proto__"] = {"frame_wh": [200, 300], "lines": {"door": {"line_xy": [[100, 0], [100, 300]]}}}
    assert tomllib.loads(text) == expected
    assert set(SITE.splitlines()) <= set(text.splitlines())

    set_file(page, "#camera-photo", "portrait.jpg", encode_image(photo.resize((200, 300)), "JPEG"))
    expect(page.locator("#hint")).to_contain_text("is 200×300, but this camera's frame is 640×480")
    page.locator("#camera-list").select_option(label="west")
    page.locator(".delete").click()  # Without coordinates, a camera takes the size of a new photo.
    set_file(page, "#camera-photo", "portrait.jpg", encode_image(photo.resize((200, 300)), "JPEG"))
    expect(page.locator("#camera-details")).to_contain_text("200×300")


def test_renames_and_deletions_update_groups_and_alerts(url, open_page):
    page = open_page(url)
    open_site(page)
    commit_text(page.locator(".shape-name"), "line")
    commit_text(page.locator("#camera"), "entry")
    renamed = SITE.replace("east", "entry").replace("queue", "line")
    assert download_text(page).split() == renamed.split()

    messages = answer_dialog(page, accept=False)
    page.locator("#delete-camera").click()
    assert messages[0].splitlines()[:3] == [
        'The group "central" loses "entry/line".',
        'The alert "full" is deleted.',
        'The alert "any" no longer applies to "entry".',
    ]
    assert tomllib.loads(download_text(page)) == tomllib.loads(renamed)
    answer_dialog(page, accept=True)
    page.locator("#delete-camera").click()
    page.locator(".delete").click()
    document = tomllib.loads(download_text(page))
    assert (document["cameras"], document["groups"], list(document["alerts"])) == (
        {"west": {"frame_wh": [320, 240]}},
        {"central": {"members": ["west"]}},
        ["any"],
    )
    for _ in range(4):
        page.locator("#undo-change").click()
    assert download_text(page) == SITE


def test_an_invalid_file_is_reported_and_not_saved(url, jpeg, open_page, tmp_path):
    page, downloads = open_page(url), []
    page.on("download", lambda download: downloads.append(download))
    error = page.locator("#editor-error")
    open_editor(page, jpeg)
    commit_text(page.locator("#camera"), "Mall")
    commit_text(page.locator("#corners"), "0,0 90,90 90,0 0,90")
    finish_shape(page, "queue")
    expect(error).to_contain_text("self-intersecting")
    page.locator("#save-zones").click()
    expect(error).to_contain_text(re.compile("Not saved.*self-intersecting"))
    commit_text(page.locator(".points"), "0,0 90,0 90,90 0,90")
    expect(error).to_be_hidden()
    page.locator("#add-camera").click()
    for name, expected_message in (("Mall", "already a camera"), ("", "Name the camera"), ("mall", "letter case")):
        commit_text(page.locator("#camera"), name)
        expect(error).to_contain_text(expected_message)
    page.locator("#save-zones").click()
    expect(error).to_contain_text("Not saved")
    assert downloads == []

    page.locator("#delete-camera").click()
    for content, expected_message in ((b"[cameras.a]\nzone = 1", "did you mean 'zones'"), (b"\xff", "UTF-8")):
        set_file(page, "#open", "site.toml", content)
        expect(error).to_contain_text(expected_message)
    with page.expect_event("dialog"):
        messages = answer_dialog(page, accept=False)
        set_file(page, "#open", "site.toml", SITE.encode())
    assert list(load_saved_cameras(page, tmp_path)) == ["Mall"]
    assert "Discard" in messages[0]


def test_a_reload_warns_and_keeps_the_cameras(url, jpeg, open_page, tmp_path):
    page = open_page(url)
    open_editor(page, jpeg)
    add_corners(page, LEFT_HALF)
    finish_shape(page, "queue")
    messages = answer_dialog(page, accept=True)
    page.reload()
    assert messages == ["beforeunload"]
    assert page.locator("header a").get_attribute("target") == "_blank"
    page.locator("#edit-cameras").click()
    expect(page.locator("#unsaved")).to_be_visible()
    assert list(load_saved_cameras(page, tmp_path)["camera1"].settings.zones) == ["queue"]


def test_zones_are_drawn_and_dragged_by_touch(url, jpeg, counter, open_page, tmp_path):
    page = open_page(url, **PHONE)
    set_file(page, "#files", "a.jpg", jpeg)
    page.locator(".draw").tap()
    add_corners(page, [(0, 0), (160, 40), (160, 240)], touch=True)
    finish_shape(page, "left")
    add_corners(page, [(168, 48), (320, 0), (150, 235)], touch=True)  # It starts and ends near corners of "left".
    finish_shape(page, "right")
    drag_by_touch(page, to_viewport(page, (170, 50)), to_viewport(page, (210, 90)))
    assert_no_horizontal_overflow(page)
    camera = load_saved_cameras(page, tmp_path)["camera1"]
    left, right = (zone.polygon_xy for zone in camera.settings.zones.values())
    np.testing.assert_allclose(left, [(0, 0), (200, 80), (160, 240)], atol=1)
    assert right == (left[1], (320, 0), left[2])
    page.locator("#done").tap()
    zones = counter.count(jpeg, camera=camera).zones
    expect(page.locator(".zones li")).to_have_text([f"{name}: {zone.count:.0f}" for name, zone in zones.items()])
    assert_no_horizontal_overflow(page)

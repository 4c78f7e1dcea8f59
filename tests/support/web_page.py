"""Actions on the server's web page, for the browser tests."""

import numpy as np
from playwright.sync_api import expect

from headcount import load_cameras
from support.factories import write_file

LEFT_HALF = [(0, 0), (160, 0), (160, 240), (0, 240)]
SITE = """# The station.
timezone = "Europe/Berlin"
webhook_url = "https://example.org/${HOOK}"

[cameras.east]
match = "cam07_*"
stream_url = "rtsp://viewer:${PASSWORD}@camera.example/stream"
frame_wh = [640, 480]  # Half of the sensor.

[cameras.east.ground]
image_xy = [[105, 410], [560, 395], [430, 160], [200, 165]]
metres_xy = [[0, 0], [6, 0], [6, 10], [0, 10]]
camera_height_m = 6

[cameras.east.zones.queue]
polygon_xy = [[0, 200], [320, 200], [320, 480], [0, 480]]

[cameras.west]
frame_wh = [320, 240]

[cameras.west.zones.hall]
polygon_xy = [[20, 20], [160, 20], [160, 200]]

[groups.central]
members = ["east/queue", "west"]

[alerts.full]
camera = "east"
zone = "queue"
threshold = 80

[alerts.any]
camera = "[ew]*"
threshold = 200
"""


def set_file(page, selector, name, content):
    page.locator(selector).set_input_files({"name": name, "mimeType": "", "buffer": content})


def open_editor(page, jpeg):
    set_file(page, "#files", "a.jpg", jpeg)
    page.locator(".draw").click()


def open_site(page):
    page.locator("#edit-cameras").click()
    set_file(page, "#open", "site.toml", SITE.encode())
    expect(page.locator("#camera")).to_have_value("east")


def to_viewport(page, point_xy, frame_wh=(320, 240)):
    """Convert a point of the frame to the viewport, at least one pixel inside the editor's canvas."""
    page.locator("#canvas").scroll_into_view_if_needed()
    box = page.locator("#canvas").bounding_box()
    size = np.array([box["width"], box["height"]])
    return np.add((box["x"], box["y"]), np.clip(np.divide(point_xy, frame_wh) * size, 1, size - 1)).tolist()


def add_corners(page, points_xy, *, touch=False, frame_wh=(320, 240)):
    for point_xy in points_xy:
        (page.touchscreen.tap if touch else page.mouse.click)(*to_viewport(page, point_xy, frame_wh))


def finish_shape(page, name, button="#finish"):
    page.locator("#zone").fill(name)
    page.locator(button).click()


def commit_text(locator, text):
    locator.fill(text)
    locator.press("Enter")


def download_text(page, button="#save-zones"):
    with page.expect_download() as download:
        page.locator(button).click()
    return download.value.path().read_text("utf-8-sig")


def load_saved_cameras(page, tmp_path):
    return load_cameras(write_file(tmp_path / "zones.json", download_text(page).encode()))


def answer_dialog(page, *, accept):
    """Answer the next dialog, and return a list that receives its message, or its type if it has none."""
    messages = []

    def handle_dialog(dialog):
        messages.append(dialog.message or dialog.type)
        dialog.accept() if accept else dialog.dismiss()

    page.once("dialog", handle_dialog)
    return messages


def assert_no_horizontal_overflow(page):
    script = "[document.documentElement, editor].map((element) => element.scrollWidth - element.clientWidth)"
    assert page.evaluate(script) == [0, 0]

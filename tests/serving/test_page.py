"""Counting photos on the web page, in real browsers."""

import csv
import io
import json
import re

import numpy as np
import pillow_heif
import pytest
from playwright.sync_api import expect

from headcount import Counter, load_cameras
from support.factories import write_file
from support.http_server import TOKEN
from support.processes import wait_until
from support.web_page import (
    LEFT_HALF,
    add_corners,
    assert_no_horizontal_overflow,
    commit_text,
    download_text,
    finish_shape,
    load_saved_cameras,
    set_file,
    to_viewport,
)


def test_sign_in_count_and_download(authenticated_url, jpeg, counter, open_page):
    name, requested_urls = '=1+1 <img src=x onerror=alert(1)> "a".jpg', []
    page = open_page("about:blank", viewport={"width": 375, "height": 700})
    page.on("request", lambda request: requested_urls.append(request.url))
    page.on("filechooser", lambda _: None)  # Register early: a key press could precede Playwright's own listener.
    page.goto(authenticated_url)
    expect(page.locator("#token")).to_be_focused()
    for token, expected_message in (("пароль", "only ASCII"), ("wrong", "rejected")):
        commit_text(page.locator("#token"), token)
        expect(page.locator("#login-error")).to_contain_text(expected_message)
    page.keyboard.type(f"{TOKEN}\n")
    expect(page.locator("#model")).to_be_visible()
    with page.expect_file_chooser() as chooser:
        page.keyboard.press("Space")
    chooser.value.set_files([{"name": name, "mimeType": "image/jpeg", "buffer": jpeg}])
    result = counter.count(jpeg)
    expect(page.locator(".count")).to_have_text(f"{result.count:.0f} people")
    expect(page.locator(".interval")).to_contain_text("{:.0f}–{:.0f}".format(*result.interval))
    expect(page.locator(".name")).to_have_text(name)
    assert page.locator(".name *").count() == 0
    assert_no_horizontal_overflow(page)

    page.locator("#opacity").press("Home")
    expect(page.locator(".heatmap")).to_have_css("opacity", "0")
    page.evaluate(
        """() => {
          const data = new DataTransfer();
          data.items.add(new File(["<html>"], "bad.jpg"));
          document.dispatchEvent(new DragEvent("drop", { dataTransfer: data }));
          document.dispatchEvent(new ClipboardEvent("paste", { clipboardData: data }));
        }"""
    )
    expect(page.locator(".failed .message")).to_contain_text(["Not an image"] * 2)
    first, *_, last = csv.DictReader(download_text(page, "#csv").splitlines())
    assert (first["uri"], float(first["count"])) == (f"'{name}", pytest.approx(result.count, abs=0.05))
    assert (last["count"], "not an image" in last["error"]) == ("", True)
    assert [url for url in requested_urls if not url.startswith((authenticated_url, "blob:", "data:"))] == []


def test_the_multipart_form_in_the_docs_counts(authenticated_url, url, jpeg, open_page):
    page, requested_urls = open_page("about:blank", http_credentials={"username": "", "password": TOKEN}), []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.goto(f"{authenticated_url}/docs")
    expect(page.locator(".opblock")).to_have_count(5)
    assert [url for url in requested_urls if not url.startswith((authenticated_url, "blob:", "data:"))] == []
    page.goto(f"{url}/docs")
    page.locator(".opblock-post .opblock-summary").click()
    page.locator(".try-out__btn").click()
    page.locator(".body-param-content-type select").select_option("multipart/form-data")
    set_file(page, "tr[data-property-name=image] input[type=file]", "a.jpg", jpeg)
    with page.expect_response(re.compile("/count")) as response:
        page.locator(".execute").click()
    assert (response.value.status, response.value.json()["uri"]) == (200, "a.jpg")


def test_a_failed_card_has_a_readable_message_and_a_retry(url, jpeg, open_page):
    page = open_page(url)
    page.route("**/count?*", lambda route: route.abort(), times=1)
    set_file(page, "#files", "a.jpg", jpeg)
    expect(page.locator(".message")).to_contain_text("cannot be reached")
    page.locator(".retry").click()
    expect(page.locator(".count")).to_contain_text("people")
    expect(page.locator(".retry")).to_be_hidden()
    page.locator(".remove").click()
    set_file(page, "#files", "a.jpg", b"%PDF-1.4\n")
    expect(page.locator(".message")).to_have_text(re.compile(r"Not an image but a PDF[\w ]*\."))


def test_a_heic_photo_shows_under_its_heat_map(url, photo, open_page):
    page, stream = open_page(url), io.BytesIO()
    pillow_heif.from_pillow(photo).save(stream)
    set_file(page, "#files", "a.heic", stream.getvalue())
    expect(page.locator(".photo")).to_have_js_property("naturalWidth", 320)
    assert page.locator(".photo").bounding_box() == page.locator(".heatmap").bounding_box()


def test_cards_follow_the_zones_the_camera_and_the_model(url, jpeg, counter, open_page, tmp_path):
    page, name = open_page(url), '<b>"queue"'
    set_file(page, "#files", "b.jpg", jpeg)
    expect(page.locator(".method")).to_contain_text("whole image")
    page.locator(".draw").click()
    add_corners(page, LEFT_HALF)
    page.locator("#area").fill("20")
    finish_shape(page, name)
    add_corners(page, [(20, 20), (120, 20), (20, 120)])
    page.locator("#mask").click()
    commit_text(page.locator("#camera"), "hall")
    camera = load_saved_cameras(page, tmp_path)["hall"]
    np.testing.assert_allclose(camera.settings.zones[name].polygon_xy, LEFT_HALF, atol=1)
    page.locator("#done").click()
    set_file(page, "#files", "a.jpg", jpeg)

    def expect_cards(counter, camera):
        result = counter.count(jpeg, camera=camera)
        zone = result.zones[name]
        expect(page.locator(".count")).to_have_text([f"{result.count:.0f} people"] * 2)
        expect(page.locator(".zones li")).to_have_text([f"{name}: {zone.count:.0f} ({zone.per_m2:.2f}/m²)"] * 2)
        method = f"Model {counter.model.name} · camera hall · 1 area ignored"
        expect(page.locator(".method")).to_have_text([method] * 2)
        expect(page.locator(".card .ignore polygon")).to_have_count(2)

    expect_cards(counter, camera)
    page.locator("#edit-cameras").click()
    page.mouse.move(*to_viewport(page, (160, 240)))
    page.mouse.down()
    page.mouse.move(*to_viewport(page, (300, 240)), steps=3)
    page.mouse.up()
    camera = load_saved_cameras(page, tmp_path)["hall"]
    np.testing.assert_allclose(camera.settings.zones[name].polygon_xy[2], (300, 240), atol=1)
    page.locator("#done").click()
    expect_cards(counter, camera)
    page.locator("#model").select_option("mcnn-a")
    expect_cards(Counter("mcnn-a"), camera)

    page.locator("#model").select_option("")
    page.locator("#common-camera").select_option(label="gate (server)")
    expect(page.locator(".method")).to_have_text(["Model mcnn-a · camera gate · 1 area ignored"] * 2)
    page.locator(".camera").first.select_option("")
    expect(page.locator(".method").first).to_have_text(f"Model {counter.model.name} · whole image")
    assert [row["camera"] for row in json.loads(download_text(page, "#json"))] == ["gate", None]


def test_cameras_whose_model_directories_share_a_name_do_not_share_a_model(url, open_page):
    script = """async ([modelNames, serverModels]) => {
        const { findLoadedModelName } = await import("/static/selectors.js");
        const buildCamera = (name, model) => ({ name, sourceName: name, otherKeys: { model } });
        const cameras = ["north", "south"].map((name) => buildCamera(name, `${name}/model/`));
        const serverCameras = Object.entries(serverModels).map((entry) => buildCamera(...entry));
        const models = modelNames.map((name) => ({ name }));
        const findName = (camera, file) => findLoadedModelName({ models, serverCameras, file }, camera) ?? null;
        return [...cameras.map((camera) => findName(camera, { cameras })), findName(cameras[0], { cameras: [] })];
    }"""
    page, server_models = open_page(url), {"north": "model", "south": "model-0123abcd"}
    assert page.evaluate(script, [list(server_models.values()), server_models]) == ["model", "model-0123abcd", "model"]
    assert page.evaluate(script, [["model"], {}]) == [None, None, "model"]


def test_the_main_flow_in_firefox(authenticated_url, jpeg, counter, firefox, tmp_path):
    from selenium.webdriver import ActionChains, Keys

    def find_element(selector):
        return firefox.find_element("css selector", selector)

    def move_pointer(x, y):
        size = find_element("#canvas").size
        offsets = round((x / 320 - 0.5) * size["width"]), round((y / 240 - 0.5) * size["height"])
        return ActionChains(firefox, duration=0).move_to_element_with_offset(find_element("#canvas"), *offsets)

    firefox.get(authenticated_url)
    find_element("#login[open] #token").send_keys(TOKEN, Keys.ENTER)
    find_element("#files").send_keys(str(write_file(tmp_path / "a.jpg", jpeg)))
    find_element(".draw:not([hidden])").click()
    assert find_element(".count").get_property("textContent") == f"{counter.count(jpeg).count:.0f} people"
    source_text = "# The station.\n[cameras.hall]\n"
    find_element("#open").send_keys(str(write_file(tmp_path / "site.toml", source_text.encode())))
    wait_until(lambda: find_element("#camera").get_property("value") == "hall", 60)
    for point_xy in ((20, 20), (160, 20), (160, 200)):
        move_pointer(*point_xy).click().perform()
    find_element("#zone").send_keys("queue")
    find_element("#finish").click()
    move_pointer(160, 200).click_and_hold().perform()
    move_pointer(100, 220).release().perform()
    find_element("#save-zones").click()
    path = tmp_path / "downloads/site.toml"
    wait_until(lambda: path.exists() and path.read_text().startswith(source_text), 60)
    camera = load_cameras(path)["hall"]
    np.testing.assert_allclose(camera.settings.zones["queue"].polygon_xy, [(20, 20), (160, 20), (100, 220)], atol=2)
    find_element("#done").click()
    assert find_element(".zones li").text == f"queue: {counter.count(jpeg, camera=camera).zones['queue'].count:.0f}"

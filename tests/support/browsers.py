"""Browser fixtures. Each skips its tests if the browser is not installed, and neither browser can resolve a host name.

Playwright drives Chromium. Selenium drives Firefox, because Playwright needs commands that its releases lack.
"""

import shutil

import pytest

DESKTOP = {"viewport": {"width": 1280, "height": 800}}
PHONE = {"viewport": {"width": 390, "height": 844}, "has_touch": True, "is_mobile": True}
TIMEOUT_SECONDS = 60


def find_program(*names):
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip(f"needs {names[0]}")
    return path


@pytest.fixture(scope="module")  # Not "session": while Playwright runs, asyncio.run fails on the main thread.
def browser():
    from playwright.sync_api import expect, sync_playwright

    chromium = find_program("chromium")
    expect.set_options(timeout=TIMEOUT_SECONDS * 1000)
    with sync_playwright() as playwright:
        offline_arguments = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        yield playwright.chromium.launch(executable_path=chromium, args=offline_arguments)


@pytest.fixture
def open_page(browser):
    """Return `open_page(url, **context_options)`. The test fails if one of its pages has an uncaught exception."""
    contexts, page_errors = [], []

    def open_url(url, **context_options):
        contexts.append(browser.new_context(**DESKTOP | context_options))
        contexts[-1].set_default_timeout(TIMEOUT_SECONDS * 1000)
        page = contexts[-1].new_page()
        page.on("pageerror", lambda error: page_errors.append(error))
        page.goto(url)
        return page

    yield open_url
    for context in contexts:
        context.close()
    assert page_errors == []


@pytest.fixture
def firefox(tmp_path):
    """A Selenium driver. `find_element` waits for its element, and downloads go to `tmp_path / "downloads"`."""
    from selenium import webdriver

    options = webdriver.FirefoxOptions()
    options.binary_location = find_program("firefox-esr", "firefox")
    options.add_argument("-headless")
    options.set_preference("network.dns.disabled", True)
    options.set_preference("browser.download.folderList", 2)  # Selects browser.download.dir.
    options.set_preference("browser.download.dir", str(tmp_path / "downloads"))
    with webdriver.Firefox(options, webdriver.FirefoxService(find_program("geckodriver"))) as driver:
        driver.implicitly_wait(TIMEOUT_SECONDS)
        driver.set_window_size(1280, 900)
        yield driver


def drag_by_touch(page, start_xy, end_xy, step_count=4):
    """Drag one finger between two viewport points in Chromium. Playwright's own touchscreen only taps."""
    session = page.context.new_cdp_session(page)
    for step in range(step_count + 1):
        x, y = (start + (end - start) * step / step_count for start, end in zip(start_xy, end_xy, strict=True))
        event_type = "touchMove" if step else "touchStart"
        session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": [{"x": x, "y": y}]})
    page.wait_for_timeout(200)  # A release in motion starts a fling, and Chromium discards the tap that follows one.
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    session.detach()

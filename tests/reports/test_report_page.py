"""The HTML report in a browser: on a desktop, on a phone and in print."""

import base64
import re
from datetime import UTC, datetime

import pypdfium2
import pytest
from playwright.sync_api import expect

from headcount import write_report
from headcount.reports import sections
from headcount.tables.crossing_table import append_crossing_rows
from support.browsers import PHONE
from support.occupancy import build_crossing_rows, build_frame, write_counts

ZONE = '</script><img src=x onerror="alert(1)">'
START_TIME = datetime(2025, 10, 23, 22, 0, 7, tzinfo=UTC)  # Friday in Berlin, where DST ends on Sunday.
SURGE_TEXT = "761 people at 2025-10-26 02:10:07 CET"
SURGE_STEP, STEP_COUNT = 307, 438
# The opacity of the canvas at a fraction of the plot's width, near its top, in the most transparent of five rows.
READ_OPACITY = """(chart, fraction) => {
  const canvas = chart.querySelector("canvas"), plot = chart.querySelector(".u-over");
  const scale = canvas.width / canvas.clientWidth;
  const [x, y] = [plot.offsetLeft + fraction * plot.offsetWidth, plot.offsetTop + 30].map((value) => value * scale);
  return Math.min(...canvas.getContext("2d").getImageData(x, y, 5, 5).data.filter((_, index) => index % 4 === 3));
}"""


@pytest.fixture(scope="module")
def table_uri(tmp_path_factory):
    """Three days of a frame per 10 minutes: many long periods of 21, one frame of 761, a dark night and an outage."""
    rows = []
    for step in (step for step in range(STEP_COUNT) if not 350 <= step < 380):
        count = 761 if step == SURGE_STEP else 21 if step % 9 > 2 else 5
        row = build_frame(10 * step, count, start=START_TIME, timezone="Europe/Berlin", low=count - 1, high=count + 1)
        row |= {"zones": [{"name": ZONE, "count": count / 2, "per_m2": count / 40}]}
        row |= {"count": 0, "flags": ["dark"]} if 144 <= step < 171 else {"flags": ["blurred"] * (step == 3)}
        rows.append(row | ({"model": "tuned", "weights_hash": "w2"} if step >= 400 else {}))
    table = write_counts(tmp_path_factory.mktemp("counts"), rows)
    append_crossing_rows(str(table / "_crossings"), build_crossing_rows())
    return table


@pytest.fixture(scope="module")
def report_url(table_uri, tmp_path_factory):
    write_report(table_uri, path := tmp_path_factory.mktemp("report") / "r.html", thresholds=[20, "2/m2"])
    return path.as_uri()


def read_rows(section, title):
    rows = section.locator("section.table", has_text=title).locator("tbody tr").all_inner_texts()
    return [[cell.strip() for cell in row.split("\t")] for row in rows]


def read_at(section, fraction):
    """Point at `fraction` of a chart's width, and return the readout."""
    plot = section.locator(".u-over")
    plot.hover(position={"x": fraction * plot.bounding_box()["width"], "y": 50})
    return section.locator("output").inner_text()


def test_the_surge_comes_first_and_every_period_is_reachable(open_page, report_url):
    page = open_page(report_url)
    section = page.locator("#series-1")
    expect(page.locator("#peak strong")).to_have_text("761")
    expect(page.locator("#peak")).to_be_in_viewport()
    assert "761" in page.locator("#highest-periods tbody tr").first.inner_text()
    assert read_rows(section, "Periods above 20")[0] == [
        "2025-10-26 02:10:07 CET",
        "2025-10-26 02:20:07 CET",
        "10 min",
        "761",
    ]
    section.get_by_role("button", name=re.compile("Show .* more")).click()
    assert len(read_rows(section, "Periods above 20")) == 44
    assert read_rows(section, "By day")[2] == ["Sun 2025-10-26", "22.0", "761", "02:10", "13 h 30 min", "80%"]
    assert read_rows(section, "Peaks")[0][:2] == ["2025-10-26 02:10:07 CET", "761 (760–762)"]
    assert read_rows(section, "Flagged")[0][2:] == ["10 min", "blurred"]
    assert read_rows(section, "Changes") == [["2025-10-26 17:40:07 CET", "the model changed from earlier to tuned"]]
    assert read_rows(page.locator("#series-2"), "Periods above 2/m²")[0][3] == "19.02/m²"
    assert section.locator(".heat-map tr", has_text="Fri").locator("td").first.inner_text() == "13"
    assert read_rows(page.locator("#crossings-1"), "By ")[-1][1:4] == ["1", "4", "0"]


def test_names_stay_text_and_nothing_is_fetched(open_page, report_url):
    page, events = open_page("about:blank"), []
    page.on("request", lambda request: request.url.startswith("data:") or events.append(request.url))
    page.on("dialog", events.append)
    page.goto(report_url)
    expect(page.locator("#series-2 h3")).to_have_text(f"north / {ZONE}")
    assert (events, page.locator("img").count()) == ([report_url], 0)


def test_missing_data_is_shaded_and_named(open_page, report_url):
    page = open_page(report_url)
    assert "no frames: 5 h; dark: 4 h 30 min" in page.locator("#missing").inner_text()
    for section in (page.locator("#series-1"), page.locator("#series-2")):
        chart = section.locator(".chart")
        opacities = [chart.evaluate(READ_OPACITY, step / STEP_COUNT) for step in (100, 157, 365)]
        assert [opacity > 0 for opacity in opacities] == [False, True, True]
        assert "No data (dark) from 2025-10-25 00:00:07 CEST" in read_at(section, 157 / STEP_COUNT)


def test_keyboard_and_mouse_zoom_and_read_each_frames_own_time(open_page, report_url):
    page = open_page(report_url)
    section = page.locator("#series-1")
    chart, readout = section.locator(".chart"), section.locator("output")
    chart.press("p")
    expect(readout).to_have_text(SURGE_TEXT)
    chart.press("ArrowLeft")
    expect(readout).to_have_text("5 people at 2025-10-26 02:00:07 CET")
    for _ in range(6):
        chart.press("+")
    assert "2025-10-26 02:" in read_at(section, 0.99)
    chart.press("0")
    assert "2025-10-26 23:" in read_at(section, 0.995)

    box = section.locator(".u-over").bounding_box()
    page.mouse.move(box["x"] + 0.1 * box["width"], box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.2 * box["width"], box["y"] + 50, steps=3)
    page.mouse.up()
    assert "2025-10-24 14:" in read_at(section, 0.99)
    section.get_by_role("button", name="2025-10-26 02:10:07 CET").first.click()
    expect(readout).to_have_text(SURGE_TEXT)


def test_one_surge_does_not_flatten_the_chart(open_page, report_url):
    page = open_page("about:blank")
    page.add_init_script("""
      const fillText = CanvasRenderingContext2D.prototype.fillText;
      CanvasRenderingContext2D.prototype.fillText = function (text, ...position) {
        (this.canvas.labels ??= []).push(String(text));
        fillText.call(this, text, ...position);
      };""")
    page.goto(report_url)
    canvas = page.locator("#series-1 canvas")
    labels = canvas.evaluate("canvas => canvas.labels.splice(0)")
    assert {"▲ 761", "30", "model changed"} <= set(labels)
    page.locator("#series-1").get_by_label("Full height").check()
    assert "600" in canvas.evaluate("canvas => canvas.labels")


def test_a_short_clip_between_long_gaps_is_visible(open_page, tmp_path):
    rows = [build_frame(1440 * day + second / 60, 9) for day in range(3) for second in range(5)]
    write_report(write_counts(tmp_path / "t", rows), tmp_path / "r.html")
    count_blue_pixels = """canvas => canvas.getContext("2d").getImageData(canvas.width * 0.4, 0, canvas.width * 0.2, 99)
      .data.filter((value, index, data) => index % 4 === 2 && value > data[index - 2] + 99).length"""
    assert open_page((tmp_path / "r.html").as_uri()).locator("canvas").evaluate(count_blue_pixels) >= 9


def test_a_phone_shows_everything_and_taps_and_pinches(open_page, report_url):
    page = open_page(report_url, **PHONE)
    overflowing = """() => [...document.querySelectorAll("body *")].filter((element) =>
      element.getBoundingClientRect().right > 390 || (element.matches("td, th, .card, .scroll-region")
        && element.scrollWidth > element.clientWidth + 1)).map((element) => element.outerHTML.slice(0, 99))"""
    assert (page.evaluate(overflowing), page.evaluate("document.documentElement.scrollWidth")) == ([], 390)
    plot, readout = page.locator("#series-1 .u-over"), page.locator("#series-1 output")
    plot.tap(position={"x": plot.bounding_box()["width"] * SURGE_STEP / STEP_COUNT + 5, "y": 50})
    expect(readout).to_have_text(SURGE_TEXT)

    box, session = plot.bounding_box(), page.context.new_cdp_session(page)
    for event_type, distance in (("touchStart", 15), ("touchMove", 40), ("touchMove", 120), ("touchEnd", None)):
        points = [
            {"x": box["x"] + box["width"] / 2 + sign * distance, "y": box["y"] + 50, "id": sign + 1}
            for sign in ((-1, 1) if distance else ())
        ]
        session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": points})
    plot.tap(position={"x": box["width"] - 3, "y": 50})
    expect(readout).to_contain_text("2025-10-25")


def test_print_has_every_table_and_keeps_each_chart_with_its_title(open_page, report_url):
    page = open_page(report_url)
    page.locator("#series-1 summary").click()
    pages = list(pypdfium2.PdfDocument(page.pdf(format="A4")))
    texts = [" ".join(item.get_textpage().get_text_bounded().split()) for item in pages]
    text = " ".join(texts)
    assert len(re.findall(r"CES?T 1 h 21\b", text)) >= 40
    for expected in ("By day", "Mean by weekday and hour", "CET 10 min 761", "19.02/m²", "Net occupancy Coverage"):
        assert expected in text
    assert "Show " not in text
    # Chromium prints a canvas as vector graphics, so a chart is found by the text of its axis.
    for page_text in texts:
        for after_title in re.split("(?:Occupancy|Crossings) of (?:north|south)", page_text)[1:]:
            assert re.search(r"\d (Oct|Jun)", after_title)
    assert len(re.findall("(?:Occupancy|Crossings) of (?:north|south)", text)) == 4


def test_a_large_report_charts_every_series_and_keeps_the_highest_periods(open_page, tmp_path, monkeypatch):
    monkeypatch.setattr(sections, "_MAX_TOTAL_POINTS", 600 * 2)
    monkeypatch.setattr(sections, "_MAX_TOTAL_PERIODS", 600)
    rows = [
        build_frame(minute + 0.25, count, f"camera-{index:03}")
        | {"zones": [{"name": name, "count": count / 2, "per_m2": None} for name in "ab"]}
        for index in range(200)
        for minute, count in enumerate([30, 0, 0, 40 + index])
    ]
    write_report(write_counts(tmp_path / "t", rows), tmp_path / "r.html", thresholds=[10])
    page = open_page((tmp_path / "r.html").as_uri())
    expect(page.locator("details")).to_have_count(600)
    page.get_by_label("Order").select_option("peak")
    expect(page.locator("#overview tbody tr").first).to_contain_text("camera-199")
    page.get_by_label("Filter").fill("198 / B")
    expect(page.locator("#overview tbody tr:visible")).to_have_count(1)
    page.locator("#overview tbody tr:visible a").click()
    section = page.locator("#series-597")
    section.locator(".chart").press("p")
    expect(section.locator("output")).to_contain_text("Peak of 119 people at 2025-06-02 00:03:15 UTC")
    assert [row[3] for row in read_rows(section, "Periods above 10")] == ["119"]
    expect(section).to_contain_text("1 more")


def test_firefox_draws_reads_and_prints(firefox, report_url):
    firefox.get(report_url)
    firefox.find_element("css selector", "#series-1 canvas")
    firefox.find_element("css selector", "#series-1 .chart").send_keys("p+")
    assert firefox.find_element("css selector", "#series-1 output").text == SURGE_TEXT
    pages = pypdfium2.PdfDocument(base64.b64decode(firefox.print_page()))
    assert "Mean by weekday and hour" in "".join(item.get_textpage().get_text_bounded() for item in pages)
    assert any(list(item.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_IMAGE])) for item in pages)

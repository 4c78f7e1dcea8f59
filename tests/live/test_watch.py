"""`watch` as a whole, with real cameras, brokers and browsers on loopback."""

import base64
import io
import itertools
import json
import os
import re
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlencode

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest
from jinja2 import Template
from PIL import Image
from playwright.sync_api import expect

import headcount as api
from headcount.live import reloader, table_writer, watcher, worker
from support.browsers import PHONE
from support.live_servers import (
    MqttSubscriber,
    RtspCamera,
    ServerProcess,
    draw_frames,
    encode_jpeg,
    encode_video,
    find_free_port,
    send_response,
    start_mosquitto,
)
from support.processes import start_command, wait_until

ROOT = Path(__file__).parents[2]
EMPTY_FRAMES, FULL_FRAMES = draw_frames(2), draw_frames(150)  # mcnn-b counts about 0 and 32.
ZONES = "frame_wh = [160, 120]\nzones.queue = {polygon_xy = [[0, 0], [80, 0], [80, 120], [0, 120]], area_m2 = 10}\n"


@pytest.fixture(autouse=True)
def shorten_intervals(monkeypatch):
    monkeypatch.setattr(reloader, "_POLL_SECONDS", 0.1)
    monkeypatch.setattr(table_writer, "COMMIT_INTERVAL_SECONDS", 0.5)


def fetch_url(url, token=None, **headers):
    headers |= {"Authorization": f"Bearer {token}"} if token else {}
    try:
        with urllib.request.urlopen(urllib.request.Request(url, headers=headers)) as response:
            return response.status, response.read().decode()
    except HTTPError as error:
        with error:
            return error.code, ""


class Watch:
    def __init__(self, directory, token):
        self.path, self.table, self.token = directory / "cameras.toml", directory / "counts", token
        self.url, self.events, self.summary = None, [], None

    def get_status(self):
        return json.loads(fetch_url(f"{self.url}/status", self.token)[1])

    def get_states(self):
        return {name: camera["state"] for name, camera in self.get_status()["cameras"].items()}


@contextmanager
def run_watch(directory, cameras_text, token=None, **options):
    watch, stop_event = Watch(directory, token), threading.Event()
    watch.path.write_text(cameras_text)
    options = {"every": 0.3, "model": "mcnn-b", "port": 0, "token": token, "stop_event": stop_event} | options
    options |= {"on_start": lambda url: setattr(watch, "url", url), "on_event": watch.events.append}
    with ThreadPoolExecutor() as executor:
        future = executor.submit(api.watch_cameras, watch.path, watch.table, **options)
        try:
            wait_until(lambda: watch.url or (future.done() and future.result()))
            yield watch
        finally:
            stop_event.set()
    watch.summary = future.result()


def add_camera(server, name, frames):
    """Return the table of a snapshot camera that cycles through `frames`, a list that the test may change."""
    indices = itertools.count()
    url = server.add_snapshot(f"/{len(server.routes)}.jpg", lambda: frames[next(indices) % len(frames)])
    return f'[cameras.{json.dumps(name)}]\nstream_url = "{url}"\n'


def read_stored_uris(directory):
    """Return the URI of every stored row, as a reader that knows nothing of superseded rows sees them."""
    return [uri for path in directory.glob("*.parquet") for uri in pq.read_table(path)["uri"].to_pylist()]


def test_killing_each_part_loses_no_alert_and_no_row(rtsp_server, http_server, tmp_path, monkeypatch):
    monkeypatch.setenv("PASSWORD", "s3cr@t#1")
    address, table, port = f"127.0.0.1:{rtsp_server.port}/hall", tmp_path / "counts", find_free_port()
    empty_video, full_video = encode_video(EMPTY_FRAMES), encode_video(FULL_FRAMES)
    arguments = ["watch", tmp_path / "cameras.toml", "--out", table, "--every=0.3", "--model=mcnn-b", f"--port={port}"]
    with ExitStack() as stack:
        broker = stack.enter_context(closing(start_mosquitto(tmp_path)))
        subscriber = stack.enter_context(closing(MqttSubscriber(broker.port)))
        camera = stack.enter_context(closing(RtspCamera(f"rtsp://{address}", empty_video)))
        (tmp_path / "cameras.toml").write_text(f"""
            webhook_url = "{http_server.url}/s3cr"
            mqtt_url = "mqtt://127.0.0.1:{broker.port}/site"
            cameras.hall.stream_url = "rtsp://viewer:${{PASSWORD}}@{address}"
            alerts.full = {{camera = "hall", threshold = 15, min_duration_seconds = 0.5}}
        """)

        def list_alerts(events):
            return list({event["id"]: event for event in events if event["alert"]}.values())

        def get_status():
            return json.loads(fetch_url(f"http://127.0.0.1:{port}/status")[1])

        first_run = stack.enter_context(start_command(*arguments))
        camera.video = full_video
        wait_until(lambda: list_alerts(http_server.events) and list_alerts(subscriber.get_documents("site/alerts")))

        camera.close()
        wait_until(lambda: get_status()["cameras"]["hall"]["state"] == "offline")
        assert get_status()["alerts"][0]["raised_at"]
        broker.close()
        http_server.close()
        camera.video = empty_video
        camera.start()
        wait_until(lambda: '"cleared"' in (table / "_watch/state.json").read_text() and list(table.glob("*.parquet")))
        committed_uris = api.read_counts(table)["uri"].to_pylist()
        first_run.kill()

        broker.start()
        http_server.start()
        second_run = stack.enter_context(start_command(*arguments))
        wait_until(lambda: len(list_alerts(http_server.events)) == 2)
        wait_until(lambda: len(list_alerts(subscriber.get_documents("site/alerts"))) == 2)
        wait_until(lambda: get_status()["cameras"]["hall"]["state"] == "ok")
        metrics = fetch_url(f"http://127.0.0.1:{port}/metrics")[1]
        second_run.terminate_through_background_thread()
        output = "".join([*first_run.communicate(), *second_run.communicate()])
        assert second_run.returncode == 0

    raised, cleared = list_alerts(http_server.events)
    assert (raised["event"], cleared["event"], cleared["incident_id"]) == ("raised", "cleared", raised["id"])
    assert list_alerts(subscriber.get_documents("site/alerts")) == [raised, cleared]
    stored_uris = read_stored_uris(table)
    assert len(stored_uris) == len(set(stored_uris))
    assert set(committed_uris) < set(stored_uris)
    assert "Traceback" not in output
    stored_text = [str(pq.read_table(path).to_pylist()) for path in table.glob("*.parquet")]
    stored_text += [path.read_text() for path in table.rglob("*.json")]
    assert not [text for text in (output, metrics, *stored_text, str(subscriber.messages)) if "s3cr" in text]


def test_rows_equal_the_librarys_counts_and_hold_no_pixels(http_server, tmp_path):
    http_server.routes["/stalled"] = lambda request: time.sleep(8)
    cameras = f'cameras.stalled.stream_url = "{http_server.url}/stalled"\n'
    cameras += add_camera(http_server, "north", FULL_FRAMES[:1]) + ZONES
    cameras += '[alerts.full]\ncamera = "north"\nzone = "queue"\nthreshold_per_m2 = 0.5\nheatmap = "private"\n'
    environment = dict(os.environ)
    with run_watch(tmp_path, f'webhook_url = "{http_server.url}"\n{cameras}') as watch:
        wait_until(lambda: http_server.events and list(watch.table.glob("*.parquet")))
        with pytest.raises(api.HeadcountError, match="another headcount watch"):
            api.watch_cameras(watch.path, watch.table, model="mcnn-b", port=0)
    assert dict(os.environ) == environment
    expected = api.Counter("mcnn-b").count(encode_jpeg(FULL_FRAMES[0]), camera=api.load_cameras(watch.path)["north"])
    rows = api.read_counts(watch.table).to_pylist()
    assert len(rows) == watch.summary.row_count > 0
    for row in rows:
        assert (row["camera"], row["count"]) == ("north", pytest.approx(expected.count, rel=1e-4))
        assert row["zones"][0]["per_m2"] == pytest.approx(expected.zones["queue"].per_m2, rel=1e-4)
    heatmap = http_server.events[0]["heatmap_jpeg_base64"]
    assert Image.open(io.BytesIO(base64.b64decode(heatmap))).size == (480, 360)
    stored_files = [path.read_bytes() for path in watch.table.rglob("*") if path.is_file()]
    assert not [data for data in stored_files if b"JFIF" in data or heatmap[:40].encode() in data]


def test_the_cameras_file_is_reloaded(http_server, tmp_path):
    north, south = (add_camera(http_server, name, FULL_FRAMES) for name in ("north", "south"))
    alert = '[alerts.full]\ncamera = "*th"\nthreshold = 15\n'
    with run_watch(tmp_path, north + alert) as watch:
        wait_until(lambda: watch.events)
        watch.path.write_text(north + alert + 'zone = "missing"')
        assert "unknown zone 'missing'" in wait_until(lambda: watch.get_status()["warnings"])[0]
        assert watch.get_states() == {"north": "ok"}
        watch.path.write_text(south + alert)
        wait_until(lambda: watch.get_states() == {"south": "ok"})
        assert watch.get_status()["warnings"] == []
    expected = [("raised", "north"), ("cleared", "north"), ("raised", "south")]
    assert [(event.event, event.camera) for event in watch.events] == expected


def test_an_alert_is_raised_at_its_deadline_between_samples(http_server, tmp_path):
    alert = '[alerts.full]\ncamera = "north"\nthreshold = 15\nmin_duration_seconds = 1'
    with run_watch(tmp_path, add_camera(http_server, "north", FULL_FRAMES) + alert, every=3600) as watch:
        wait_until(lambda: watch.events, 60)
    assert watch.summary.row_count == 2


def test_rows_are_kept_while_storage_fails(http_server, tmp_path):
    with run_watch(tmp_path, add_camera(http_server, "north", FULL_FRAMES)) as watch:
        wait_until(lambda: list(watch.table.glob("*.parquet")))
        watch.table.rename(tmp_path / "moved")
        watch.table.touch()
        wait_until(lambda: "Cannot write the count table" in str(watch.get_status()["warnings"]))
        captured_at = watch.get_status()["cameras"]["north"]["captured_at"]
        (tmp_path / "link").symlink_to(tmp_path / "moved")
        (tmp_path / "link").replace(watch.table)
        wait_until(lambda: not watch.get_status()["warnings"])
    stored_uris = read_stored_uris(watch.table)
    assert len(stored_uris) == len(set(stored_uris)) == watch.summary.row_count
    assert any(captured_at[:23] in uri for uri in stored_uris)


def test_past_capacity_every_camera_is_sampled_less_often(http_server, tmp_path, monkeypatch, caplog):
    count_frame = worker._count_frame
    monkeypatch.setattr(worker, "_MAX_COUNTING_THREADS", 1)
    monkeypatch.setattr(worker, "_count_frame", lambda *arguments: time.sleep(0.1) or count_frame(*arguments))
    video = encode_video(FULL_FRAMES, container_format="mpegts")
    url = http_server.add_stream("/video", "video/mp2t", lambda: itertools.repeat(video), 0.2)
    with run_watch(tmp_path, "".join(f'cameras.{name}.stream_url = "{url}"\n' for name in "abcde")) as watch:
        wait_until(lambda: "headcount_watch_overloaded 1.0" in fetch_url(f"{watch.url}/metrics")[1])
        assert watch.get_states() == dict.fromkeys("abcde", "ok")
    assert "Over capacity" in caplog.text


def test_feeds_and_page(http_server, tmp_path, open_page):
    name, frames, token = '<b>"east"/#1', list(FULL_FRAMES), "the-token"
    cameras = add_camera(http_server, "north", FULL_FRAMES) + ZONES + add_camera(http_server, name, frames)
    cameras += f"[groups.all]\nmembers = ['north/queue', '{name}']\n[alerts.full]\ncamera = 'north'\nthreshold = 15"
    with ExitStack() as stack:
        broker = stack.enter_context(closing(start_mosquitto(tmp_path)))
        watch = stack.enter_context(
            run_watch(tmp_path, f'mqtt_url = "mqtt://127.0.0.1:{broker.port}"\n{cameras}', token)
        )
        assert [fetch_url(watch.url + path)[0] for path in ("/status", "/metrics", "/healthz")] == [401, 401, 200]
        wait_until(lambda: watch.get_status()["groups"]["all"] and watch.events)

        subscriber = stack.enter_context(closing(MqttSubscriber(broker.port)))  # It relies on retained messages.
        wait_until(lambda: any(item["count"] for item in subscriber.get_documents("headcount/groups/all")))
        wait_until(lambda: any(item["raised"] for item in subscriber.get_documents("headcount/raised/full/north")))
        entities = {}
        for topic, payload in dict(subscriber.messages).items():
            if re.fullmatch(r"homeassistant/(binary_)?sensor/[\w-]+/config", topic):
                config = json.loads(payload)
                document = subscriber.get_documents(config["state_topic"])[-1]
                value = Template(config["value_template"]).render(value_json=document)
                entities[config["device"]["name"], config["name"]] = value
        assert len(entities) == 8
        assert (entities["north", "full"], entities[name, "State"]) == ("ON", "ok")
        assert float(entities["north", "queue density"]) == pytest.approx(float(entities["north", "queue"]) / 10)

        port, scrape = find_free_port(), {"job_name": "watch", "authorization": {"credentials": token}}
        scrape |= {"scrape_interval": "500ms", "static_configs": [{"targets": [watch.url.removeprefix("http://")]}]}
        (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [scrape]}))
        arguments = [f"--config.file={tmp_path}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/tsdb"]
        stack.enter_context(
            closing(ServerProcess("prometheus", port, [*arguments, f"--web.listen-address=127.0.0.1:{port}"]))
        )

        page = open_page(watch.url, **PHONE)
        page.get_by_label("Token").fill(token)
        page.get_by_role("button").click()
        expect(page.locator("#cards h2")).to_have_text(["north", "all", name])
        expect(page.locator("#cards .raised .count")).to_have_text(re.compile(r"^3\d$"))
        expect(page.locator("#banners")).to_contain_text("full: north has")
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")

        def query_prometheus(expression):
            query = urlencode({"query": expression.replace("$camera", ".*")})
            status, body = fetch_url(f"http://127.0.0.1:{port}/api/v1/query?{query}")
            return json.loads(body)["data"]["result"] if status == 200 else []

        for panel in json.loads((ROOT / "docs/grafana-dashboard.json").read_text())["panels"]:
            for target in panel["targets"]:
                wait_until(lambda target=target: query_prometheus(target["expr"]), 60)

        frames[:] = [np.zeros_like(frames[0])]
        expect(page.locator("#cards .unhealthy .state")).to_have_text(["incomplete", "dark"])
        expect(page.locator("#cards .unhealthy .count")).to_have_text(["–", "–"])
        wait_until(lambda: len(query_prometheus("headcount_camera_people")) == 1)
    expect(page.locator("#banners")).to_contain_text("No connection")


def test_without_a_token_only_loopback_is_served(http_server, tmp_path):
    with run_watch(tmp_path, add_camera(http_server, "north", EMPTY_FRAMES)) as watch:
        assert fetch_url(f"{watch.url}/status")[0] == 200
        assert fetch_url(f"{watch.url}/status", Host="example.org")[0] == 403
    with pytest.raises(api.HeadcountError, match="needs a token"):
        api.watch_cameras(watch.path, watch.table, model="mcnn-b", host="0.0.0.0", port=0)


def test_errors_at_start(headcount, http_server, tmp_path, monkeypatch):
    monkeypatch.setattr(watcher, "_FIRST_FRAME_TIMEOUT_SECONDS", 0)
    http_server.routes["/a"] = lambda request: send_response(request, b"", status=401)
    path, arguments = tmp_path / "cameras.toml", ["--out", tmp_path / "counts", "--port=0", "--model=mcnn-b"]
    for text, cause in {
        "": "is empty",
        "[cameras]": "no camera has a stream_url",
        'cameras.a.stream_url = "rtsp://u:${UNSET}@127.0.0.1/s3cret"': "variable UNSET is not set",
        'cameras.a.stream_url = "rstp://u:s3cret@127.0.0.1"': "cameras.a.stream_url: expected a URL",
        'cameras.a.stream_url = ["rtsp://u:s3cret@127.0.0.1"]': "stream_url",
        'cameras.a = "rtsp://u:s3cret@127.0.0.1"': "cameras.a",
        'cameras = ["rtsp://u:s3cret@127.0.0.1"]': "cameras",
        'mqtt_url = "mqtt://u:s3cret@127.0.0.1/+"\ncameras.a.stream_url = "rtsp://127.0.0.1"': "topic prefix",
        f'cameras.a.stream_url = "http://u:s3cret@127.0.0.1:{http_server.port}/a"': "401 Unauthorized",
    }.items():
        path.write_text(text)
        result = headcount("watch", path, *arguments)
        assert result.matches_error(cause)
        assert "s3cret" not in result.err
    result = headcount("watch", "rtsp://u:s3cret@127.0.0.1/a", *arguments)
    assert result.matches_error("expected a cameras file")
    assert "s3cret" not in result.err


def test_lines_are_counted_into_a_crossings_table(rtsp_server, tmp_path):
    frames = [np.roll(draw_frames(12, 1, (240, 320))[0], 8 * index, axis=1) for index in range(40)]
    address = f"127.0.0.1:{rtsp_server.port}/door"
    cameras = f'[cameras.door]\nstream_url = "rtsp://viewer:s3cr%40t%231@{address}"\nframe_wh = [320, 240]\n'
    cameras += "lines.gate.line_xy = [[160, 240], [160, 0]]"
    with closing(RtspCamera(f"rtsp://{address}", encode_video(frames))), run_watch(tmp_path, cameras, every=5) as watch:
        wait_until(lambda: watch.get_status()["cameras"]["door"]["crossings"]["gate"]["in"], 90)
    rows = pq.read_table(watch.table / "_crossings").to_pylist()
    assert sum(row["entries"] for row in rows) > sum(row["exits"] for row in rows)
    assert "s3cr" not in str(rows)


def test_a_killed_ray_worker_is_replaced(http_server, tmp_path, embedded_ray):
    cameras = "".join(add_camera(http_server, name, FULL_FRAMES) for name in "ab")
    with run_watch(tmp_path, cameras + '[alerts.full]\ncamera = "*"\nthreshold = 15', workers=2) as watch:
        wait_until(lambda: len(watch.events) == 2)
        actors = [item for item in psutil.Process().children(recursive=True) if "CameraWorker" in str(item.cmdline())]
        assert len(actors) == 2
        actors[0].kill()
        wait_until(lambda: sorted(watch.get_states().values()) == ["offline", "ok"])
        wait_until(lambda: watch.get_states() == {"a": "ok", "b": "ok"})
    assert [event.event for event in watch.events if event.alert] == ["raised", "raised"]


def test_the_documented_quick_start_raises_an_alert(headcount, rtsp_server, tmp_path, monkeypatch):
    page = (ROOT / "docs/live.md").read_text()
    cameras, script = (re.search(rf"(?ms)^```{language}\n(.*?)^```", page)[1] for language in ("toml", "sh"))
    count = api.Counter().count(FULL_FRAMES[0]).count
    address = f"127.0.0.1:{rtsp_server.port}"
    cameras = re.sub(r"threshold = \d+", f"threshold = {count / 2}", cameras.replace("192.168.1.20:554", address))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(re.search(r"export (\w+)=", script)[1], "s3cr@t#1")
    Path("cameras.toml").write_text(re.sub(r"seconds = \d+", "seconds = 0", cameras))
    with closing(RtspCamera(f"rtsp://{address}/stream1", encode_video(FULL_FRAMES))):
        result = headcount(*script.splitlines()[-1].split()[1:], "--port=0", "--duration=8", "--json")
    assert (result.status, [line["event"] for line in result.lines]) == (0, ["raised"])
    assert headcount("status", "counts").status == 0
    namespace = {}
    source = re.search(r"(?ms)^```python\n(.*?)^```", page)[1]
    exec(source.replace("duration_seconds=60", "duration_seconds=0.1, port=0"), namespace)
    assert (namespace["summary"].event_count, namespace["faults"]) == (0, [])  # The open alert is not repeated.

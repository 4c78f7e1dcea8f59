"""The alert state machine, on a simulated clock."""

from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headcount.errors import HeadcountError, SettingsError
from headcount.live.alert_engine import AlertEngine, EngineState
from headcount.live.camera_monitor import CameraMonitor
from headcount.live.config import load_watch_config
from headcount.live.messages import CameraErrorMessage, Sample
from headcount.schemas.alerts import AlertRule
from headcount.schemas.count_record import CountRecord, ZoneRecord

CAMERAS = """
timezone = "Europe/Berlin"
[cameras.gate-1]
stream_url = "rtsp://127.0.0.1/1"
frame_wh = [100, 100]
zones.queue = {polygon_xy = [[0, 0], [50, 0], [50, 50]], area_m2 = 10}
zones.stairs = {polygon_xy = [[0, 0], [50, 0], [0, 50]]}
[cameras.gate-2]
stream_url = "rtsp://127.0.0.1/2"
[cameras.gate-archive]
[groups.both]
members = ["gate-1/queue", "gate-2"]
[alerts.full]
"""
RULE = 'camera = "gate-1"\nthreshold = 50\n'
START_TIME = datetime.fromisoformat("2027-01-04T19:59:00+01:00").timestamp()  # A Monday.


@pytest.fixture(scope="module")
def load_config(tmp_path_factory):
    def load_rule(rule, cameras=CAMERAS):
        path = tmp_path_factory.mktemp("alerts") / "cameras.toml"
        path.write_text(cameras + rule)
        return load_watch_config(str(path), "mcnn-b")

    return load_rule


@pytest.fixture(scope="module")
def delayed_config(load_config):
    return load_config(RULE + "clear_threshold = 40\nmin_duration_seconds = 10")


@pytest.fixture(scope="module")
def overnight_config(load_config):
    return load_config(RULE + 'service_hours = "Sat 22:00-04:00"')


class Site:
    """Feeds one value every 5 s. A value is a count, or "dark", "corrupt", "offline" or "repeat"."""

    def __init__(self, config, state=None, now=START_TIME):
        self.now, self.events = now, []
        self.engine = AlertEngine(state or EngineState(), 5)
        self.monitors = {name: CameraMonitor(name, now) for name in config.tasks}
        self.events += self.engine.set_targets(config.alerts, list(config.tasks), now)

    def feed(self, *values, camera="gate-1"):
        """Return the (index of the value, event name) of each event."""
        results, monitor = [], self.monitors[camera]
        for index, value in enumerate(values):
            self.now += 5
            if value == "offline":
                monitor.add_error(CameraErrorMessage(camera, self.now, "refused"), self.now)
            elif value == "repeat":
                last = monitor.last_sample
                monitor.add_sample(Sample(camera, self.now, last.record, last.view_signature, is_repeat=True), self.now)
            else:
                count, flags = (0, (value,)) if isinstance(value, str) else (value, ())
                record = CountRecord("uri", "model", count, flags=flags, zones=(ZoneRecord("queue", count / 2, None),))
                monitor.add_sample(Sample(camera, self.now, record, bytes(200)), self.now)
            events = [self.engine.evaluate_outage(monitor, self.now)]
            events = [event for event in events + self.engine.evaluate_alerts(camera, self.monitors) if event]
            self.events += events
            results += [(index, event.event) for event in events]
        return results


def test_duration_and_clearing_level(delayed_config):
    site = Site(delayed_config)
    assert site.feed(60, 60, 49, 60, 60) == []
    assert site.engine.list_deadlines("gate-1") == [site.now + 5]
    assert site.feed(50, 70, 45, 45, 45, 45, 39, 39, 40, 39, 39, 39, 39) == [(0, "raised"), (11, "cleared")]
    raised, cleared = site.events
    assert (raised.alert, raised.camera, raised.value, raised.unit) == ("full", "gate-1", 50, "people")
    assert cleared.incident_id == raised.incident_id == raised.id != cleared.id


@pytest.mark.parametrize(("value", "reason"), [("dark", "dark"), ("offline", "offline"), ("repeat", "frozen")])
def test_a_faulty_camera_never_clears(load_config, value, reason):
    site = Site(load_config(RULE))
    assert [name for _, name in site.feed(60, 0, *[value] * 30)] == ["raised", "camera-offline"]
    assert site.events[1].reason == reason
    assert site.feed(3, 3) == [(0, "camera-online"), (1, "cleared")]


def test_corrupt_frames_never_clear_or_reset_the_timer(load_config, delayed_config):
    assert Site(load_config(RULE)).feed(60, *["corrupt"] * 9, 0, 0) == [(0, "raised"), (11, "cleared")]
    assert Site(delayed_config).feed(60, "corrupt", 60) == [(2, "raised")]


def test_a_gray_privacy_mask_does_not_prevent_clearing(load_config):
    site = Site(load_config(RULE))
    record = CountRecord("uri", "model", 60, flags=("corrupt",))  # Such a mask sets the flag on every frame.
    site.monitors["gate-1"].add_sample(Sample("gate-1", site.now, record, bytes(200)), site.now)
    assert [event.event for event in site.engine.evaluate_alerts("gate-1", site.monitors)] == ["raised"]
    assert site.feed("corrupt", "corrupt") == [(1, "cleared")]


def test_a_restart_does_not_end_the_outage_of_a_frozen_camera(delayed_config):
    site = Site(delayed_config)
    assert [name for _, name in site.feed(5, *["repeat"] * 9)] == ["camera-offline"]
    site = Site(delayed_config, site.engine.state, site.now)
    assert site.feed(5, *["repeat"] * 9, 6) == [(10, "camera-online")]


def test_a_worker_timeout_restarts_the_clearing_duration(delayed_config):
    site = Site(delayed_config)
    assert site.feed(60, 60, 60, 0) == [(2, "raised")]
    site.now += 100
    site.monitors["gate-1"].check_timeout(site.now, 75)
    assert site.feed(0, 0, 0) == [(2, "cleared")]


def test_a_short_outage_is_silent_and_keeps_the_timer(delayed_config):
    assert Site(delayed_config).feed(60, "offline", 60) == [(2, "raised")]
    assert (20, "raised") not in Site(delayed_config).feed(60, *["offline"] * 19, 60)


def test_globs_zones_and_density(load_config):
    site = Site(load_config('camera = "gate-*"\nthreshold = 50'))
    assert site.feed(60) == site.feed(60, camera="gate-2") == [(0, "raised")]
    site = Site(load_config('camera = "gate-*"\nzone = "queue"\nthreshold_per_m2 = 4'))
    assert site.feed(78, 82) == [(1, "raised")]
    assert site.events[0].text == "full: gate-1/queue has 4.10 people per m², at or above 4"


def test_an_incomplete_group_can_raise_but_not_clear(load_config):
    site = Site(load_config('group = "both"\nthreshold = 50'))
    assert site.feed(60) == []
    assert site.feed(20, "offline", camera="gate-2") == [(0, "raised")]
    assert site.feed(0, 0, 0) == []
    assert site.feed(1, 1, camera="gate-2") == []  # gate-1 has not confirmed the low sum yet.
    assert site.feed(0) == [(0, "cleared")]
    assert Site(load_config('group = "both"\nthreshold = 50')).feed(100) == [(0, "raised")]


def test_a_group_with_an_offline_member_keeps_its_minimum_duration(load_config):
    site = Site(load_config('group = "both"\nthreshold = 50\nmin_duration_seconds = 10'))
    assert site.feed(120, 0, 0, 0, 120, 120, 120) == [(6, "raised")]
    site = Site(load_config('group = "both"\nthreshold = 50\nmin_duration_seconds = 10'))
    site.feed(0)
    assert site.feed(60, "offline", 60, camera="gate-2") == [(2, "raised")]


@pytest.mark.parametrize(
    ("utc_time", "expected"),
    [
        ("2027-03-27T20:59", False),  # Daylight saving time starts in this night, and ends in the one below.
        ("2027-03-27T21:00", True),
        ("2027-03-28T01:59", True),
        ("2027-03-28T02:00", False),
        ("2027-10-30T20:00", True),
        ("2027-10-31T02:59", True),
        ("2027-10-31T03:00", False),
    ],
)
def test_service_hours_follow_daylight_saving_time(overnight_config, utc_time, expected):
    assert overnight_config.alerts[0].is_in_service(datetime.fromisoformat(f"{utc_time}Z").timestamp()) == expected


def test_a_cleared_event_has_the_unit_of_the_current_rule(load_config):
    site = Site(load_config(RULE + 'zone = "queue"'))
    site.feed(120)
    site = Site(load_config('camera = "gate-1"\nzone = "queue"\nthreshold_per_m2 = 4'), site.engine.state)
    site.feed(20, 20)
    assert [(event.value, event.unit) for event in site.events] == [(1, "people_per_m2")]


def test_service_hours_limit_raising_and_not_clearing(load_config):
    config = load_config(RULE + 'service_hours = "Mon-Fri 08:00-20:00"')
    assert Site(config).feed(*[60] * 30, 0, 0, 60, *["dark"] * 9) == [(0, "raised"), (31, "cleared")]


@pytest.mark.parametrize(
    ("period", "local_time", "expected"),
    [
        ("Fri, Sat 22:00-03:00", "2027-01-10T02:59", True),  # A Sunday.
        ("Fri, Sat 22:00-03:00", "2027-01-10T03:00", False),
        ("Fri, Sat 22:00-03:00", "2027-01-08T02:00", False),
        ("saturday - monday 0:00-24:00", "2027-01-04T23:59", True),
        ("8:00–20:00", "2027-01-05T07:59", False),
    ],
)
def test_service_periods(period, local_time, expected):
    rule = AlertRule(camera="a", threshold=1, service_hours=[period])
    assert rule.is_in_service(datetime.fromisoformat(local_time)) == expected


def test_a_removed_rule_ends_its_incident_and_a_changed_one_keeps_it(load_config):
    site = Site(load_config(RULE))
    site.feed(60)
    assert Site(load_config(RULE.replace("50", "55")), site.engine.state).feed(60) == []
    (event,) = Site(load_config(RULE.replace("gate-1", "gate-2")), site.engine.state).events
    assert (event.event, event.incident_id, event.value) == ("cleared", site.events[0].id, None)
    assert "removed" in event.reason


@given(st.lists(st.sampled_from([0, 45, 60, 60, "dark", "corrupt", "offline", "restart"]), max_size=60))
def test_events_alternate_across_restarts(delayed_config, values):
    site, events = Site(delayed_config), []
    for value in values:
        if value == "restart":
            stored_state = EngineState.model_validate_json(site.engine.state.model_dump_json())
            site = Site(delayed_config, stored_state, site.now)
            continue
        for _, name in site.feed(value):
            assert name != "cleared" or value == 0
            assert name != "raised" or value == 60
        events, site.events = events + site.events, []
    assert len({event.id for event in events}) == len(events)
    for names in (("raised", "cleared"), ("camera-offline", "camera-online")):
        for index, event in enumerate(selected := [event for event in events if event.event in names]):
            assert (event.event, event.incident_id) == (names[index % 2], selected[index - index % 2].id)


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        (RULE + 'zone = "queu"', "alerts.full: .*unknown zone 'queu'; did you mean 'queue'"),
        ('camera = "gate-2"\nzone = "queue"\nthreshold = 1', "'gate-2' has no zones"),
        ('camera = "door-*"\nthreshold = 1', "unknown camera 'door-\\*'"),
        ('group = "bot"\nthreshold = 1', "unknown group 'bot'"),
        ('camera = "gate-archive"\nthreshold = 1', "'gate-archive' has no stream_url"),
        ('camera = "gate-1"', "exactly one of threshold"),
        ("threshold = 1", "exactly one of camera and group"),
        (RULE + "clear_threshold = 51", "above the threshold"),
        (RULE + 'service_hours = "9 to 5"', "expected a period"),
        ('camera = "gate-1"\nthreshold_per_m2 = 4', "needs a zone"),
        ('camera = "gate-1"\nzone = "stairs"\nthreshold_per_m2 = 4', "set its area_m2"),
        (RULE + '[groups.g]\nmembers = ["gate-1", "gate-1/queue"]', "summed twice"),
        (RULE + '[cameras.c]\nstream_url = "rtsp://127.0.0.1"\nmodel = "missing"', "the camera 'c'"),
    ],
)
def test_a_bad_rule_fails_with_its_cause(load_config, rule, cause):
    with pytest.raises(HeadcountError, match=cause):
        load_config(rule)


def test_service_hours_need_a_timezone(load_config):
    with pytest.raises(SettingsError, match="needs one timezone"):
        load_config(RULE + 'service_hours = "08:00-20:00"', CAMERAS.replace("timezone", "# timezone"))

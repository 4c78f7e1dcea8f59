from contextlib import closing
from datetime import UTC, datetime

import pytest

from headcount.errors import FormatError
from headcount.live import outbox as outbox_module
from headcount.live.alert_engine import EngineState
from headcount.live.outbox import Outbox, StoredState, read_stored_state
from headcount.live.urls import resolve_url
from headcount.live.webhook import WebhookSender
from headcount.schemas.alerts import AlertEvent
from support.processes import wait_until


@pytest.fixture(autouse=True)
def shorten_timeouts(monkeypatch):
    monkeypatch.setattr(outbox_module, "_CLOSE_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(outbox_module, "_MAX_BACKOFF_SECONDS", 0.05)
    monkeypatch.setattr(outbox_module, "_STORE_TIMEOUT_SECONDS", 0.2)


def build_event(event_id, alert="full", **fields):
    return AlertEvent(
        id=event_id, incident_id="0", event="raised", time=datetime.now(UTC), text="", alert=alert, **fields
    )


def open_outbox(path, server, state=None):
    outbox = Outbox(str(path), state or read_stored_state(str(path)) or StoredState())
    url = resolve_url(server.url.replace("//", "//user:s3cret@") + "/s3cret", ["http"], "webhook_url")
    outbox.set_senders({"webhook": WebhookSender(url)})
    return closing(outbox)


def list_ids(server):
    return [event["id"] for event in server.events]


def test_events_survive_an_outage_and_a_restart_in_order(http_server, tmp_path, caplog):
    http_server.close()
    with open_outbox(tmp_path / "state", http_server) as outbox:
        outbox.commit_events([build_event("a", heatmap_jpeg_base64="PIXELS"), build_event("b")], EngineState())
        assert "Connection refused" in wait_until(lambda: outbox.errors["webhook"])
    assert "PIXELS" not in (tmp_path / "state").read_text()
    http_server.start()
    with open_outbox(tmp_path / "state", http_server) as outbox:
        wait_until(lambda: outbox.get_pending_counts() == {"webhook": 0})
    assert list_ids(http_server) == ["a", "b"]
    headers = http_server.posts[0][1]
    assert (headers["Idempotency-Key"], headers["Authorization"]) == ("a", "Basic dXNlcjpzM2NyZXQ=")
    assert read_stored_state(str(tmp_path / "state")).pending["webhook"] == []
    assert "s3cret" not in caplog.text


@pytest.mark.parametrize("status", [302, 400, 500])
def test_a_rejected_event_delays_only_its_own_alert(http_server, tmp_path, status):
    http_server.get_post_status = lambda event: status if event["id"] == "a" else 200
    http_server.routes["/redirected"] = lambda request: http_server.posts.append(({"id": "redirect"}, {}, 200))
    with open_outbox(tmp_path / "state", http_server) as outbox:
        outbox.commit_events([build_event("a"), build_event("b"), build_event("c", "other")], EngineState())
        wait_until(lambda: len(http_server.posts) > 3)
        assert list_ids(http_server) == ["c"]
        http_server.get_post_status = lambda event: 200
        wait_until(lambda: list_ids(http_server) == ["c", "a", "b"])


def test_an_alert_is_sent_when_storage_fails(http_server, tmp_path):
    (tmp_path / "file").touch()
    with open_outbox(tmp_path / "file/state", http_server, StoredState()) as outbox:
        outbox.commit_events([build_event("a")], EngineState())
        wait_until(lambda: list_ids(http_server) == ["a"])


def test_the_queue_drops_camera_events_first(http_server, tmp_path, monkeypatch):
    monkeypatch.setattr(outbox_module, "_MAX_PENDING_EVENTS", 2)
    with open_outbox(tmp_path / "state", http_server) as outbox:
        outbox.commit_events([build_event("a"), build_event("b", None), build_event("c")], EngineState())
        wait_until(lambda: list_ids(http_server) == ["a", "c"])


@pytest.mark.parametrize(("content", "cause"), [("{", "corrupt"), ('{"format_version": 2}', "upgrade headcount")])
def test_unreadable_state_is_refused(tmp_path, content, cause):
    (tmp_path / "state").write_text(content)
    with pytest.raises(FormatError, match=cause):
        read_stored_state(str(tmp_path / "state"))

"""At-least-once delivery of alert events. Each event is stored before it is sent, and removed once acknowledged."""

import logging
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Protocol

from pydantic import BaseModel, ValidationError

from headcount import storage
from headcount.errors import FormatError, HeadcountError, NotFoundError
from headcount.live.alert_engine import EngineState
from headcount.schemas.alerts import AlertEvent
from headcount.schemas.validation import format_validation_error, validate_format_version

logger = logging.getLogger(__name__)

DESTINATIONS = ("webhook", "mqtt")
_FORMAT_VERSION = 1
_MAX_PENDING_EVENTS = 10_000  # For each destination.
_MAX_PENDING_HEATMAPS = 100
_STORE_TIMEOUT_SECONDS = 2  # If storage is slower than this, an alert is sent first and stored later.
_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.5, 10.0
_CLOSE_TIMEOUT_SECONDS = 5


class DeliveryError(HeadcountError):
    """A destination is unreachable. The message holds no credentials."""


class EventRejectedError(DeliveryError):
    """A destination refused one event, and may accept others."""


class Sender(Protocol):
    def send_event(self, event: AlertEvent) -> None:
        """Return once the destination has acknowledged `event`, or raise DeliveryError."""


class _VersionHeader(BaseModel):
    format_version: int = _FORMAT_VERSION


class StoredState(_VersionHeader):
    """Incidents and undelivered events share one file, so that a crash cannot store one without the other."""

    engine: EngineState = EngineState()
    pending: dict[str, list[AlertEvent]] = {}  # By destination.


def read_stored_state(uri: str) -> StoredState | None:
    try:
        data = storage.read_bytes(uri)
        validate_format_version(uri, "watch state", _VersionHeader.model_validate_json(data).format_version, 1)
        return StoredState.model_validate_json(data)
    except NotFoundError:
        return None
    except ValidationError as error:
        cause = format_validation_error(error)
        raise FormatError(f"{uri} is corrupt ({cause}); delete it to discard the open alerts") from None


class Outbox:
    """Runs one thread that stores the state, and one for each destination, so that none can delay another."""

    def __init__(self, state_uri: str, state: StoredState) -> None:
        self._state_uri, self._engine_state = state_uri, state.engine.model_copy(deep=True)
        self._pending = {name: list(state.pending.get(name, ())) for name in DESTINATIONS}
        self._heatmaps: dict[str, str] = {}  # By event id. They are never stored.
        self._senders: dict[str, Sender] = {}
        self.errors: dict[str, str | None] = dict.fromkeys(DESTINATIONS)  # Of each destination's last attempt.
        self._condition = threading.Condition()
        self._revision = self._stored_revision = 0
        self._is_closed = False
        self._store_thread = threading.Thread(target=self._store_revisions, name="headcount-state", daemon=True)
        self._store_thread.start()
        for name in DESTINATIONS:
            threading.Thread(target=self._deliver_events, args=[name], name=f"headcount-{name}", daemon=True).start()

    def get_pending_counts(self) -> dict[str, int]:
        return {name: len(self._pending[name]) for name in self._senders}

    def set_senders(self, senders: Mapping[str, Sender]) -> None:
        """Undelivered events go to a destination's new URL. They are kept while it has none."""
        with self._condition:
            self._senders = dict(senders)
            self._condition.notify_all()

    def commit_events(self, events: Sequence[AlertEvent], engine_state: EngineState) -> None:
        """Store `engine_state` and `events` together, and deliver the events. This does not block."""
        with self._condition:
            self._engine_state = engine_state.model_copy(deep=True)
            for event in events:
                if event.heatmap_jpeg_base64 and self._senders:
                    self._heatmaps[event.id] = event.heatmap_jpeg_base64
                for name in self._senders:
                    self._pending[name].append(event.model_copy(update={"heatmap_jpeg_base64": None}))
                    _limit_pending_events(name, self._pending[name])
            self._heatmaps = dict(list(self._heatmaps.items())[-_MAX_PENDING_HEATMAPS:])
            self._mark_changed()

    def close(self) -> None:
        """Wait briefly for deliveries, and store the remaining events for the next run."""
        with self._condition:
            self._condition.wait_for(lambda: not any(self.get_pending_counts().values()), _CLOSE_TIMEOUT_SECONDS)
            self._is_closed = True
            self._condition.notify_all()
        self._store_thread.join()

    def _mark_changed(self) -> None:
        self._revision += 1
        self._condition.notify_all()

    def _store_revisions(self) -> None:
        has_failed = False
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._revision > self._stored_revision or self._is_closed)
                if self._revision == self._stored_revision:
                    return
                revision, is_last_attempt = self._revision, self._is_closed
                data = StoredState(engine=self._engine_state, pending=self._pending).model_dump_json(exclude_none=True)
            try:
                storage.write_bytes(self._state_uri, data.encode())
            except HeadcountError as error:
                if not has_failed or is_last_attempt:
                    logger.error("Cannot store the state of the alerts, so a restart may repeat them: %s", error)
                if is_last_attempt:
                    return
                has_failed = True
                time.sleep(1)
                continue
            with self._condition:
                self._stored_revision, has_failed = revision, False
                self._condition.notify_all()

    def _deliver_events(self, name: str) -> None:
        backoff_seconds = 0.0
        while batch := self._wait_for_events(name, backoff_seconds):
            error = self._send_batch(name, *batch)
            self.errors[name] = f"Cannot deliver an alert; retrying until it is accepted: {error}" if error else None
            if error and not backoff_seconds:
                logger.warning("%s", self.errors[name])
            elif backoff_seconds and not error:
                logger.info("The pending alerts were delivered to the %s destination.", name)
            backoff_seconds = min(max(2 * backoff_seconds, _MIN_BACKOFF_SECONDS), _MAX_BACKOFF_SECONDS) if error else 0

    def _wait_for_events(self, name: str, backoff_seconds: float) -> tuple[Sender, list[AlertEvent]] | None:
        """Return the events to send once they are stored, or None after `close`. A new event ends the backoff."""
        with self._condition:
            pending, last_event = self._pending[name], self._pending[name][-1:]
            self._condition.wait_for(lambda: self._is_closed or pending[-1:] != last_event, backoff_seconds)
            self._condition.wait_for(lambda: self._is_closed or (pending and name in self._senders))
            if self._is_closed:
                return None
            sender, events, revision = self._senders[name], list(pending), self._revision
            self._condition.wait_for(lambda: self._stored_revision >= revision, _STORE_TIMEOUT_SECONDS)
            return sender, events

    def _send_batch(self, name: str, sender: Sender, events: list[AlertEvent]) -> DeliveryError | None:
        """Send `events` in order. A rejected event delays only the later events of the same alert or camera."""
        last_error, blocked_subjects = None, set()
        for event in events:
            if (subject := (event.alert, event.camera, event.zone, event.group)) in blocked_subjects:
                continue
            try:
                sender.send_event(event.model_copy(update={"heatmap_jpeg_base64": self._heatmaps.get(event.id)}))
            except EventRejectedError as error:
                last_error = error
                blocked_subjects.add(subject)
                continue
            except DeliveryError as error:
                return error
            with self._condition:
                self._pending[name][:] = [item for item in self._pending[name] if item is not event]
                if not any(item.id == event.id for pending in self._pending.values() for item in pending):
                    self._heatmaps.pop(event.id, None)
                self._mark_changed()
        return last_error


def _limit_pending_events(destination: str, events: list[AlertEvent]) -> None:
    """Beyond the limit, drop the oldest camera event, or else the oldest event."""
    if len(events) > _MAX_PENDING_EVENTS:
        dropped = events.pop(next((index for index, event in enumerate(events) if event.alert is None), 0))
        logger.error("Over %d events wait for the %s destination; dropped: %s", len(events), destination, dropped.text)

"""Loads each new version of the cameras file on a thread, so that slow storage delays no alert."""

import logging
import queue
import threading

from headcount import storage
from headcount.errors import HeadcountError
from headcount.live.config import WatchConfig, load_watch_config
from headcount.storage import Location

logger = logging.getLogger(__name__)

_POLL_SECONDS = 1.0


class ConfigReloader:
    """Loads `initial_config` at once, and raises if the file is invalid. A later invalid version only sets `error`."""

    def __init__(self, uri: str, default_model: Location) -> None:
        self._uri, self._default_model = uri, default_model
        self._content = storage.read_bytes(uri)
        self.initial_config = load_watch_config(uri, default_model)
        self.error: str | None = None
        self._updates: queue.SimpleQueue[WatchConfig] = queue.SimpleQueue()
        self._stop_request = threading.Event()
        threading.Thread(target=self._poll_file, name="headcount-reload", daemon=True).start()

    def get_update(self) -> WatchConfig | None:
        return None if self._updates.empty() else self._updates.get()

    def report_error(self, error: HeadcountError) -> None:
        message = f"The cameras file was not reloaded, and its last valid version still applies: {error}"
        if message != self.error:
            logger.error("%s", message)
        self.error = message

    def close(self) -> None:
        self._stop_request.set()

    def _poll_file(self) -> None:
        previous_content = self._content
        while not self._stop_request.wait(_POLL_SECONDS):
            try:
                content = storage.read_bytes(self._uri)
                # A partly written file may be valid, and would end the alerts that it lacks. So read it twice.
                if content == previous_content != self._content:
                    self._content = content
                    self._updates.put(load_watch_config(self._uri, self._default_model))
                    self.error = None
                previous_content = content
            except HeadcountError as error:
                if error.is_retryable:
                    self._content = b""  # Reload the file once it is readable again, even if it is unchanged.
                self.report_error(error)

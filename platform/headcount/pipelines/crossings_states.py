"""The tracking states that a crossings table stores, so that a recording continues from one run into the next."""

import hashlib
import logging
from collections.abc import Collection, Sequence

from pydantic import TypeAdapter, ValidationError

from headcount import storage
from headcount.errors import NotFoundError
from headcount.tracking.continuation import RecordingState

logger = logging.getLogger(__name__)

_MAX_RECENT_COUNT = 3  # The newest videos may still be growing, and are then recounted from an earlier state.


class StateFile:
    """The states at the ends of one camera's last counted videos, oldest first, for one model and its settings."""

    def __init__(self, directory: str, weights_hash: str, settings_hash: str) -> None:
        name = hashlib.sha256(f"{weights_hash} {settings_hash}".encode()).hexdigest()[:32]
        self._uri = f"{directory}/_tracks/{name}.json"
        self._adapter = TypeAdapter(list[RecordingState])

    def find_predecessors(self, pending_uris: Collection[str]) -> list[RecordingState]:
        """Return the states that the videos `pending_uris` may continue, newest first."""
        return [state for state in reversed(self._read_states()) if state.uri not in pending_uris]

    def add_states(self, new_states: Sequence[RecordingState]) -> None:
        """Retain the states that were added last, and the one recorded last, which a backfill must not evict."""
        new_uris = {state.uri for state in new_states}
        states = [state for state in self._read_states() if state.uri not in new_uris] + list(new_states)
        ended_at = max((state.ended_at for state in states if state.ended_at), default=None)
        latest_states = [state for state in states[:-_MAX_RECENT_COUNT] if ended_at and state.ended_at == ended_at]
        storage.write_bytes(self._uri, self._adapter.dump_json(latest_states[-1:] + states[-_MAX_RECENT_COUNT:]))

    def _read_states(self) -> list[RecordingState]:
        try:
            return self._adapter.validate_json(storage.read_bytes(self._uri))
        except NotFoundError:
            return []
        except ValidationError:
            logger.warning("Ignored the corrupt file %s, so tracks restart at the next video", self._uri)
            return []

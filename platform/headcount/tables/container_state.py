"""The archives and videos that a run has read to their end, stored in a count table's `_containers.json`.

The file is only a cache. Without an entry, a run reads the container again and counts none of its members twice.
"""

import json
import time
from contextlib import suppress

from headcount import storage
from headcount.errors import NotFoundError
from headcount.tables.count_migration import hash_strings

CONTAINER_STATE_NAME = "_containers.json"
_RETENTION_DAYS = 90  # Since a run last listed the container.


class ContainerState:
    def __init__(self, directory: str) -> None:
        self._directory, self._today = directory, int(time.time() // 86_400)
        self._entries = self._read_entries()  # By key: the state's hash, the member count, and the day of last use.
        self._updates: dict[str, tuple[str, int, int]] = {}
        # Version 1 stored each entry in the name of an empty file, for any weights.
        self._version_1_files = storage.list_files(f"{directory}/_archives")
        for file in self._version_1_files:
            key, _, member_count = file.uri.rpartition("/")[2].partition("-")
            if member_count.isdecimal():
                self._entries[key] = self._updates[key] = ("", int(member_count), self._today)

    def get_member_count(self, uri: str, version: str, weights_hash: str, settings_hash: str) -> int | None:
        """Return the number of images that a complete read with these arguments found, or None if there was none."""
        key, state = _join_hashes(uri, weights_hash), _join_hashes(version, settings_hash)
        return self._use_entry(key, state)

    def get_version_1_row_count(self, uri: str, version: str, settings_hash: str) -> int | None:
        """Return the number of images and of the container's own errors, as format version 1 recorded it."""
        return self._use_entry(_join_hashes(uri, version + settings_hash), "")

    def set_member_count(
        self, uri: str, version: str, weights_hash: str, settings_hash: str, member_count: int
    ) -> None:
        self._updates[_join_hashes(uri, weights_hash)] = (
            _join_hashes(version, settings_hash),
            member_count,
            self._today,
        )

    def commit_changes(self) -> None:
        if self._updates:
            entries = self._read_entries() | self._updates
            entries = {key: entry for key, entry in entries.items() if entry[2] > self._today - _RETENTION_DAYS}
            storage.write_bytes(f"{self._directory}/{CONTAINER_STATE_NAME}", json.dumps(entries).encode())
        if self._version_1_files:
            storage.remove(f"{self._directory}/_archives")
        self._updates, self._version_1_files = {}, []

    def _use_entry(self, key: str, state: str) -> int | None:
        if (entry := self._entries.get(key)) is None or entry[0] != state:
            return None
        if entry[2] != self._today:
            self._updates[key] = (state, entry[1], self._today)
        return entry[1]

    def _read_entries(self) -> dict[str, tuple[str, int, int]]:
        with suppress(NotFoundError, ValueError, TypeError):
            entries = dict(json.loads(storage.read_bytes(f"{self._directory}/{CONTAINER_STATE_NAME}")))
            return {key: (state, int(member_count), int(day)) for key, (state, member_count, day) in entries.items()}
        return {}


def _join_hashes(*texts: str) -> str:
    return "".join(f"{value:016x}" for value in hash_strings(texts))

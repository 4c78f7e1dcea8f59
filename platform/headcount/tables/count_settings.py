"""The history of a count table's camera settings, stored in `_settings/`. It contains no URL and no password.

A writer merges the documents that it finds into a new one, and then removes them, so no lock is needed.
"""

import uuid
from datetime import UTC, datetime
from operator import attrgetter
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from headcount import storage
from headcount.errors import FormatError, NotFoundError
from headcount.schemas.tables import COUNT_TABLE
from headcount.schemas.validation import format_validation_error, validate_format_version

DEFAULT_PREFIX = ""


class CameraVersion(BaseModel):
    """One version of one camera of a cameras file."""

    camera: str
    stored_at: datetime
    entry: dict[str, Any] = Field(description="Its keys in the cameras file, including the file's top-level defaults.")
    settings: dict[str, Any] = Field(description="The settings that applied, including the run's arguments.")
    fingerprint: str
    geometry_hash: str | None
    areas_m2: dict[str, float | None]


class RunSettings(BaseModel, frozen=True):
    """The camera settings that a run was given."""

    camera_names: tuple[str, ...] = Field(default=(), description="The cameras of the cameras file.")
    shared: dict[str, Any] = Field(default_factory=dict, description="The file's top-level keys.")
    arguments: dict[str, Any] = Field(default_factory=dict, description="Such as timezone and time_pattern.")
    camera: str | None = Field(default=None, description="The camera of every image.")


class SourceSettings(BaseModel):
    stored_at: datetime
    index: int = Field(description="In `run_settings`.")


class SettingsHistory(BaseModel):
    format_version: int = COUNT_TABLE.version
    camera_versions: list[CameraVersion] = Field(default_factory=list, description="From the oldest to the newest.")
    run_settings: list[RunSettings] = Field(default_factory=list)
    sources: dict[str, SourceSettings] = Field(default_factory=dict, description="By URI prefix; '' is the default.")

    def get_settings(self, prefix: str) -> RunSettings:
        return self.run_settings[self.sources[prefix].index] if prefix in self.sources else RunSettings()

    def set_settings(self, prefix: str, settings: RunSettings, stored_at: datetime) -> None:
        if settings not in self.run_settings:
            self.run_settings.append(settings)
        self.sources[prefix] = SourceSettings(stored_at=stored_at, index=self.run_settings.index(settings))

    def get_cameras_document(self, settings: RunSettings | None = None) -> dict[str, Any]:
        """Return the cameras file of `settings`, by default the newest one, with each camera's newest version."""
        settings = settings or self.get_settings(DEFAULT_PREFIX)
        entries = {version.camera: version.entry for version in self.camera_versions}
        return settings.shared | {"cameras": {name: entries[name] for name in settings.camera_names}}


def read_settings_history(directory: str) -> SettingsHistory:
    """Return the stored settings. A version 1 table has none."""
    return _merge_histories(list(_read_documents(directory).values()))


def write_settings_history(directory: str, history: SettingsHistory) -> None:
    """Store `history`, together with whatever other writers have stored since it was read."""
    documents = _read_documents(directory)
    data = _merge_histories([*documents.values(), history]).model_dump_json().encode()
    name = f"{datetime.now(UTC):%Y%m%dT%H%M%S%f}-{uuid.uuid4().hex[:8]}.json"
    storage.write_bytes(f"{directory}/_settings/{name}", data)
    storage.remove_files(documents)


def _read_documents(directory: str) -> dict[str, SettingsHistory]:
    documents = {}
    for uri in (file.uri for file in storage.list_files(f"{directory}/_settings") if file.uri.endswith(".json")):
        try:
            documents[uri] = SettingsHistory.model_validate_json(storage.read_bytes(uri))
        except NotFoundError:  # A concurrent writer has replaced it.
            return _read_documents(directory)
        except ValidationError as error:
            raise FormatError(
                f"{uri} is corrupt: {format_validation_error(error)}; delete it, and pass the camera settings again"
            ) from None
        validate_format_version(uri, COUNT_TABLE.name, documents[uri].format_version, COUNT_TABLE.version)
    return documents


def _merge_histories(histories: list[SettingsHistory]) -> SettingsHistory:
    versions = {(item.camera, item.stored_at): item for history in histories for item in history.camera_versions}
    merged = SettingsHistory(camera_versions=sorted(versions.values(), key=attrgetter("stored_at")))
    for history in histories:
        for prefix, source in history.sources.items():
            if prefix not in merged.sources or source.stored_at >= merged.sources[prefix].stored_at:
                merged.set_settings(prefix, history.run_settings[source.index], source.stored_at)
    return merged

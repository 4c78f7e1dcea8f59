"""The settings of a counting run, and the checks of its files against its cameras."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from headcount import storage
from headcount.cameras.config import Cameras, load_cameras
from headcount.errors import SettingsError
from headcount.inference.heatmap_writer import HeatmapWriter
from headcount.media.discovery import is_archive
from headcount.media.roi import Mask
from headcount.media.series import SeriesChecker
from headcount.storage import FileInfo

_SERIES_SAMPLE_SIZE = 2000


@dataclass(frozen=True)
class CameraArguments:
    """The camera settings that a run names. `recording` has the keywords of `load_cameras` that are not None."""

    zones: storage.Location | None = None
    camera: str | None = None
    recording: dict[str, Any] = field(default_factory=dict)

    def load_cameras(self) -> Cameras:
        cameras = load_cameras(self.zones, **self.recording)
        return cameras if self.camera is None else cameras.select_camera(self.camera)


@dataclass(frozen=True)
class CountOptions:
    """The settings of a counting run that are independent of the model and the device."""

    roi: Mask | None = None
    cameras: Cameras = field(default_factory=Cameras)
    frame_interval_seconds: float = 1  # Between the frames that are sampled from a video.
    heatmap_writer: HeatmapWriter | None = None

    def validate_camera_matches(self, files: Iterable[FileInfo]) -> Iterator[FileInfo]:
        """Yield `files`, then raise `SettingsError` if cameras are configured and none matched a file.

        An archive is treated as a match, because its members' names are not known yet.
        """
        file, has_match = None, not self.cameras
        for file in files:
            has_match = has_match or self.cameras.match_camera(file.uri).name is not None or is_archive(file.uri)
            yield file
        if file and not has_match:
            raise SettingsError(
                f"no image matches a camera of the zones file ({', '.join(self.cameras):.100}); "
                "name the image directory after the camera, set the camera's `match`, or pass --camera"
            )


def log_series_warnings(uris: Sequence[str], cameras: Cameras) -> None:
    """Warn if a sample of the `uris` that match no camera has several cameras' files in one directory."""
    checker = SeriesChecker()
    for uri in uris[:: 1 + len(uris) // _SERIES_SAMPLE_SIZE]:
        if cameras.match_camera(uri).name is None:
            checker.add(uri)
    checker.log_warnings()

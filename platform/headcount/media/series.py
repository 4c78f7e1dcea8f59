"""Names the camera of files that no cameras file assigns: it is their directory."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable

from headcount.storage import escape_non_utf8

logger = logging.getLogger(__name__)

# Directory names such as 2027, 01, day=31 or 2027-01-31.
_DATE_COMPONENT_PATTERN = re.compile(r"(\w+=)?(\d{4}|\d\d|\d{4}[-_.]?\d\d[-_.:T \d]*)", re.IGNORECASE)
_YEAR_PREFIX_PATTERN = re.compile(r"(\w+=)?20[1-9]\d")
_DAY_FIRST_DATE_PATTERN = re.compile(r"\d\d?[-.]\d\d?[-.](20)?\d\d")
_DAHUA_HOUR_PATTERN = re.compile(r"(\d{4}-\d\d-\d\d/\d{3})/(?:dav|jpg)(?:/\d\d)+$")
_NAME_PREFIX_PATTERN = re.compile(
    r"(.*?)[-_. ]*(?<!\d)(?:(?:19|20)\d\d[-_.]?[01]\d[-_.]?[0-3]\d"
    r"|\d\d?[-_.]\d\d?[-_.]20\d\d(?![-_.][01]\d[-_.][0-3]\d\D))"
)
_MAX_NAME_LENGTH = 255
_MAX_DIRECTORY_COUNT, _MAX_PREFIX_COUNT, _MAX_WARNING_COUNT = 10_000, 3, 5


def derive_camera_names(directories: Iterable[str]) -> dict[str, str]:
    """Map each directory to a camera name: the shortest unique suffix of its path without dates and archive names."""
    paths = {directory: _strip_date_components(directory) for directory in directories}
    names_by_path: dict[tuple[str, ...], str] = {}
    suffix_length = 1
    while ambiguous_paths := set(paths.values()) - names_by_path.keys():
        paths_by_suffix = defaultdict(list)
        for path in ambiguous_paths:
            paths_by_suffix[path[-suffix_length:]].append(path)
        for suffix, matches in paths_by_suffix.items():
            if len(matches) == 1:
                names_by_path[matches[0]] = "/".join(suffix) or "/"
        suffix_length += 1
    return {directory: names_by_path[path] for directory, path in paths.items()}


class SeriesChecker:
    """Finds the directories whose files' names differ before their dates, as those of several cameras do."""

    def __init__(self) -> None:
        self._prefixes_by_directory: defaultdict[str, set[str]] = defaultdict(set)

    def add(self, uri: str) -> None:
        directory, _, name = uri.rpartition("/")
        if len(self._prefixes_by_directory) < _MAX_DIRECTORY_COUNT and (
            match := _NAME_PREFIX_PATTERN.match(name[:_MAX_NAME_LENGTH])
        ):
            prefixes = self._prefixes_by_directory[directory]
            if len(prefixes) < _MAX_PREFIX_COUNT:
                prefixes.add(match[1])

    def list_warnings(self) -> list[str]:
        globs_by_camera = defaultdict[str, set[str]](set)
        for directory, camera in derive_camera_names(self._prefixes_by_directory).items():
            globs_by_camera[camera].update(f"{prefix}*" for prefix in self._prefixes_by_directory[directory])
        return [
            escape_non_utf8(
                f"The directory {camera} holds several series ({', '.join(sorted(globs)[:_MAX_PREFIX_COUNT])}), which "
                "count as one camera. To separate them, give each a camera with `match` in a cameras file."
            )
            for camera, globs in sorted(globs_by_camera.items())
            if len(globs) > 1
        ][:_MAX_WARNING_COUNT]

    def log_warnings(self) -> None:
        for warning in self.list_warnings():
            logger.warning("%s", warning)


def _strip_date_components(directory: str) -> tuple[str, ...]:
    """Split `directory` into components, and drop the dates and the archive names (which end in "!").

    Two digits are a month, a day or an hour only after a year. Elsewhere they may be a camera number.
    """
    components, is_date = [], False
    for component in _DAHUA_HOUR_PATTERN.sub(r"\1", directory).split("/"):
        is_year = bool(_YEAR_PREFIX_PATTERN.match(component))
        is_date = bool(_DATE_COMPONENT_PATTERN.fullmatch(component)) and (is_year or is_date)
        if component and not (is_date or _DAY_FIRST_DATE_PATTERN.fullmatch(component) or component.endswith("!")):
            components.append(component)
    return tuple(components)

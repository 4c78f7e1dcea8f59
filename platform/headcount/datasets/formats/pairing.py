"""Pairing a label file with the image that has its stem."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable

from headcount.datasets.formats.image_resolver import normalize_path, sanitize_upload_name, strip_upload_prefix
from headcount.storage import FileInfo

_LABEL_DIRECTORY_PATTERN = re.compile(
    r"label|annot|ground.?truth|(?<![a-z])(?:gt|ann|json|mat|txt|xml|npy|point|yolo|voc)s?(?![a-z])", re.IGNORECASE
)
_STEM_AFFIX_PATTERN = re.compile(r"^gt_|[_-](?:ann|gt|points)$")


class ImagePairer:
    """Finds images in a label file's directory, or else in a parallel one.

    A directory is parallel if its path differs only in a component that names labels, as in `labels/train` and
    `images/train`. So the labels of `train/` or `north/` are never paired with the images of `test/` or `south/`.
    """

    def __init__(self, images: Iterable[FileInfo]) -> None:
        self._images_by_directory: dict[str, dict[str, list[FileInfo]]] = defaultdict(lambda: defaultdict(list))
        self._parallel_directories: dict[str, list[list[str]]] = {}
        for image in images:
            directory, stem = _split_uri(image.uri)
            for key in {stem, sanitize_upload_name(stem)}:
                self._images_by_directory[directory][key].append(image)

    def find_images(self, label_uri: str) -> tuple[FileInfo, ...]:
        """Return the nearest images that have the stem of `label_uri`. More than one is an ambiguity."""
        directory, stem = _split_uri(label_uri)
        if directory not in self._parallel_directories:
            self._parallel_directories[directory] = self._list_directory_groups(directory)
        for key in dict.fromkeys((stem, _STEM_AFFIX_PATTERN.sub("", stem), strip_upload_prefix(stem))):
            for group in self._parallel_directories[directory]:
                if images := [image for name in group for image in self._images_by_directory[name].get(key, ())]:
                    return tuple([image for image in images if _split_uri(image.uri)[1] == key] or images)
        return ()

    def _list_directory_groups(self, directory: str) -> list[list[str]]:
        """List the directories that may contain the images, in groups of decreasing precedence."""
        groups, components = [[directory]], directory.split("/")
        for index in reversed(range(len(components))):
            if _LABEL_DIRECTORY_PATTERN.search(components[index]):
                prefix, suffix = "/".join(components[:index]), "".join(f"/{name}" for name in components[index + 1 :])
                groups += [[f"{prefix}/images{suffix}"], [prefix + suffix]]
                if directory not in self._images_by_directory:  # Otherwise it is a scene, such as `meeting point`.
                    pattern = re.compile(f"{re.escape(prefix)}/[^/]+{re.escape(suffix)}")
                    groups.append(list(filter(pattern.fullmatch, self._images_by_directory)))
                break
        groups.append([f"{directory}/images"])
        return [[name for name in group if name in self._images_by_directory] for group in groups]


def _split_uri(uri: str) -> tuple[str, str]:
    directory, name = posixpath.split(uri)
    return directory, normalize_path(name.rpartition(".")[0])

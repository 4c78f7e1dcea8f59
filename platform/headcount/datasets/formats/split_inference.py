"""Inferring the split and the dataset name of an image from its directories and from lists of images."""

import posixpath
import re
from collections import defaultdict
from functools import cached_property

from headcount import storage
from headcount.datasets.file_listing import FileListing, get_match_root
from headcount.datasets.formats.image_resolver import normalize_path
from headcount.datasets.formats.shapes import find_split, parse_split
from headcount.media.discovery import IMAGE_SUFFIX

_SPLIT_NAME = "train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?"
_SPLIT_DIRECTORY_PATTERN = re.compile(
    rf"(?:obj_|images?[_-])?({_SPLIT_NAME})[ _-]?(?:data|set|images?|imgs?|frames?|20\d\d)?", re.IGNORECASE
)
_SPLIT_LIST_PATTERN = rf"(?:ImageSets/Main/)?((?:{_SPLIT_NAME})\.txt|(?:[^/]*_)?(?:{_SPLIT_NAME})\.list)"
_LISTED_PATH_PATTERN = re.compile(rf"(.*?){IMAGE_SUFFIX}(?:\s|$)", re.IGNORECASE)


class SplitLists:
    """Text files that each list the images of one split."""

    def __init__(self) -> None:
        self._splits_by_path: dict[str, set[str | None]] = defaultdict(set)

    def read_list(self, uri: str, split: str | None) -> None:
        for line in storage.read_bytes(uri).decode("utf-8-sig", "replace").splitlines():
            path = path_match[1] if (path_match := _LISTED_PATH_PATTERN.match(line)) else line
            components = posixpath.normpath(normalize_path(path.strip().replace("\\", "/"))).split("/")
            self._splits_by_path["/".join(components)].add(split)
            for start in range(max(0, len(components) - 16), len(components)):
                self._splits_by_path["*/" + "/".join(components[start:])].add(split)

    def get_split(self, relative_path: str) -> str | None:
        """Return the split whose list names the image. Train takes precedence over val, and test over both."""
        components = normalize_path(relative_path).rpartition(".")[0].split("/")
        # A line may have extra leading components, or may omit some, as VOC's bare stems do.
        keys = ["*/" + "/".join(components), *("/".join(components[start:]) for start in range(len(components)))]
        splits = next(filter(None, map(self._splits_by_path.get, keys)), set())
        return next((split for split in ("test", "train", "val") if split in splits), None)


class SplitResolver:
    """Reads splits from the paths below `source_directory`. The name of that directory itself implies no split."""

    def __init__(self, listing: FileListing, source_directory: str) -> None:
        self._listing, self._source_directory = listing, source_directory

    def get_directory_split(self, uri: str) -> str | None:
        """Return the split that the deepest directory named after one implies."""
        return next(filter(None, map(_parse_directory_name, reversed(self._list_directories(uri)))), None)

    def get_dataset_name(self, root: str, *, spans_scenes: bool) -> str:
        """Name the dataset after the directory `root`, or after its parent if `root` is a split.

        With `spans_scenes`, the directories below a split belong to one dataset too.
        """
        components = root.split("/")[:-1]
        for depth, name in enumerate(reversed(self._list_directories(root)), 1):
            if _parse_directory_name(name) and (spans_scenes or depth == 1):
                return components[-depth - 1]
        return components[-1]

    def get_listed_split(self, image_uri: str) -> str | None:
        """Return the split that the lists in the nearest directory above the image give it."""
        directory = image_uri
        while "/" in directory and (directory := directory.rpartition("/")[0]):
            if split_lists := self._lists_by_root.get(f"{directory}/"):
                return split_lists.get_split(image_uri[len(directory) + 1 :])
        return None

    @cached_property
    def _lists_by_root(self) -> dict[str, SplitLists]:
        lists_by_root: dict[str, SplitLists] = defaultdict(SplitLists)
        for file, match in self._listing.match_files(_SPLIT_LIST_PATTERN):
            lists_by_root[get_match_root(match)].read_list(file.uri, find_split(match[1]))
        return lists_by_root

    def _list_directories(self, uri: str) -> list[str]:
        return uri[len(self._source_directory) :].split("/")[:-1]


def _parse_directory_name(name: str) -> str | None:
    match = _SPLIT_DIRECTORY_PATTERN.fullmatch(name)
    return parse_split(match[1]) if match else None

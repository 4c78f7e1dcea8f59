"""Case-insensitive matching of a dataset's images and label files."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import takewhile

from headcount.datasets.types import DatasetIssue
from headcount.media.discovery import IMAGE_SUFFIX
from headcount.storage import FileInfo


class FileListing:
    """The files under a dataset's directory, and the issues found while matching them.

    A pattern is a regular expression that matches the end of a URI, starting after a slash.
    """

    def __init__(self, files: list[FileInfo]) -> None:
        self._files = files
        self.issues: list[DatasetIssue] = []
        self._indexes: dict[str, dict[str, list[FileInfo]]] = {}

    def match_files(self, pattern: str) -> Iterator[tuple[FileInfo, re.Match[str]]]:
        regex = re.compile(f"/{pattern}$", re.IGNORECASE)
        return ((file, match) for file in self._files if (match := regex.search(file.uri)))

    def match_images(self, stem_pattern: str) -> Iterator[tuple[FileInfo, re.Match[str]]]:
        return self.match_files(stem_pattern + IMAGE_SUFFIX)

    def find_ancestor_files(self, uri: str, name_pattern: str) -> Iterator[FileInfo]:
        """Yield the files whose names match `name_pattern` in the directories above `uri`, the nearest first."""
        if name_pattern not in self._indexes:
            regex, index = re.compile(name_pattern, re.IGNORECASE), defaultdict(list)
            for file in self._files:
                if regex.fullmatch(posixpath.basename(file.uri)):
                    index[file.uri.rpartition("/")[0]].append(file)
            self._indexes[name_pattern] = index
        while uri := uri.rpartition("/")[0]:
            yield from self._indexes[name_pattern].get(uri, ())

    def build_index(self, pattern: str) -> dict[tuple[str, ...], str]:
        """Map the root and the lowercase groups of each match to its file's URI."""
        return {_get_match_key(match): file.uri for file, match in self.match_files(pattern)}

    def match_pairs(self, image_pattern: str, label_pattern: str) -> Iterator[tuple[FileInfo, str, re.Match[str]]]:
        """Yield `(image, label_uri, image_match)` for equal roots and groups, and record unpaired files as issues.

        If no file matches `label_pattern`, the directory has another layout, and nothing is yielded or recorded.
        """
        label_uris = self.build_index(label_pattern)
        if not label_uris:
            return
        unpaired_uris = dict(label_uris)
        for image, match in self.match_images(image_pattern):
            if (key := _get_match_key(match)) in label_uris:
                unpaired_uris.pop(key, None)
                yield image, label_uris[key], match
            else:
                self.report_unlabelled(image)
        self.issues += [
            DatasetIssue("orphan", uri, f"{uri} labels an image that is missing") for uri in unpaired_uris.values()
        ]

    def report_unlabelled(self, image: FileInfo) -> None:
        self.issues.append(DatasetIssue("unlabelled", image.uri, f"{image.uri} has no labels"))


def get_match_root(match: re.Match[str]) -> str:
    """Return the part of the URI before the match, with its trailing slash."""
    return match.string[: match.start() + 1]


def get_common_directory(first_uri: str, second_uri: str) -> str:
    """Return the deepest directory that contains both files, with a trailing slash."""
    pairs = zip(first_uri.split("/")[:-1], second_uri.split("/")[:-1], strict=False)
    return "".join(f"{name}/" for name, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _get_match_key(match: re.Match[str]) -> tuple[str, ...]:
    return (get_match_root(match), *(group.lower() for group in match.groups("")))

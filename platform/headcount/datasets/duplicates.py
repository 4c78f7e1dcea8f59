"""Removing the copies of labelled images, so that none is scored or trained on twice."""

import re
from collections import defaultdict
from collections.abc import Hashable
from contextlib import suppress

from xxhash import xxh3_128_digest

from headcount import storage
from headcount.datasets.types import DatasetEntry, DatasetIssue
from headcount.errors import HeadcountError, LabelError
from headcount.storage.prefetch import prefetch_map

_COPY_AFFIX_PATTERN = re.compile(r"^copy of |(?:[ _-]+(?:copy|kopie|copie|copia)(?: \d+)?| ?\(\d+\))+$")


def remove_duplicates(entries: list[DatasetEntry]) -> tuple[list[DatasetEntry], list[DatasetIssue]]:
    """Keep one of the entries that have the same image content, points and split, and report the others.

    An image is read only if another has the same size in bytes, and either the same name or the same points.
    Copies in different splits are kept, because training must know the test images to exclude their copies.
    Raise `LabelError` if two copies in one dataset have the same name and different points.
    """
    groups = defaultdict(list)
    for index, entry in enumerate(entries):
        for key in filter(None, (_normalize_stem(entry), entry.points_hash)):
            groups[entry.image.size, entry.split, key].append(index)
    candidate_indices = {index for group in groups.values() if len(group) > 1 for index in group}
    candidates = [entries[index] for index in candidate_indices]
    candidates.sort(key=lambda entry: (len(entry.image.uri), entry.image.uri))  # A copy has the longer path.
    originals: dict[Hashable, str] = {}
    issues = {}
    for entry, digests in zip(candidates, prefetch_map(_compute_digests, candidates), strict=True):
        if digests is None:
            continue
        uri, name_key = entry.image.uri, (digests[0], entry.split, entry.dataset, _normalize_stem(entry))
        if (original_uri := originals.setdefault((digests, entry.split), uri)) != uri:
            issues[uri] = DatasetIssue("duplicate", uri, f"{uri} is a copy of {original_uri}, with the same labels")
        elif (original_uri := originals.setdefault(name_key, uri)) != uri:
            raise LabelError(f"{uri} is a copy of {original_uri}, but their labels differ; remove one")
    return [entry for entry in entries if entry.image.uri not in issues], list(issues.values())


def _normalize_stem(entry: DatasetEntry) -> str:
    """Return the image's stem without the affix that a file manager adds to a copy."""
    return _COPY_AFFIX_PATTERN.sub("", entry.image.uri.rpartition("/")[2].rpartition(".")[0].casefold())


def _compute_digests(entry: DatasetEntry) -> tuple[bytes, bytes] | None:
    """Hash the image and its points. Return None if either is unreadable, which validation reports later."""
    with suppress(HeadcountError):
        points_xy = entry.read_annotation(entry.label_uri).points_xy
        return xxh3_128_digest(storage.read_bytes(entry.image.uri)), xxh3_128_digest(points_xy.tobytes())
    return None

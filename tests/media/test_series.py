"""Cameras that are named after directories, and frames that repeat within a series."""

import io

import numpy as np
import pytest
from PIL import Image, ImageDraw

from headcount.media.duplicates import DuplicateDetector
from headcount.media.image_decoder import DecodedImage
from headcount.media.series import SeriesChecker, derive_camera_names
from support.factories import encode_image


@pytest.mark.parametrize(
    "expected",
    [
        {"/r/2027-01-31/18/gate": "gate", "/r/2027-02-01/00/gate": "gate", "/r/2027-01-31/18/yard": "yard"},
        {"/r/2027-01-31/001/dav/18": "001", "/r/2027-01-31/001/jpg/19/04": "001", "/r/2027-01-31/002/dav/18": "002"},
        {"/a/north/2027/01/31": "a/north", "/b/north/day.zip!": "b/north", "/b/01": "01", "/b/02": "02"},
    ],
)
def test_camera_is_the_directory_without_its_dates(expected):
    assert derive_camera_names(expected) == expected


def test_directory_with_several_name_prefixes_gets_a_warning():
    checker = SeriesChecker()
    for name in ("a/cam1_20270131_180000", "a/cam2_20270131_180000", "b/x_2027-01-31", "b/x_2027-02-01", "b/IMG_1"):
        checker.add(f"/frames/{name}.jpg")
    (warning,) = checker.list_warnings()
    assert "directory a holds several series (cam1*, cam2*)" in warning


def test_identical_frame_is_a_duplicate_only_within_its_series(photo):
    detector, first, second = DuplicateDetector(), np.asarray(photo), np.asarray(photo)[::-1]
    frames = [("a", first), ("b", first), ("a", first), ("a", second), ("a", second), ("a", first[:100])]
    results = [detector.is_duplicate(series, DecodedImage(rgb)) for series, rgb in frames]
    assert results == [False, False, True, False, True, False]


@pytest.mark.parametrize(
    ("count", "has_moved", "expected"), [(40, False, True), (0.3, False, False), (40, True, False)]
)
def test_frozen_crowd_is_a_duplicate_despite_compression_and_a_clock(photo, count, has_moved, expected):
    detector, results = DuplicateDetector(), []
    for second, quality in enumerate((90, 85)):
        frame = photo.copy()
        ImageDraw.Draw(frame).text((4, 4), f"18:04:0{second}", "white")
        if has_moved:
            frame.paste("black", (100 + 2 * second, 100, 106 + 2 * second, 112))
        rgb = np.asarray(Image.open(io.BytesIO(encode_image(frame, "JPEG", quality=quality))))
        results.append(detector.is_duplicate("a", DecodedImage(rgb), count))
    assert results == [False, expected]

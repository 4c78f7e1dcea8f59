"""Measures the detection of a moved camera: python benchmarks/view_changes.py DIRECTORY..., one for each camera.

A false alarm is a prefix of a directory's frames, in name order, that is reported as changed. A turned camera is
simulated by warping the three frames that follow a prefix of at least ten.
"""

import sys
from pathlib import Path

import cv2
import numpy as np

from headcount.media.image_decoder import load_image
from headcount.media.view_signature import compute_view_signature
from headcount.reports.health import find_view_change

FIELD_OF_VIEW_DEGREES = 90  # A wide lens, in which a pan shifts the image least.
AXES = {"pan": (0, 1, 0), "tilt": (1, 0, 0), "roll": (0, 0, 1)}


def turn_camera(rgb, axis, degrees):
    height, width = rgb.shape[:2]
    focal_length = max(height, width) / 2 / np.tan(np.radians(FIELD_OF_VIEW_DEGREES / 2))
    intrinsics = np.array([[focal_length, 0, width / 2], [0, focal_length, height / 2], [0, 0, 1]])
    homography = intrinsics @ cv2.Rodrigues(np.radians(degrees) * np.array(axis))[0] @ np.linalg.inv(intrinsics)
    return cv2.warpPerspective(rgb, homography, (width, height), borderMode=cv2.BORDER_REFLECT)


def measure_camera(directory):
    frames = [load_image(path).rgb for path in sorted(Path(directory).glob("*.jpg"))]
    signatures = [compute_view_signature(rgb) for rgb in frames]
    false_alarm_count = sum(find_view_change(signatures[: end + 1]) is not None for end in range(len(frames)))
    print(f"{directory}: false alarms {false_alarm_count} of {len(frames)}")
    starts = range(10, len(frames) - 2)
    for degrees in (15, 1):
        results = []
        for name, axis in AXES.items():
            turned = [compute_view_signature(turn_camera(rgb, axis, degrees)) for rgb in frames]
            changes = [find_view_change(signatures[:start] + turned[start : start + 3]) for start in starts]
            results.append(f"{name} {sum(change is not None for change in changes)}")
        print(f"  turned by {degrees}°, reported of {len(starts)}: {', '.join(results)}")


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        measure_camera(argument)

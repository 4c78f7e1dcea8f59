"""The directory layouts and label files of public crowd counting datasets."""

import re
from collections.abc import Iterator
from functools import partial

import numpy as np

from headcount import storage
from headcount.datasets import matlab
from headcount.datasets.file_listing import FileListing, get_common_directory, get_match_root
from headcount.datasets.types import Annotation, DatasetEntry
from headcount.density.maps import validate_points
from headcount.errors import LabelError

_UCSD_ROI_NAME = "vidf1_33_roi_mainwalkway.mat"


def find_benchmark_entries(listing: FileListing) -> Iterator[DatasetEntry]:
    """Yield the entries of every public dataset in `listing`."""
    for find_entries in (_find_shanghaitech, _find_ucf, _find_ucsd, _find_worldexpo, _find_mall, _find_nwpu, _find_jhu):
        yield from find_entries(listing)


def _find_shanghaitech(listing: FileListing) -> Iterator[DatasetEntry]:
    """part_A_final/train_data/{images,ground_truth}, or part_A/train_data/{images,ground-truth}."""
    for image, label_uri, match in listing.match_pairs(
        r"(train|test)_data/images/([^/]+)", r"(train|test)_data/ground[_-]truth/GT_([^/]+)\.mat"
    ):
        part = re.search(r"part_([ab])(_final)?/$", get_match_root(match).lower())
        dataset = f"shanghaitech-{part[1]}" if part else get_match_root(match).split("/")[-2]
        yield DatasetEntry(image, label_uri, _read_shanghaitech, dataset, match[1].lower())


def _read_shanghaitech(uri: str) -> Annotation:
    return Annotation(matlab.find_points(uri, storage.read_bytes(uri)))


def _find_ucf(listing: FileListing) -> Iterator[DatasetEntry]:
    """UCF_CC_50: N.jpg and N_ann.mat. UCF-QNRF: {Train,Test}/img_NNNN.jpg and img_NNNN_ann.mat."""
    for image, label_uri, _ in listing.match_pairs(r"(\d+)", r"(\d+)_ann\.mat"):
        yield DatasetEntry(image, label_uri, _read_ann_points, "ucf-cc-50")
    for image, label_uri, match in listing.match_pairs(r"(img_\d+)", r"(img_\d+)_ann\.mat"):
        split = re.search(r"/(train|test)/$", get_match_root(match).lower())
        yield DatasetEntry(image, label_uri, _read_ann_points, "ucf-qnrf", split[1] if split else None)


def _read_ann_points(uri: str) -> Annotation:
    return Annotation(matlab.read_points(uri, "annPoints"))


def _find_ucsd(listing: FileListing) -> Iterator[DatasetEntry]:
    """Ten clips of 200 frames, in any directories. Frames 601–1400 are the train split."""
    label_uris = listing.build_index(r"vidf1_33_00(\d)_frame_full\.mat")
    if not label_uris:
        return
    roi_uris = list(listing.build_index(_UCSD_ROI_NAME).values())
    for image, match in listing.match_images(r"vidf1_33_00(\d)_f(\d{3})"):
        clip, frame_number = match[1], int(match[2])
        if get_match_root(match).endswith(".segm/"):  # Motion masks, which have the frames' names.
            continue
        if label_uri := _select_nearest(image.uri, [uri for key, uri in label_uris.items() if key[1] == clip]):
            roi_uri = _select_nearest(label_uri, roi_uris) or f"{label_uri.rpartition('/')[0]}/{_UCSD_ROI_NAME}"
            split = "train" if 601 <= int(clip) * 200 + frame_number <= 1400 else "test"
            read_annotation = partial(_read_ucsd, frame_number=frame_number, roi_uri=roi_uri)
            yield DatasetEntry(image, label_uri, read_annotation, "ucsd", split, auxiliary_uris=(roi_uri,))
        else:
            listing.report_unlabelled(image)


def _select_nearest(uri: str, candidate_uris: list[str]) -> str | None:
    """Return the candidate that shares the most leading directories with `uri`."""
    return max(candidate_uris, key=lambda other: get_common_directory(uri, other).count("/"), default=None)


def _read_ucsd(uri: str, frame_number: int, roi_uri: str) -> Annotation:
    # The first pixel's center is at 1 in MATLAB, and at 0.5 in headcount.
    points_xy = matlab.read_points(uri, "frame", frame_number - 1, "loc", column_count=3) - 0.5
    return Annotation(points_xy, matlab.read_array(roi_uri, "roi", "mask", ndim=2) > 0)


def _find_worldexpo(listing: FileListing) -> Iterator[DatasetEntry]:
    """{train,test}_frame, {train,test}_label/SCENE and {train,test}_perspective/SCENE.mat."""
    roi_uris = listing.build_index(r"(train|test)_label/([^/]+)/roi\.mat")
    perspective_uris = listing.build_index(r"(train|test)_perspective/([^/]+)\.mat")
    for image, label_uri, match in listing.match_pairs(
        r"(train|test)_frame/(?:[^/]+/)?([^/]+)", r"(train|test)_label/[^/]+/(?!roi\.mat)([^/]+)\.mat"
    ):
        split, scene = match[1].lower(), match[2][:6]
        key = (get_match_root(match), split, scene.lower())
        roi_uri = roi_uris.get(key, f"{label_uri.rpartition('/')[0]}/roi.mat")
        perspective_uri = perspective_uris.get(key)
        read_annotation = partial(_read_worldexpo, roi_uri=roi_uri, perspective_uri=perspective_uri)
        auxiliary_uris = (roi_uri, perspective_uri) if perspective_uri else (roi_uri,)
        yield DatasetEntry(image, label_uri, read_annotation, "worldexpo", split, scene, auxiliary_uris)


def _read_worldexpo(uri: str, roi_uri: str, perspective_uri: str | None) -> Annotation:
    x, y = (matlab.read_array(roi_uri, f"maskVertices{axis}Coordinates", ndim=1) for axis in "XY")
    if len(x) != len(y) or len(x) < 3:
        raise LabelError(f"{roi_uri}: expected 3 or more vertices, but found {len(x)} x and {len(y)} y coordinates")
    return Annotation(
        matlab.read_points(uri, "point_position"),
        roi_polygon_xy=np.column_stack([x, y]),
        perspective=matlab.read_array(perspective_uri, "pMap", ndim=2) if perspective_uri else None,
    )


def _find_mall(listing: FileListing) -> Iterator[DatasetEntry]:
    """frames/seq_NNNNNN.jpg, mall_gt.mat and perspective_roi.mat. Frames 1–800 are the train split."""
    label_uris = listing.build_index(r"mall_gt\.mat")
    if not label_uris:
        return
    roi_uris = listing.build_index(r"perspective_roi\.mat")
    for image, match in listing.match_images(r"(?:frames/)+seq_(\d+)"):  # The archive may extract to frames/frames.
        root, frame_number = get_match_root(match), int(match[1])
        if label_uri := label_uris.get((root,)):
            roi_uri = roi_uris.get((root,), f"{root}perspective_roi.mat")
            split = "train" if frame_number <= 800 else "test"
            read_annotation = partial(_read_mall, frame_number=frame_number, roi_uri=roi_uri)
            yield DatasetEntry(image, label_uri, read_annotation, "mall", split, auxiliary_uris=(roi_uri,))


def _read_mall(uri: str, frame_number: int, roi_uri: str) -> Annotation:
    # Mall's perspective weights are relative, not pixels per meter, so the perspective kernel cannot use them.
    roi = matlab.read_array(roi_uri, "roi", "mask", ndim=2) > 0
    return Annotation(matlab.read_points(uri, "frame", frame_number - 1, "loc"), roi)


def _find_nwpu(listing: FileListing) -> Iterator[DatasetEntry]:
    """images/NNNN.jpg, mats/NNNN.mat, and a list of image numbers for each split. Test images have no labels."""
    list_uris = listing.build_index(r"(train|val|test)\.txt")
    pairs = list(listing.match_pairs(r"images/(\d+)", r"mats/(\d+)\.mat")) if list_uris else []
    if not pairs:
        return
    splits: dict[tuple[str, int], str] = {}
    for (root, split), uri in list_uris.items():
        for line in _read_lines(uri):
            for field in line.split()[:1]:
                if not field.isdecimal():
                    raise LabelError(f"{uri}: expected each line to start with an image's number, not {field!r:.40}")
                splits[root, int(field)] = split
    for image, label_uri, match in pairs:
        root, image_number = get_match_root(match), int(match[1])
        if (root, image_number) not in splits:
            raise LabelError(f"{image.uri}: expected its number in train.txt, val.txt or test.txt in {root}")
        yield DatasetEntry(image, label_uri, _read_ann_points, "nwpu-crowd", splits[root, image_number])


def _find_jhu(listing: FileListing) -> Iterator[DatasetEntry]:
    """{train,val,test}/images/NNNN.jpg and gt/NNNN.txt, which has one line for each head."""
    label_pattern = r"(train|val|test)/gt/([^/]+)\.txt"
    first_file = next((file for file, _ in listing.match_files(label_pattern) if file.size > 2), None)
    if first_file and len(next(filter(str.strip, _read_lines(first_file.uri)), "").split()) < 6:
        return  # Other datasets use these directories for plain point files.
    for image, label_uri, match in listing.match_pairs(r"(train|val|test)/images/([^/]+)", label_pattern):
        yield DatasetEntry(image, label_uri, _read_jhu, "jhu-crowd", match[1].lower())


def _read_jhu(uri: str) -> Annotation:
    points_xy = []
    for line_number, line in enumerate(_read_lines(uri), 1):
        if line.strip():
            try:
                x, y, _width, _height, _occlusion, _blur = map(float, line.split())
                points_xy.append(validate_points([[x, y]])[0])
            except (ValueError, LabelError) as error:
                raise LabelError(
                    f"{uri}, line {line_number}: expected six numbers, 'x y w h occlusion blur', not {line!r:.60}"
                ) from error
    return Annotation(validate_points(points_xy))


def _read_lines(uri: str) -> list[str]:
    return storage.read_bytes(uri).decode("utf-8-sig", "replace").splitlines()

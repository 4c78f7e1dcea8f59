"""Factories for small test files, in the formats and layouts that headcount reads."""

import io
import tarfile
import zipfile
from datetime import UTC, datetime
from fractions import Fraction

import av
import numpy as np
from PIL import Image
from scipy.io import savemat

from headcount.datasets.discovery import discover_dataset
from headcount.datasets.validation import build_density_row
from headcount.schemas.kernel import KernelConfig
from headcount.tables import density_writer

_CRF_CODECS = ("libx264", "libx265", "libvpx", "libvpx-vp9", "libsvtav1")
_SCENE_DETECTION_CODECS = ("libx264", "mpeg4", "mpeg2video")
# A camera whose two zones partition the frame.
HALVES = {
    "frame_wh": [320, 240],
    "zones": {
        "left": {"polygon_xy": [[0, 0], [150.5, 0], [171, 240], [0, 240]], "area_m2": 20},
        "right": {"polygon_xy": [[150.5, 0], [320, 0], [320, 240], [171, 240]]},
    },
}


def write_video(path, frames, timestamps_ms, codec="libx264", rotation=0, metadata=(), **options):
    """`frames` are RGB arrays, and `timestamps_ms` their presentation times."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", container_options={"movflags": "faststart"} if path.suffix == ".mp4" else {}) as file:
        file.metadata.update(metadata)
        default_options = {"g": "20"} | ({"crf": "12"} if codec in _CRF_CODECS else {})
        if codec in _SCENE_DETECTION_CODECS:
            default_options["sc_threshold"] = "0"
        stream = file.add_stream(codec, 10, options=default_options | options)
        if path.suffix != ".avi":
            stream.time_base = stream.codec_context.time_base = Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(rotation)
        stream.codec_context.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        for index, (pixels, timestamp_ms) in enumerate(zip(frames, timestamps_ms, strict=True)):
            if index == 0:
                stream.codec_context.height, stream.codec_context.width = pixels.shape[:2]
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            frame.pts, frame.time_base = int(timestamp_ms), Fraction(1, 1000)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


def encode_image(image, image_format, **options):
    stream = io.BytesIO()
    image.save(stream, image_format, **options)
    return stream.getvalue()


def write_file(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def build_tar(members, compression=""):
    """`members` are (name, bytes)."""
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode=f"w:{compression}") as archive:
        for name, data in members:
            header = tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return stream.getvalue()


def build_zip(members):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members:
            archive.writestr(name, data)
    return stream.getvalue()


def write_image(path, size_hw=(60, 80)):
    """Write a noise image, seeded by `path`."""
    pixels = np.random.default_rng(list(str(path).encode())).integers(256, size=size_hw, dtype=np.uint8)
    return write_file(path, encode_image(Image.fromarray(pixels), "PNG" if path.suffix == ".png" else "JPEG"))


def write_mat(path, **variables):
    stream = io.BytesIO()
    savemat(stream, variables)
    return write_file(path, stream.getvalue())


def build_structs(field, values):
    """Build a MATLAB cell array of structs with one field."""
    cells = np.empty(len(values), dtype=object)
    cells[:] = [{field: np.asarray(value, dtype=float)} for value in values]
    return cells


def write_shanghaitech(root, points_xy, split="train", number=1, size_hw=(60, 80), label_directory="ground_truth"):
    write_image(root / f"{split}_data/images/IMG_{number}.jpg", size_hw)
    return write_mat(
        root / f"{split}_data/{label_directory}/GT_IMG_{number}.mat", image_info=build_structs("location", [points_xy])
    )


def read_rows(directory, **kernel):
    return [build_density_row(entry, KernelConfig(**kernel))[0] for entry in discover_dataset(str(directory))[0]]


def write_table(source, directory, **kernel):
    """Write a density table without Ray."""
    rows = read_rows(source, **kernel)
    for index, start in enumerate(range(0, len(rows), 5)):
        density_writer.write_rows(str(directory), index, rows[start : start + 5], KernelConfig(**kernel))
    density_writer.write_marker(str(directory), KernelConfig(**kernel), len(rows))
    return directory


def build_count_row(uri, **overrides):
    row = {"uri": uri, "version": "1", "model": "earlier", "weights_hash": "w", "settings_hash": "s", "count": 1.0}
    return row | {"scored_at": datetime(2027, 1, 1, tzinfo=UTC)} | overrides


def write_ucsd(root, frames_by_clip):
    """`frames_by_clip` maps a clip's number to its first frames, as (image, heads). The ROI is the left half."""
    for clip, frames in frames_by_clip.items():
        for number, (image, _) in enumerate(frames, 1):
            name = f"ucsdpeds/vidf/vidf1_33_00{clip}.y/vidf1_33_00{clip}_f{number:03d}.png"
            write_file(root / name, encode_image(image.convert("L"), "PNG"))
        locations = [np.column_stack([np.add(heads, 0.5), np.ones(len(heads))]) for _, heads in frames]
        write_mat(root / f"vidf-cvpr/vidf1_33_00{clip}_frame_full.mat", frame=build_structs("loc", locations))
    mask = np.zeros((image.height, image.width), np.uint8)
    mask[:, : image.width // 2] = 1
    write_mat(root / "vidf-cvpr/vidf1_33_roi_mainwalkway.mat", roi={"mask": mask})
    return root


def write_worldexpo(root, split, scene, frames):
    """`frames` are (image, heads). The ROI is the left half, and a meter spans 10 + y / 4 pixels."""
    for number, (image, heads) in enumerate(frames):
        name = f"{scene}_1-04-S20100821_{number:06d}"
        write_file(
            root / f"{split}_frame" / (scene if split == "test" else "") / f"{name}.jpg", encode_image(image, "JPEG")
        )
        write_mat(root / f"{split}_label/{scene}/{name}.mat", point_position=np.asarray(heads, dtype=float))
    width, height = image.size
    write_mat(
        root / f"{split}_label/{scene}/roi.mat",
        maskVerticesXCoordinates=np.array([[0], [width / 2], [width / 2], [0]]),
        maskVerticesYCoordinates=np.array([[0], [0], [height], [height]]),
    )
    write_mat(root / f"{split}_perspective/{scene}.mat", pMap=np.tile(10 + np.arange(height)[:, None] / 4, width))
    return root

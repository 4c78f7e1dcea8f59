"""Videos of people with known tracks, and a model that counts them exactly: each head is a red disc."""

import json

import av
import cv2
import numpy as np
import onnx.parser

from headcount.models.model_directory import build_model, save_model
from headcount.schemas.manifest import ModelConfig, Provenance

SIZE_HW = (128, 192)
CAMERA_SETTINGS = {"frame_wh": [192, 128], "lines": {"door": {"line_xy": [[96, 128], [96, 0]]}}}
_HEAD_RADIUS = 4
_HEAD_AREA = 49  # In pixels, of a disc of `_HEAD_RADIUS`.
_GRAPH = """
<ir_version: 9, opset_import: ["" : 18]>
heads (uint8[n, h, w, 3] pixels) => (float[n, 1, rows, columns] density)
<float[1, 3, 1, 1] redness = {{0.1, -0.1, 0}}, float[1] bias = {{-{threshold}}}, float zero = {{0}}, float one = {{1}},
 float scale = {{{scale}}}>
{{
    floats = Cast<to = 1>(pixels)
    planes = Transpose<perm = [0, 3, 1, 2]>(floats)
    scores = Conv(planes, redness, bias)
    mask = Clip(scores, zero, one)
    fractions = AveragePool<kernel_shape = [{stride}, {stride}], strides = [{stride}, {stride}]>(mask)
    density = Mul(fractions, scale)
}}
"""


def write_head_model(directory, stride=4, zoom=1):
    """Write a model that gives each head, drawn with `zoom`, a mass of 1."""
    graph = onnx.parser.parse_model(_GRAPH.format(threshold=8, stride=stride, scale=stride**2 / _HEAD_AREA / zoom**2))
    config = ModelConfig(architecture="tests:Heads", stride=stride, input_spec={"alignment": stride})
    weights = {"stride": np.array([stride], np.float32)}
    save_model(str(directory), build_model(config, weights, graph.SerializeToString(), Provenance(training_data="")))
    return directory


def draw_frame(heads_xy, size_hw=SIZE_HW, zoom=1):
    """Draw a person below each of `heads_xy`, on a textured background."""
    texture = np.random.default_rng(0).integers(130, 190, (size_hw[0] // 8, size_hw[1] // 8), np.uint8)
    rgb = cv2.cvtColor(cv2.resize(texture, size_hw[::-1]), cv2.COLOR_GRAY2RGB)
    heads_xy = np.rint(np.reshape(heads_xy, (-1, 2))).astype(int).tolist()
    for index, (x, y) in enumerate(heads_xy):
        cv2.rectangle(rgb, (x - 4, y + 4), (x + 4, y + 20), (20 + index * 37 % 80,) * 3, -1)
    for head_xy in heads_xy:
        cv2.circle(rgb, head_xy, _HEAD_RADIUS, (230, 50, 50), -1)
    return cv2.resize(rgb, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_NEAREST)


def draw_frames(get_heads_xy, duration_seconds, fps=6, **options):
    return [draw_frame(get_heads_xy(index / fps), **options) for index in range(round(duration_seconds * fps))]


def locate_walkers(seconds):
    """Two people cross the door in, at 2 s and 4 s, and one crosses it out, at 3 s."""
    return [(96 + 35 * (seconds - 2), 20), (96 + 30 * (seconds - 4), 60), (96 - 35 * (seconds - 3), 95)]


def build_crowd(seed, left, right, top=8, bottom=120):
    grid_xy = np.stack(np.meshgrid(np.arange(left, right, 14), np.arange(top, bottom, 14)), axis=-1).reshape(-1, 2)
    return grid_xy + np.random.default_rng(seed).integers(-5, 6, grid_xy.shape)


def write_video(path, frames, fps=6):
    path.parent.mkdir(parents=True, exist_ok=True)
    height, width = frames[0].shape[:2]
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264rgb", fps, {"crf": "0", "preset": "ultrafast"}, pix_fmt="rgb24")
        stream.codec_context.width, stream.codec_context.height = width, height
        for rgb in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(rgb)))
        container.mux(stream.encode())
    return path


def write_cameras(path, **cameras):
    """Write a cameras file. Each keyword is a camera, with the keys that it adds to `CAMERA_SETTINGS`."""
    entries = {name: CAMERA_SETTINGS | settings for name, settings in (cameras or {"north": {}}).items()}
    path.write_text(json.dumps({"cameras": entries}))
    return path

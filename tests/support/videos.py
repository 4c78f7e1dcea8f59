"""Test videos. Each frame encodes its index as a pattern of black and white blocks."""

import av
import numpy as np


def generate_frames(frame_count):
    texture = np.random.default_rng(0).integers(256, size=(32, 64, 3), dtype=np.uint8)
    for index in range(frame_count):
        bits = (255 * (index >> np.arange(16) & 1)).astype(np.uint8).reshape(2, 8, 1).repeat(8, 0).repeat(8, 1)
        yield np.vstack([bits.repeat(3, 2), np.roll(texture, index, 1)])


def read_frame_index(rgb):
    return int((rgb[4:16:8, 4::8, 1].ravel() > 128) @ 2 ** np.arange(16))


def write_raw_stream(path, frames, container_format, codec, **options):
    """Write `frames` at a constant 10 frames per second, with a keyframe every 20."""
    with av.open(str(path), "w", format=container_format) as container:
        default_options = {"g": "20"} | ({"sc_threshold": "0"} if codec == "libx264" else {})
        stream = container.add_stream(codec, 10, default_options | options, width=64, height=48, pix_fmt="yuv420p")
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())
    return path


def remux_video(source_path, output_path, dropped_indices=(), offset_seconds=0):
    """Copy a video's packets, except those at `dropped_indices` in decode order, and shift their timestamps."""
    with av.open(str(source_path)) as source, av.open(str(output_path), "w") as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for index, packet in enumerate(source.demux(video=0)):
            if packet.size and index not in dropped_indices:
                offset = round(offset_seconds / packet.time_base)
                packet.stream, packet.pts, packet.dts = stream, packet.pts + offset, packet.dts + offset
                output.mux(packet)
    return output_path

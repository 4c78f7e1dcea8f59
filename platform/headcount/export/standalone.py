"""A model as one ONNX file for other programs, built from its stored graph without torch.

The file pads images and blends fixed-size tiles as `inference.tiling` does, so it accepts any image size.
"""

import math

import onnx

from headcount.errors import SettingsError
from headcount.export.graph_wrapper import DENSITY_OUTPUT, IMAGE_INPUT, wrap_graph
from headcount.inference.tiling import PADDING_VALUE
from headcount.models.model_directory import Model

_SIGNATURE = """
({image_input}) => (float[batch] count, {density_output}) <
    int64 scalar_zero = {{0}}, int64 scalar_one = {{1}}, int64 scalar_tile_size = {{{tile_size}}},
    int64 scalar_tile_step = {{{tile_step}}},
    int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] minus_one = {{-1}}, int64[2] origin = {{0, 0}},
    int64[1] stride = {{{stride}}}, int64[1] alignment = {{{alignment}}}, int64[1] tile_size = {{{tile_size}}},
    int64[1] cell_count = {{{cell_count}}}, float[{cell_count}] ramp = {{{ramp}}},
    int64[4] tile_batch_shape = {{-1, {tile_size}, {tile_size}, 3}},
    int64[5] leading_pads = {{0, 0, 0, 0, 0}}, uint8 padding_value = {{{padding_value}}},
    int64[2] spatial_axes = {{2, 3}}, int64[3] map_axes = {{1, 2, 3}},
    float[1, 3, 1, 1] luma_weights = {{0.299, 0.587, 0.114}}
>"""
_MEASURE_SIZE = """
    size = Shape <start = 1, end = 3> (image)
    negative_size = Neg(size)
    stride_padding = Mod(negative_size, stride)
    rounded_size = Add(size, stride_padding)
    map_size = Div(rounded_size, stride)
"""
_PAD = """
    alignment_padding = Mod(negative_size, alignment)
    aligned_size = Add(size, alignment_padding)
    padded_size = Max(aligned_size, tile_size)
    padding = Sub(padded_size, size)
    pads = Concat <axis = 0> (leading_pads, padding, zero)
    padded = Pad(image, pads, padding_value)
"""
# Defines, along one axis, each tile's pixel indices and the matrix that blends the tiles' cells into the map's.
_PLAN_TILES = """
    {axis}_length = Gather(padded_size, {index})
    {axis}_max_offset = Sub({axis}_length, scalar_tile_size)
    {axis}_offset_limit = Add({axis}_max_offset, scalar_tile_step)
    {axis}_rounded_offset = Sub({axis}_offset_limit, scalar_one)
    {axis}_last_tile = Div({axis}_rounded_offset, scalar_tile_step)
    {axis}_tile_count = Add({axis}_last_tile, scalar_one)
    {axis}_tile_indices = Range(scalar_zero, {axis}_tile_count, scalar_one)
    {axis}_numerators = Mul({axis}_tile_indices, {axis}_max_offset)
    {axis}_gap_count = Max({axis}_last_tile, scalar_one)
    {axis}_denominator = Mul({axis}_gap_count, alignment)
    {axis}_float_numerators = Cast <to = 1> ({axis}_numerators)
    {axis}_float_denominator = Cast <to = 1> ({axis}_denominator)
    {axis}_exact_units = Div({axis}_float_numerators, {axis}_float_denominator)
    {axis}_rounded_units = Round({axis}_exact_units)
    {axis}_units = Cast <to = 7> ({axis}_rounded_units)
    {axis}_offsets = Mul({axis}_units, alignment)
    {axis}_offset_column = Unsqueeze({axis}_offsets, one)
    {axis}_tile_range = Range(scalar_zero, scalar_tile_size, scalar_one)
    {axis}_pixel_indices = Add({axis}_offset_column, {axis}_tile_range)

    {axis}_cell_pixels = Slice({axis}_pixel_indices, zero, tile_size, one, stride)
    {axis}_cell_indices = Div({axis}_cell_pixels, stride)
    {axis}_map_length = Gather(map_size, {index})
    {axis}_map_range = Range(scalar_zero, {axis}_map_length, scalar_one)
    {axis}_new_axes = Concat <axis = 0> (one, minus_one)
    {axis}_map_indices = Unsqueeze({axis}_map_range, {axis}_new_axes)
    {axis}_is_match = Equal({axis}_map_indices, {axis}_cell_indices)
    {axis}_matches = Cast <to = 1> ({axis}_is_match)
    {axis}_tile_weights = Mul({axis}_matches, ramp)
    {axis}_weights = Flatten({axis}_tile_weights)
    {axis}_weight_sums = ReduceSum({axis}_weights, one)
    {axis}_blend = Div({axis}_weights, {axis}_weight_sums)
"""
_EXTRACT_TILES = """
    tile_rows = Gather <axis = 1> (padded, y_pixel_indices)
    interleaved_tiles = Gather <axis = 3> (tile_rows, x_pixel_indices)
    tile_grid = Transpose <perm = [0, 1, 3, 2, 4, 5]> (interleaved_tiles)
    tiles = Reshape(tile_grid, tile_batch_shape)
"""
_CONVERT_TO_LUMA = """
    float_rgb = Cast <to = 1> ({pixels})
    planar_rgb = Transpose <perm = [0, 3, 1, 2]> (float_rgb)
    luma = Conv(planar_rgb, luma_weights)
    rounded_luma = Round(luma)
    network_input = Cast <to = 2> (rounded_luma)
"""
_CROP = "density = Slice(clamped, origin, map_size, spatial_axes)"
_BLEND_TILES = """
    grid_size = Shape <end = 3> (tile_grid)
    grid_shape = Concat <axis = 0> (grid_size, cell_count, cell_count)
    density_grid = Reshape(clamped, grid_shape)
    interleaved_density = Transpose <perm = [0, 1, 3, 2, 4]> (density_grid)
    mosaic_width = Shape <start = 1> (x_blend)
    mosaic_shape = Concat <axis = 0> (zero, one, minus_one, mosaic_width)
    mosaic = Reshape(interleaved_density, mosaic_shape)
    blended_rows = MatMul(y_blend, mosaic)
    x_blend_transposed = Transpose(x_blend)
    density = MatMul(blended_rows, x_blend_transposed)
"""


def build_standalone_graph(model: Model) -> bytes:
    """Return a graph from `image`, uint8 RGB of shape (batch, height, width, 3), to `count` and `density`."""
    if model.manifest.network.perspective:
        raise SettingsError(f"{model.name} resizes each band of a frame by its perspective, which one graph cannot do")
    spec, stride = model.manifest.network.input_spec, model.manifest.network.stride
    cell_count = (spec.tile_size or stride) // stride
    signature = _SIGNATURE.format(
        image_input=IMAGE_INPUT,
        density_output=DENSITY_OUTPUT,
        stride=stride,
        alignment=math.lcm(spec.alignment, stride) if spec.tile_size else spec.alignment,
        tile_size=spec.tile_size or 0,
        tile_step=spec.tile_step or spec.tile_size or 0,
        cell_count=cell_count,
        ramp=", ".join(str(min(index + 1, cell_count - index)) for index in range(cell_count)),
        padding_value=PADDING_VALUE,
    )
    preprocessing, pixels = _MEASURE_SIZE, "image"
    if spec.tile_size or spec.alignment > 1:
        preprocessing, pixels = preprocessing + _PAD, "padded"
    if spec.tile_size:
        plans = _PLAN_TILES.format(axis="y", index="scalar_zero") + _PLAN_TILES.format(axis="x", index="scalar_one")
        preprocessing, pixels = preprocessing + plans + _EXTRACT_TILES, "tiles"
    preprocessing += (_CONVERT_TO_LUMA if spec.channels == 1 else "network_input = Identity({pixels})").format(
        pixels=pixels
    )
    postprocessing = f"""
        clamped = Relu(network_output)
        {_BLEND_TILES if spec.tile_size else _CROP}
        count = ReduceSum <keepdims = 0> (density, map_axes)
    """
    standalone = wrap_graph(onnx.load_from_string(model.graph), signature, preprocessing, postprocessing)
    standalone.producer_name, standalone.producer_version = "headcount", ""
    standalone.doc_string = f"Upright RGB pixels to people in each image, and in each {stride}×{stride} cell."
    return bytes(standalone.SerializeToString())

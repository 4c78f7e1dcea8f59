"""The manifest of a model directory."""

import json
from typing import Any, Literal

from pydantic import Field, PositiveFloat

from headcount.schemas.validation import StrictModel

MODEL_FORMAT_VERSION = 2
MAX_RELATIVE_DRIFT = 0.0075
FULL_HD_PIXELS = 1920 * 1088  # Some encoders pad 1080 rows to a multiple of 16.
PYRAMID_BASE_PIXELS = 1_500_000  # The limit on the area of a pyramid's coarsest level.
ResizePolicy = Literal["none", "pyramid"]
ComputePrecision = Literal["int8", "bfloat16", "float32"]


class InputSpec(StrictModel):
    """The input sizes that a network accepts, in pixels."""

    alignment: int = Field(default=1, ge=1, description="Each side is padded to a multiple of this.")
    tile_size: int | None = Field(default=None, ge=16, description="The side of the only square that it accepts.")
    tile_step: int | None = Field(default=None, ge=8, description="The largest step between tiles. Default: tile_size.")
    pixels_per_meter: float | None = Field(
        default=None, gt=0, description="The scale that tiles are resized to, where the perspective is known."
    )
    max_tile_size: int = Field(default=1024, ge=16, description="The longest side that is processed without tiling.")
    tile_alignment: int = Field(default=1, ge=1, description="Tiles start at multiples of this: its coarsest stride.")
    context: int = Field(default=64, ge=0, description="The margin around a cell that can affect its value.")
    min_crop_size: int = Field(default=16, ge=1, description="The smallest useful training crop.")
    max_single_scale_pixels: int = Field(
        default=PYRAMID_BASE_PIXELS, ge=1, description="The largest area that the 'pyramid' policy does not resize."
    )
    upscale_factor: float = Field(
        default=1, ge=1, le=2, description="Above 1, an image whose heads merge is counted again at this scale."
    )
    channels: Literal[1, 3] = Field(default=3, description="1 if its graph takes ITU-R 601 luma instead of RGB.")


class ModelConfig(StrictModel):
    """Everything except the weights that determines a model's counts."""

    architecture: str = Field(description='A bundled architecture, or "package.module:Class".')
    model_kwargs: dict[str, Any] = Field(default_factory=dict, description="The arguments of the network's class.")
    stride: int = Field(ge=1, description="Pixels along the side of a cell of the density map.")
    input_spec: InputSpec = InputSpec()
    resize_policy: ResizePolicy = Field(
        default="none",
        description="'none' counts each image at its own size; 'pyramid' selects a large image's scale by head size.",
    )
    perspective: tuple[PositiveFloat, PositiveFloat] | None = Field(
        default=None, description="The length of a meter at the top and bottom of one camera's frame, in frame heights."
    )


class Interval(StrictModel):
    """The prediction interval of a count n with an unresolved count d.

    It is n ± max(factor × ((n + 1) ^ power + unresolved_weight × d), 0.7 × (n + 1) ^ 0.5).
    """

    coverage: float = Field(gt=0, lt=1, description="The fraction of true counts that it should contain.")
    factor: float = Field(ge=0)
    power: float = Field(ge=0, le=2)
    unresolved_weight: float = Field(
        default=0, ge=0, description="The weight of density that does not form separate heads."
    )
    images: int = Field(description="The number of held-out images that it was calibrated on.")

    def get_bounds(self, count: float, unresolved_count: float = 0) -> tuple[float, float]:
        # Held-out images rarely show only a few people, and the fit alone would give those less than ±1.
        scale = (count + 1) ** self.power + self.unresolved_weight * unresolved_count
        half_width = max(self.factor * scale, 0.7 * (count + 1) ** 0.5)
        return max(0.0, count - half_width), count + half_width


class Provenance(StrictModel):
    """The origin of the weights."""

    training_data: str = Field(description="The datasets of this run, of the initial model and of any teacher.")
    training_images: int | None = Field(default=None, description="In the last run that changed the weights.")
    training_image_hashes: list[str] = Field(
        default_factory=list, description="The first 12 hexadecimal digits of each labelled training image's SHA-256."
    )
    started_from: str | None = Field(default=None, description="The weights hash of the model that was fine-tuned.")
    run_hash: str | None = Field(default=None, description="The hash of the recipe, the data and the initial model.")
    recipe: dict[str, Any] | None = None
    metrics: dict[str, float] = Field(default_factory=dict)


class Manifest(StrictModel):
    format_version: int = MODEL_FORMAT_VERSION
    network: ModelConfig
    interval: Interval | None = None
    provenance: Provenance
    weights_hash: str = Field(description="SHA-256 of weights.safetensors.")
    graph_hash: str = Field(description="SHA-256 of model.onnx.")
    int8_hash: str | None = Field(default=None, description="SHA-256 of int8.onnx, if there is one.")
    drift: dict[ComputePrecision, float] = Field(
        default_factory=dict, description="Each precision's mean relative difference from float32 on held-out images."
    )
    version_1_network: dict[str, Any] | None = Field(
        default=None, description="If the weights are in version 1's layout, that manifest's `network`."
    )

    def allows_precision(self, precision: ComputePrecision) -> bool:
        is_accurate = self.drift.get(precision, 0) <= MAX_RELATIVE_DRIFT
        return is_accurate and (precision != "int8" or self.int8_hash is not None)

    def get_method_key(self) -> str:
        """Return the model's part of a count table's `settings_hash`. Any change to this text recounts tables."""
        config, spec, interval = self.network, self.network.input_spec, self.interval
        sizes = [spec.alignment, spec.tile_size, spec.max_tile_size, spec.tile_alignment, spec.context, spec.channels]
        values = [config.architecture, sorted(config.model_kwargs.items()), config.stride, config.resize_policy, sizes]
        if spec.tile_step or config.perspective:
            values += [spec.tile_step, spec.pixels_per_meter, config.perspective]
        if spec.max_single_scale_pixels != PYRAMID_BASE_PIXELS:
            values.append(spec.max_single_scale_pixels)
        if spec.upscale_factor != 1:
            values.append(f"upscale_factor={spec.upscale_factor}")
        network_key = json.dumps(self.version_1_network or values, separators=(",", ":"))
        if interval is None:
            return f"{network_key} None"
        return (
            f"{network_key} coverage={interval.coverage} factor={interval.factor} power={interval.power} "
            f"images={interval.images}"
        ) + (f" unresolved_weight={interval.unresolved_weight}" if interval.unresolved_weight else "")

"""The tables of a recipe. A field's alias is its key in a recipe file, and its description is in the manual."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from headcount.schemas.validation import StrictModel


def _validate_range(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError(f"expected [minimum, maximum], not {list(bounds)}")
    return bounds


_Scale = Annotated[float, Field(ge=0.1, le=10)]
_Sigma = Annotated[float, Field(ge=0)]
ScaleRange = Annotated[tuple[_Scale, _Scale], AfterValidator(_validate_range)]
SigmaRange = Annotated[tuple[_Sigma, _Sigma], AfterValidator(_validate_range)]
Fraction = Annotated[float, Field(ge=0, le=1)]


class CropConfig(StrictModel):
    kind: Literal["random", "nine-patches", "multi-scale"] = Field(
        description="`random`; `nine-patches`, each half the image's width and height, on a 3×3 grid; or `multi-"
        "scale`, patches that overlap by half at scales 0.1 apart."
    )
    size: int = Field(ge=16, le=2048, description="A crop's side, in pixels.")
    scale_range: ScaleRange = Field(alias="scales", description="The range of enlargement.")
    flip: bool = Field(description="Whether to mirror half of the crops.")
    mosaic: bool = Field(
        default=False, description="Whether other images fill the part of a crop that a small image leaves."
    )
    max_stretch: float = Field(
        default=1, ge=1, le=2, description="The largest factor by which one axis is enlarged and the other shrunk."
    )
    tilt_probability: Fraction = Field(default=0, description="The probability of a tilt of about 8°.")
    rotation_probability: Fraction = Field(default=0, description="The probability of a rotation by 90°, 180° or 270°.")
    lighting_jitter: Fraction = Field(alias="lighting", description="How far brightness and contrast vary.")
    color_jitter: Fraction = Field(default=0, alias="colour", description="How far saturation, tint and gamma vary.")
    degradation_probability: Fraction = Field(
        default=0, alias="damage", description="The probability of each of blur, noise and JPEG compression."
    )
    recolor_probability: Fraction = Field(
        default=0, alias="recolour", description="The probability of swapped colors, lightened shadows or inversion."
    )
    texture_probability: float = Field(
        default=0,
        ge=0,
        lt=1,
        alias="textures",
        description="The fraction of crops that are replaced by procedural textures, with a count of 0. Above 0, "
        "smooth crops of negative images get one too.",
    )
    repeat_probability: Fraction = Field(
        default=0,
        description="The probability that patches of a negative image are shrunk and repeated, in rows or as "
        "scattered discs.",
    )
    thinning_probability: Fraction = Field(
        default=0,
        description="The probability that random people in a crowd are replaced by pixels of a negative image. It "
        "needs such images.",
    )
    importance_exponent: Fraction = Field(
        alias="focus",
        description="The importance-sampling exponent for crowded crops. Their loss weight compensates, so the "
        "loss stays unbiased.",
    )
    sparsity_exponent: Fraction = Field(
        default=0,
        alias="sparse",
        description="The exponent that oversamples sparse crops, without compensation. At 1, errors are relative "
        "to the count.",
    )
    negative_weight: float = Field(
        default=1,
        ge=1,
        alias="empty",
        description="The loss weight of negative images, those without people. Above 1, they are also flipped, "
        "recolored and shrunk. A high value costs accuracy on crowds.",
    )
    count_histogram: tuple[Fraction, ...] = Field(
        default=(),
        max_length=7,
        description="The fraction of crops in each bin of count c, min(6, floor(2 ln(c + 1))). Adaptation by "
        "retrieval sets it.",
    )


class OptimizerConfig(StrictModel):
    name: Literal["adamw", "soap", "sgd"] = Field(
        description="`soap`, which is Adam in the eigenbasis of the gradient's covariance; `adamw`; or `sgd`, "
        "with momentum 0.9."
    )
    learning_rate: float = Field(gt=0, description="For SOAP, a step's size as a fraction of its kernel's norm.")
    bias_learning_rate: float = Field(
        gt=0, alias="bias_rate", description="With SOAP, Adam's rate for biases and heads."
    )
    backbone_lr_multiplier: float = Field(
        default=1,
        gt=0,
        alias="pretrained_share",
        description="The multiplier of a pretrained backbone's rate, also in fine-tuning.",
    )
    layer_decay: float = Field(
        default=1, gt=0, le=1, description="A further multiplier for each block of the backbone before its last."
    )
    weight_decay: float = Field(ge=0, description="For AdamW and SGD.")
    decay_fraction: Fraction = Field(
        alias="decay_share",
        description="The last fraction of the joint stage, in which the rate falls to zero. Each stage starts "
        "with a short warm-up.",
    )
    max_gradient_norm: float = Field(default=0, ge=0, description="Above 0, gradients are clipped to this norm.")


class DatasetConfig(StrictModel):
    """The sampling weight of one dataset, and its overrides of the recipe's ranges."""

    weight: float = Field(
        ge=0,
        description="The dataset's relative fraction of the crops; 0 excludes it. If any dataset has a weight, "
        "all need one. Otherwise images are drawn in proportion to their pixels.",
    )
    scale_range: ScaleRange | None = Field(default=None, alias="scales", description="Replaces `crops.scales`.")
    sigma_range: SigmaRange | None = Field(default=None, description="Replaces `sigma_range`.")


class DistillationConfig(StrictModel):
    teacher: str = Field(description="The model whose map of each crop is a second target.")
    unlabelled_images: str | None = Field(
        default=None, description="A directory of images, which form the dataset `unlabelled`."
    )
    label_weight: float = Field(default=1, ge=0, description="The weight of the labels' loss.")
    feature_weight: float = Field(
        default=0, ge=0, description="The weight of the squared error between the two networks' features."
    )
    batch_fraction: float = Field(
        default=1,
        gt=0,
        le=1,
        description="The fraction of each batch that the teacher sees. The other crops come from labelled images only.",
    )
    repeat_steps: int = Field(
        default=0,
        ge=0,
        description="Above 0, the teacher's crops repeat after this many steps, with new photometric "
        "augmentation. Its outputs stay in memory, so it runs once for each crop.",
    )

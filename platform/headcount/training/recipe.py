"""Recipes: every setting of a training run, as data. A field's alias is its key in a recipe file."""

import tomllib
from importlib.resources import files
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from headcount import storage
from headcount.errors import SettingsError
from headcount.models.registry import validate_architecture
from headcount.schemas.manifest import ModelConfig, ResizePolicy
from headcount.schemas.validation import StrictModel, format_unknown_name_error, normalize_keys
from headcount.storage.config_files import read_config_file
from headcount.training.recipe_tables import (
    CropConfig,
    DatasetConfig,
    DistillationConfig,
    Fraction,
    OptimizerConfig,
    SigmaRange,
)

_MCNN_COLUMNS = ("large", "medium", "small")
_ARCHITECTURES_WITH_MCNN_DEFAULTS = ("mcnn", "mobilenet")
_ROOT_RECIPE = "base"


class Recipe(StrictModel):
    description: str = Field(description="One line for `headcount recipes`.")
    architecture: str = Field(description="A bundled architecture, or `package.module:Class`.")
    model_kwargs: dict[str, Any] = Field(
        default_factory=dict, description="A table of arguments for the network's class."
    )
    pretrained: str | None = Field(
        default=None, description="A timm model's name on huggingface.co, or a copy of its `.safetensors` file."
    )
    resize_policy: ResizePolicy = Field(default="none", description="`none` or `pyramid`.")
    passes: float = Field(gt=0, description="The length, in passes over the training images' pixels.")
    min_steps: int = Field(
        default=0,
        ge=0,
        alias="least_steps",
        description="The minimum length, for small datasets. `--passes` cancels it.",
    )
    batch_size: int = Field(ge=1, alias="batch", description="Crops in one step, over all workers.")
    seed: int = Field(ge=0, description="The seed of every random choice.")
    validation_fraction: float = Field(
        ge=0,
        lt=1,
        alias="validation_share",
        description="The fraction of each dataset that is held out. 0 trains on every image.",
    )
    min_validation_images: int = Field(
        default=1,
        ge=1,
        alias="least_validation_images",
        description="The minimum that is held out, up to a quarter of the images.",
    )
    keep_initial_if_better: bool = Field(
        default=True,
        alias="fall_back",
        description="Whether fine-tuning keeps the old weights if they validate better.",
    )
    columns: tuple[Literal["large", "medium", "small"], ...] = Field(
        description="Any of MCNN's `large`, `medium` and `small`; none for another architecture."
    )
    output_activation: Literal["softplus", "relu"] = Field(
        description="`softplus` or `relu`, for `mcnn` and `mobilenet`."
    )
    column_stage_fraction: float = Field(
        ge=0, lt=1, alias="column_share", description="The fraction of the steps in which the columns train alone."
    )
    batch_norm_fraction: Fraction = Field(
        alias="norm_share",
        description="The fraction of the steps in which batch norm uses each batch's statistics. It is then "
        "frozen, which lets the network learn absolute densities.",
    )
    mixed_precision: bool = Field(description="Whether to use bfloat16 where the hardware has it.")
    compile: bool = Field(default=False, description="Whether to use `torch.compile` on a GPU.")
    quantize: bool = Field(default=True, description="Whether to end by making the int8 graph.")
    layers: Literal["all", "last-two"] = Field(description="`all` or `last-two`.")
    loss: str = Field(
        pattern=r"^(poisson|squared|count|[\w.]+:[\w.]+)$",
        description="`poisson`, on cells, plus half the absolute error of blocks of 8×8 and 32×32 cells; "
        "`squared`, the paper's; `count`, on a crop's total alone; or an import path.",
    )
    target: Literal["gaussian", "posterior"] = Field(
        default="gaussian",
        description="`gaussian`; or `posterior`, in which each head's Gaussian is a prior, multiplied by the "
        "prediction and normalized. With `poisson`, that marginalizes over the head's position.",
    )
    loss_switches: int = Field(
        default=0,
        ge=0,
        multiple_of=2,
        description="How often training switches between the map's loss and the count head's. It is even, so that"
        " training ends on the map.",
    )
    count_exponent: Fraction = Field(
        default=0,
        description="Each crop's loss is divided by (its count + 5) to this power, so that dense crops do not "
        "dominate.",
    )
    sigma_range: SigmaRange = Field(
        description="Limits on the table's σ, in pixels. The adaptive kernel would spread a lone person far "
        "beyond the head."
    )
    crops: CropConfig
    optimizer: OptimizerConfig = Field(alias="optimiser")
    datasets: dict[str, DatasetConfig] = Field(default_factory=dict)
    distillation: DistillationConfig | None = None

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        validate_architecture(self.architecture)
        if (self.architecture == "mcnn") != bool(self.columns) or (self.column_stage_fraction and not self.columns):
            raise ValueError("MCNN needs columns, and other architectures need columns = [] and column_share = 0")
        if self.columns != tuple(name for name in _MCNN_COLUMNS if name in self.columns):
            raise ValueError(f"columns must be unique, and in the order {', '.join(_MCNN_COLUMNS)}")
        if self.crops.mosaic and self.crops.kind != "random":
            raise ValueError(f"crops.mosaic needs crops.kind = 'random', not {self.crops.kind!r}")
        if self.crops.count_histogram and not sum(self.crops.count_histogram):
            raise ValueError("crops.count_histogram needs a bin above 0")
        return self

    def get_model_kwargs(self) -> dict[str, Any]:
        """Return `model_kwargs`, plus the top-level keys that are arguments of this architecture."""
        kwargs: dict[str, Any] = {"columns": list(self.columns)} if self.columns else {}
        if self.architecture in _ARCHITECTURES_WITH_MCNN_DEFAULTS:
            kwargs["output_activation"] = self.output_activation
        return kwargs | self.model_kwargs

    def get_teacher_step(self, step: int) -> int:
        """Return the first step at which the teacher sees the same crops as at `step`."""
        return step % self.distillation.repeat_steps if self.distillation and self.distillation.repeat_steps else step

    def configure_finetuning(self, config: ModelConfig) -> Self:
        """Return the recipe for continuing from a trained network: one stage, with frozen batch norm statistics."""
        is_mcnn = config.architecture == "mcnn"
        return self.model_copy(
            update={
                "architecture": config.architecture,
                "model_kwargs": config.model_kwargs,
                "columns": tuple(config.model_kwargs.get("columns", _MCNN_COLUMNS)) if is_mcnn else (),
                "output_activation": config.model_kwargs.get("output_activation", "softplus"),
                "resize_policy": config.resize_policy,
                "column_stage_fraction": 0.0,
                "batch_norm_fraction": 0.0,
                "pretrained": None,
            }
        )

    def fit_crop_size(self, config: ModelConfig) -> Self:
        """Return the recipe with a crop size that the network accepts."""
        spec = config.input_spec
        if spec.tile_size and self.crops.kind == "nine-patches":
            raise SettingsError(
                f"crops.kind = 'nine-patches' is incompatible with a network with tile_size={spec.tile_size}"
            )
        size = spec.tile_size or max(self.crops.size, spec.min_crop_size)
        return self.model_copy(update={"crops": self.crops.model_copy(update={"size": size})})


def list_recipe_names() -> list[str]:
    entries = (files("headcount.training") / "recipes").iterdir()
    return sorted(entry.name.removesuffix(".toml") for entry in entries if entry.name.endswith(".toml"))


def load_recipe(name: str, **overrides: Any) -> Recipe:
    """Load a bundled recipe or a TOML file. `overrides` are recipe keys; those that are None are ignored."""
    overrides = {key: value for key, value in overrides.items() if value is not None}
    if "passes" in overrides:
        overrides.setdefault("least_steps", 0)
    return Recipe.validate_settings(_merge_tables(_read_values(name), overrides), f"recipe {name}")


def _read_values(name: str) -> dict[str, Any]:
    if name in list_recipe_names():
        values = tomllib.loads((files("headcount.training") / "recipes" / f"{name}.toml").read_text("utf-8"))
    elif name.lower().endswith(".toml"):
        values = normalize_keys(read_config_file(storage.resolve_uri(name)))
        if not values:
            raise SettingsError(f"the recipe {name} is empty; expected at least one key, such as extends")
        for key in ("crops", "optimiser", "distillation"):
            if isinstance(values.get(key), dict):
                values[key] = normalize_keys(values[key])
    else:
        raise SettingsError(format_unknown_name_error("recipe", name, list_recipe_names()))
    if name == _ROOT_RECIPE:
        return values
    has_mcnn_defaults = values.get("architecture", "mcnn") in _ARCHITECTURES_WITH_MCNN_DEFAULTS
    parent = str(values.pop("extends", "default" if has_mcnn_defaults else _ROOT_RECIPE))
    if parent not in list_recipe_names():
        raise SettingsError(f"{name}: extends: {format_unknown_name_error('recipe', parent, list_recipe_names())}")
    return _merge_tables(_read_values(parent), values)


def _merge_tables(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    merged = base | overrides
    for key, value in overrides.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            merged[key] = _merge_tables(base[key], value)
    return merged

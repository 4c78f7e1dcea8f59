"""Parameters that several commands share. An explicit `name` is a released flag, variable and config key."""

from typing import Annotated, Literal

from cyclopts import Parameter, validators

AT_LEAST_ONE = Parameter(validator=validators.Number(gte=1))

Model = Annotated[str, Parameter(help="A bundled model's name, or a model directory.")]
Models = Annotated[tuple[str, ...], Parameter(name="--model", show_default=False)]
Data = Annotated[str, Parameter(help="A density table, or images and their labels in a format that preprocess reads.")]
OutputDirectory = Annotated[str, Parameter(name="--out")]
File = Annotated[str, Parameter(name="--file")]
Dataset = Annotated[str | None, Parameter(help="Select only this dataset, such as shanghaitech-a.")]
Scene = Annotated[str | None, Parameter(help="Select only this scene.")]
Label = Annotated[
    list[str] | None,
    Parameter(
        negative=(),
        consume_multiple=False,
        help="The class of the heads, if the labels have several classes. Repeat it for more than one.",
    ),
]
Json = Annotated[bool, Parameter(name="--json", help="Print JSON lines, and nothing else, on stdout.")]
Overwrite = Annotated[bool, Parameter(help="Replace existing output.")]
Address = Annotated[
    str | None, Parameter(help="The Ray cluster to run on. By default RAY_ADDRESS, or an embedded Ray instance.")
]
Device = Annotated[Literal["auto", "cpu", "cuda"], Parameter(help="auto uses GPUs if there are any.")]
Precision = Annotated[
    Literal["auto", "float32"], Parameter(help="auto uses int8 or bfloat16 if the hardware and the model support it.")
]
MaxFailedFraction = Annotated[
    float,
    Parameter(
        name="--max-failed-share",
        help="Exit with status 1 if more than this fraction of the images fail.",
        validator=validators.Number(gte=0, lte=1),
    ),
]
DryRun = Annotated[bool, Parameter(help="Report the amount of work, and change nothing.")]
Zones = Annotated[str | None, Parameter(help="A TOML or JSON file of each camera's zones, masks and time settings.")]
Camera = Annotated[
    str | None, Parameter(help="The camera of every image. By default the zones file assigns cameras by path.")
]
FrameInterval = Annotated[
    float,
    Parameter(
        name="--every",
        help="Seconds between the frames that are sampled from a video.",
        validator=validators.Number(gte=0.001, lte=1e9),
    ),
]

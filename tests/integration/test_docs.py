"""The examples in the current documentation, and in that of release 0.1.0.

Every command is parsed by the CLI. Those that need no cloud, download or long run are also run on synthetic data.
"""

import os
import re
import shlex
import shutil
import tomllib
from contextlib import ExitStack, chdir
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest
from cyclopts import MissingArgumentError

import headcount as api
from headcount.cli import build_app
from headcount.cli.config import apply_config_sources, get_subcommands
from headcount.cli.reference import build_references
from headcount.datasets.synthetic import draw_scene, write_dataset
from headcount.training.recipe import load_recipe
from support.factories import encode_image, write_file, write_table, write_video

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "tests/fixtures/released/examples.md"]
DOCUMENTED_URL = "http://127.0.0.1:8000"
# Training and serving have their own tests. The other patterns are inputs that only a real dataset provides.
PARSE_ONLY = re.compile(
    r"^headcount (train|finetune|adapt|crossval|serve|watch|status|crossings|demo|model (import|quantize))|s3://|--address|cuda|UCSD|WorldExpo|UCF"
    r"|preprocess (?!ShanghaiTech)"
)
ZONES = """
timezone = "Europe/Berlin"
[cameras.north]
frame_wh = [160, 120]
zones.queue = { polygon_xy = [[0, 60], [80, 60], [80, 120], [0, 120]], area_m2 = 20 }
zones.gate = { polygon_xy = [[80, 0], [160, 0], [160, 120], [80, 120]], area_m2 = 40 }
"""


def list_code_blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


def list_block_commands():
    blocks = [block.replace("\\\n", " ") for page in PAGES for block in list_code_blocks(page, "sh")]
    return sorted({line for block in blocks for line in re.findall(r"(?m)^headcount [^#|>&\n]*[^#|>&\s]", block)})


def list_inline_commands():
    return sorted({command for page in PAGES for command in re.findall(r"`(headcount [^`\n]+)`", page.read_text())})


def split_command(command):
    return [token for token in shlex.split(command)[1:] if token != "OPTIONS"]


def parse_command(tokens):
    app = build_app()
    return app.parse_args(apply_config_sources(app, tokens), exit_on_error=False, print_error=False)[:2]


@pytest.fixture(scope="module")
def example_files(tmp_path_factory, embedded_ray):
    """A directory with the files that the examples name."""
    directory, rng = tmp_path_factory.mktemp("examples"), np.random.default_rng(0)
    image = draw_scene(rng, 20, (120, 160))[0]
    with chdir(directory):
        for name in ("crowd.jpg", "frame.jpg", "photo.jpg", "photos/1.jpg", "cameras/north/2027-01-31.jpg"):
            write_file(Path(name), encode_image(image, "JPEG"))
        for minute in range(3):
            write_file(Path(f"frames/north/20270131_180{minute}00.jpg"), encode_image(image, "JPEG"))
        write_video(Path("gate.mp4"), [np.asarray(image.convert("RGB"))] * 3, [0, 1000, 2000])
        write_file(Path("zones.toml"), ZONES)
        write_dataset(str(directory / "ShanghaiTech/part_A_final"), train=12, test=3, size_hw=(120, 160))
        write_table(directory / "ShanghaiTech", directory / "density")
        shutil.copytree("density", "density-10")
        shutil.copytree("ShanghaiTech/part_A_final", "labelled/north")
        for name in ("my-model", "north-model", "run"):
            shutil.copytree(files("headcount.models") / "bundled/mcnn-a", name)
        api.export_model("mcnn-a", "counter.onnx")
        api.count_archive("frames", "counts", model="mcnn-a", zones="zones.toml")
    return directory


@pytest.fixture
def workspace(example_files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(example_files, tmp_path / "workspace"))


def test_generated_references_are_current():
    for name, expected in build_references().items():
        assert (ROOT / "docs" / name).read_text() == expected, "run: python -m headcount.cli.reference docs"


def test_every_documented_command_parses():
    block_commands, errors = list_block_commands(), {}
    assert len(block_commands) > 30
    for command in (*block_commands, *list_inline_commands()):
        try:
            parse_command(split_command(command))
        except MissingArgumentError as error:
            if command in block_commands:  # Prose may name a command without its arguments.
                errors[command] = str(error)
        except Exception as error:
            errors[command] = str(error)
    assert errors == {}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_documented_toml_file_loads(page, tmp_path):
    command_names = get_subcommands(build_app()).keys()
    for block in list_code_blocks(page, "toml"):
        keys = tomllib.loads(block).keys()
        if "cameras" in keys:
            is_fragment = "frame_wh" not in block and "stream_url" not in block
            path = write_file(tmp_path / "zones.toml", "cameras.north.frame_wh = [640, 480]\n" * is_fragment + block)
            assert api.load_cameras(path)
        elif keys & command_names:
            assert parse_command(["count", "a.jpg", "--config", str(write_file(tmp_path / "config.toml", block))])
        else:
            assert load_recipe(str(write_file(tmp_path / "recipe.toml", block)))


@pytest.mark.usefixtures("workspace")
@pytest.mark.parametrize("command", [command for command in list_block_commands() if not PARSE_ONLY.search(command)])
def test_a_documented_command_runs(headcount, command):
    tokens = split_command(command)
    arguments = parse_command(tokens)[1].arguments
    output = arguments.get("output_uri") or arguments.get("output_directory")
    if output and Path(output).exists():  # Another example uses it as an input.
        Path(output).rename("previous-output")
    result = headcount(*tokens)
    assert result.status == 0, result.err
    assert Path(output).exists() if output else result.out


@pytest.mark.usefixtures("workspace")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if list_code_blocks(page, "python")], ids=lambda page: page.name
)
def test_a_documented_python_example_runs(page):
    namespace = {
        "points_xy": [(12.5, 8.0), (31.0, 24.5)],
        "size_hw": (48, 64),
        "pixels_per_metre": np.full((48, 64), 9),
    }
    environment = dict(os.environ)
    for block in list_code_blocks(page, "python"):
        source = block.replace("s3://bucket/", "")
        with ExitStack() as stack:
            if DOCUMENTED_URL in source:
                source = source.replace(DOCUMENTED_URL, stack.enter_context(api.serve_models(port=0, replicas=1)))
            code = compile(source, page.name, "exec")
            if "watch_cameras" not in source:  # It needs a live camera; tests/live runs it.
                exec(code, namespace)
    assert dict(os.environ) == environment

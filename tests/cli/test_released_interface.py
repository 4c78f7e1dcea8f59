"""The interface of release 0.1.0, which tests/fixtures/released records from that release's code."""

import json
from pathlib import Path

import pytest

import headcount
from headcount.cli import build_app
from headcount.cli.config import apply_config_sources, list_setting_keys
from headcount.schemas.cameras import CamerasFile
from headcount.training.recipe import Recipe
from support.factories import write_file

FIXTURES = Path(__file__).parents[1] / "fixtures/released"
COMMANDS = json.loads((FIXTURES / "commands.json").read_text())
NAMES = json.loads((FIXTURES / "names.json").read_text())


def parse_command(tokens):
    app = build_app()
    _, bound, _ = app.parse_args(apply_config_sources(app, tokens), exit_on_error=False, print_error=False)
    return bound.arguments


@pytest.mark.parametrize("command", COMMANDS)
def test_released_flags_positions_and_defaults_are_unchanged(command):
    command_app = build_app().parse_commands(command.split())[1][-1]
    arguments = {argument.name: argument for argument in command_app.assemble_argument_collection()}
    for flag, expected in COMMANDS[command].items():
        argument = arguments[flag]
        default = None if argument.required else repr(argument.field_info.default)
        if (command, flag) == ("evaluate", "--model"):  # Now repeatable.
            expected = expected | {"default": "('default',)"}
        assert set(expected["names"]) <= set(argument.names)
        assert (argument.index, default) == (expected["index"], expected["default"])
        assert flag.removeprefix("--").replace("-", "_") in list_setting_keys(command_app)


@pytest.mark.parametrize("command", [command for command, flags in COMMANDS.items() if flags])
def test_released_variables_and_config_keys_are_equivalent_to_their_flags(command, tmp_path, monkeypatch):
    special_values = {"--device": "cpu", "--precision": "float32", "--kernel": "fixed", "--layers": "last-two"}
    values = {
        flag: "true" if f"--no-{flag[2:]}" in description["names"] else special_values.get(flag, "1")
        for flag, description in COMMANDS[command].items()
    }
    expected = parse_command([*command.split(), *(f"{flag}={value}" for flag, value in values.items())])
    values_by_key = {flag.removeprefix("--").replace("-", "_"): value for flag, value in values.items()}

    config = write_file(tmp_path / "c.toml", "\n".join(f'{key} = "{value}"' for key, value in values_by_key.items()))
    assert parse_command([*command.split(), "--config", str(config)]) == expected
    for key, value in values_by_key.items():
        monkeypatch.setenv(f"HEADCOUNT_{key.upper()}", value)
    assert parse_command(command.split()) == expected


@pytest.mark.parametrize(("kind", "model"), [("recipe", Recipe), ("zones", CamerasFile)])
def test_documented_file_keys_exist(kind, model):
    schema = model.model_json_schema()
    keys = {key for definition in (schema, *schema["$defs"].values()) for key in definition.get("properties", {})}
    assert set(NAMES[kind]) - keys == set()


def test_released_python_names_exist():
    assert [getattr(headcount, name).__name__ for name in NAMES["python"]] == NAMES["python"]

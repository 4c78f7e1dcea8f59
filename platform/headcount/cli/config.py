"""Settings from HEADCOUNT_* variables and from a --config file. Flags take precedence over both.

A setting's key is its flag, such as `max_failed_share` for `--max-failed-share`, and not its parameter's name.
"""

import argparse
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

from cyclopts import App
from cyclopts.config import Dict

from headcount.errors import SettingsError

_PREFIX = "HEADCOUNT_"
# Kubernetes sets these in every pod, for any Service whose name starts with "headcount".
_KUBERNETES_VARIABLE = re.compile(r"_SERVICE_(HOST|PORT)|_PORT_\d+_(TCP|UDP)|_PORT=(tcp|udp)://")


def apply_config_sources(app: App, arguments: Sequence[str]) -> list[str]:
    """Set `app.config` for the command in `arguments`, and return the arguments without --config."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--config", default=os.environ.get(f"{_PREFIX}CONFIG"))
    try:
        namespace, tokens = parser.parse_known_args(arguments)
    except argparse.ArgumentError as error:
        raise SettingsError(str(error)) from None
    command_path, apps, _ = app.parse_commands(tokens)
    if not command_path or apps[-1].default_command is None or {"--help", "-h"} & set(tokens):
        return tokens
    sources = {f"a {_PREFIX} variable": _read_environment(app)}
    if namespace.config:
        sources[namespace.config] = _read_config_file(namespace.config, app, command_path[0])
    if any(sources.values()):
        keys = list_setting_keys(apps[-1])
        configs = []
        for source, values in sources.items():
            document = {key.replace("_", "-"): value for key, value in values.items() if key in keys}
            for name in reversed(command_path):
                document = {name: document}
            configs.append(Dict(document, source=source))
        app.config = configs
    return tokens


def get_subcommands(app: App) -> dict[str, App]:
    """Return the commands of `app` by name, without --help and --version."""
    return {name: app[name] for name in app if not name.startswith("-")}


def list_setting_keys(app: App) -> set[str]:
    """Return the keys of a command's settings, or of all its subcommands' settings."""
    if app.default_command is None:
        return {key for subcommand in get_subcommands(app).values() for key in list_setting_keys(subcommand)}
    arguments = app.assemble_argument_collection()
    return {argument.name.removeprefix("--").replace("-", "_") for argument in arguments if not argument.children}


def _read_environment(app: App) -> dict[str, Any]:
    variables = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_PREFIX) and value and not _KUBERNETES_VARIABLE.search(f"{name}={value}")
    }
    if variables:  # Listing the keys inspects every command, which would slow the start of each.
        known_names = {_PREFIX + key.upper() for key in (*list_setting_keys(app), "config")}
        _validate_names(variables, known_names, "variable", "the environment")
    return {name.removeprefix(_PREFIX).lower(): value for name, value in variables.items()}


def _read_config_file(path: str, app: App, command_name: str) -> dict[str, Any]:
    """Return the file's top-level settings, overridden by those in the table `command_name`."""
    from headcount import storage
    from headcount.schemas.validation import normalize_keys
    from headcount.storage.config_files import read_config_file

    keys_by_command = {name: list_setting_keys(command) for name, command in get_subcommands(app).items()}
    document = normalize_keys(read_config_file(storage.resolve_uri(path)))
    tables = {name: normalize_keys(value) for name, value in document.items() if isinstance(value, dict)}
    shared_settings = {name: value for name, value in document.items() if name not in tables}
    _validate_names(tables, set(keys_by_command), "table", path)
    _validate_names(shared_settings, set().union(*keys_by_command.values()), "setting", path)
    for name, table in tables.items():
        _validate_names(table, keys_by_command[name], "setting", f"{path}, [{name}]")
    return shared_settings | tables.get(command_name, {})


def _validate_names(names: Iterable[str], known_names: set[str], kind: str, source: str) -> None:
    for name in names:
        if name not in known_names:
            from headcount.schemas.validation import format_unknown_name_error

            raise SettingsError(f"{source}: {format_unknown_name_error(kind, name, sorted(known_names))}")

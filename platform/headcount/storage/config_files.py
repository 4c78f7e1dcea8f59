"""Parser for TOML and JSON configuration files."""

import json
import tomllib
from typing import Any

from headcount import storage
from headcount.errors import SettingsError


def read_config_file(uri: str) -> dict[str, Any]:
    return parse_config(storage.read_bytes(uri), uri)


def parse_config(data: bytes, source: str) -> dict[str, Any]:
    """Parse `data` as JSON if its file name `source` ends with .json, and as TOML otherwise."""
    format_name = "JSON" if source.lower().endswith(".json") else "TOML"
    try:
        text = data.decode("utf-8-sig")
        if format_name == "JSON":
            document = json.loads(text, object_pairs_hook=_reject_duplicate_keys)
        else:
            document = tomllib.loads(text)
    except UnicodeDecodeError:
        raise SettingsError(f"{source} is not UTF-8; save it with that encoding") from None
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"{source} is not valid {format_name}: {error}") from None
    if not isinstance(document, dict):
        raise SettingsError(f"{source}: expected a JSON object, got {type(document).__name__}")
    return document


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"duplicate key {key!r}")
        values[key] = value
    return values

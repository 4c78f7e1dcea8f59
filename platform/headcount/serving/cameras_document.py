"""Converts a cameras file to and from the document that the page edits. No path or URL in it is ever opened."""

import json
import re
from collections.abc import Mapping, MutableMapping
from contextlib import suppress
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from headcount.cameras.config import parse_cameras
from headcount.errors import SettingsError
from headcount.schemas.cameras import CamerasFile
from headcount.schemas.validation import normalize_keys
from headcount.storage.config_files import parse_config

type Document = dict[str, Any]
type KeyPath = tuple[str, ...]

_MOVED_COMMENT_PREFIX = "#\ue000"  # A private-use character.


def parse_document(data: bytes, file_name: str) -> Document:
    """Return the keys that the file sets, in their canonical spelling.

    Geometry is not validated, so that a file with a self-intersecting zone can be opened and corrected.
    """
    return _normalize_document(parse_config(data, file_name), file_name)


def format_document(
    document: Document, file_name: str, source_text: str = "", source_names: Mapping[KeyPath, str] | None = None
) -> str:
    """Validate `document` as `load_cameras` does, and return it as JSON or TOML, by the suffix of `file_name`.

    Only the differences from `source_text`, the file as it was opened, are applied to it. That keeps comments, and the
    order of zones, which is part of a camera's fingerprint. `source_names` maps the path of a renamed table to its
    name in `source_text`.
    """
    parse_cameras(document, file_name)
    edited = _normalize_document(document, file_name) or {"cameras": {}}  # An empty TOML file is refused.
    is_json = file_name.lower().endswith(".json")
    serialize = _serialize_json if is_json else _serialize_toml
    if source_text:
        original = parse_document(source_text.encode(), file_name)
        # tomlkit cannot edit every layout, such as a renamed dotted key. Such a file is written anew.
        with suppress(TOMLKitError, SettingsError, ValueError, LookupError):
            source = json.loads(source_text) if is_json else _parse_toml(source_text)
            _apply_changes(source, original, edited, source_names or {}, ())
            if parse_document((text := serialize(source)).encode(), file_name) == edited:
                return text
    return serialize(edited)


def _normalize_document(document: Document, file_name: str) -> Document:
    cameras_file = CamerasFile.validate_settings(document, file_name)
    normalized: Document = _convert_integral_floats(
        cameras_file.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    )
    return normalized


def _convert_integral_floats(value: Any) -> Any:
    match value:
        case dict():
            return {key: _convert_integral_floats(item) for key, item in value.items()}
        case list():
            return [_convert_integral_floats(item) for item in value]
        case float() if value.is_integer():
            return int(value)
    return value


def _apply_changes(
    table: MutableMapping[str, Any],
    original: Document,
    edited: Document,
    source_names: Mapping[KeyPath, str],
    path: KeyPath,
) -> None:
    """Change `table`, whose normalized content is `original`, so that its normalized content is `edited`."""
    new_names = {source_names[*path, key]: key for key in edited if (*path, key) in source_names}
    for key in original.keys() - new_names.keys():
        if key not in edited or key in new_names.values():
            del table[_find_key(table, key)], original[key]
    if new_names:  # Every key is inserted again, so that a renamed key keeps its position.
        for key, value in [(key, table.pop(key)) for key in list(table)]:
            table[new_names.get(key, key)] = value
        original = {new_names.get(key, key): value for key, value in original.items()}
    for key, value in edited.items():
        if key not in original:
            table[key] = value
        elif isinstance(value, dict):
            _apply_changes(table[_find_key(table, key)], original[key], value, source_names, (*path, key))
        elif value != original[key]:
            table[_find_key(table, key)] = value


def _find_key(table: Mapping[str, Any], key: str) -> str:
    """Return the spelling of the canonical `key` in `table`, such as Frame-WH for frame_wh."""
    return key if key in table else str(normalize_keys({spelling: spelling for spelling in table})[key])


def _parse_toml(text: str) -> tomlkit.TOMLDocument:
    """Parse `text` with each table's heading comment moved below its header, where it is deleted with the table.

    tomlkit would attach the comment to the previous table. A comment at the start of the file is not moved.
    """
    lines = text.split("\n")
    comment_count = 0
    for index, line in enumerate(lines[:-1]):
        if line.startswith("[") and comment_count < index:
            start = index - comment_count
            lines[start : index + 1] = [line, *(_MOVED_COMMENT_PREFIX + comment for comment in lines[start:index])]
        comment_count = comment_count + 1 if line.startswith("#") else 0
    return tomlkit.parse("\n".join(lines))


def _serialize_toml(document: Mapping[str, Any]) -> str:
    moved_comments = f"^(.*\n)((?:{_MOVED_COMMENT_PREFIX}.*\n)+)"
    text = re.sub(moved_comments, r"\2\1", tomlkit.dumps(document), flags=re.MULTILINE)
    return re.sub(f"^{_MOVED_COMMENT_PREFIX}", "", text, flags=re.MULTILINE)


def _serialize_json(value: Any, indent: str = "") -> str:
    """Indent objects, and write each array on one line, so that a polygon is one line."""
    if not isinstance(value, dict) or not value:
        return json.dumps(value, ensure_ascii=False)
    inner = f"{indent}  "
    members = (f"{inner}{_serialize_json(key)}: {_serialize_json(item, inner)}" for key, item in value.items())
    return f"{{\n{',\n'.join(members)}\n{indent}}}" + ("" if indent else "\n")

"""Validation shared by settings and stored documents."""

import re
from collections.abc import Mapping
from difflib import get_close_matches
from types import NoneType
from typing import Annotated, Any, Self, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from headcount.errors import FormatError, SettingsError


class StrictModel(BaseModel):
    """A frozen model that rejects unknown keys.

    A field with `Field(alias=...)` accepts either its alias or its attribute name. Errors suggest the alias, and
    `model_dump()` writes it, so renaming an attribute changes no file.
    """

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        defer_build=True,
        validate_by_name=True,
        serialize_by_alias=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _validate_keys(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        keys_by_name = {name: field.alias or name for name, field in cls.model_fields.items()}
        fields_by_key = {keys_by_name[name]: field for name, field in cls.model_fields.items()}
        known_keys = list(fields_by_key)
        validated: dict[str, Any] = {}
        for name, value in normalize_keys(values).items():
            key = name if name in known_keys else keys_by_name.get(name)
            if key is None:
                raise ValueError(format_unknown_name_error("key", name, known_keys))
            if key in validated:
                raise ValueError(f"the key {key!r} is given twice, under its alias and its attribute name")
            if _contains_bool(value) and _is_numeric(fields_by_key[key].annotation):  # pydantic would read true as 1.
                raise ValueError(f"{key}: expected a number, not a boolean")
            validated[key] = value
        return validated

    @classmethod
    def validate_settings(cls, values: Mapping[str, Any], source: str) -> Self:
        """Validate `values`. On failure, raise a SettingsError whose message starts with `source`."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise SettingsError(f"{source}: {format_validation_error(error)}") from None


def _contains_bool(value: object, max_depth: int = 3) -> bool:
    if isinstance(value, list | tuple) and max_depth:
        return any(_contains_bool(item, max_depth - 1) for item in value)
    return isinstance(value, bool)


def _is_numeric(annotation: Any) -> bool:
    """Return True if `annotation` admits only numbers, None, and sequences of them."""
    arguments = get_args(annotation)[: 1 if get_origin(annotation) is Annotated else None]
    return all(map(_is_numeric, arguments)) if arguments else annotation in (int, float, NoneType, ...)


def normalize_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    """Lowercase the keys of `values`, and replace their hyphens with underscores."""
    normalized: dict[str, Any] = {}
    for key, value in values.items():
        if (name := str(key).lower().replace("-", "_")) in normalized:
            raise SettingsError(f"the key {name!r} is given twice, in different spellings")
        normalized[name] = value
    return normalized


def format_validation_error(error: ValidationError) -> str:
    """Format the first failure in `error` as "key.path: cause"."""
    first_error = error.errors()[0]
    cause = first_error["msg"].removeprefix("Value error, ")
    if first_error["type"] not in ("value_error", "missing", "json_invalid"):
        value = re.sub("://.*", "://...", repr(first_error["input"]))  # The rest of a URL may hold a password.
        cause += f", not {value:.60}"
    return f"{'.'.join(map(str, first_error['loc']))}: {cause}" if first_error["loc"] else cause


def format_unknown_name_error(kind: str, name: str, known_names: list[str]) -> str:
    """Suggest the closest of `known_names`, or list them all if none is similar to `name`."""
    matches = get_close_matches(name, known_names, n=1)
    hint = f"did you mean {matches[0]!r}?" if matches else f"expected one of: {', '.join(known_names)}"
    return f"unknown {kind} {name!r}; {hint}"


def validate_format_version(uri: str, format_name: str, version: object, max_version: int) -> None:
    if not isinstance(version, int) or version < 1:
        raise FormatError(f"{uri} is not a {format_name}: it has no format version")
    if version > max_version:
        raise FormatError(
            f"{uri} is a {format_name} of format version {version}, and this release reads up to {max_version}; "
            "upgrade headcount"
        )

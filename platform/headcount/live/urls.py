"""Expands the ${VARIABLES} in a URL, and keeps its credentials out of every message."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from urllib.parse import quote, unquote, urlsplit

from headcount.errors import SettingsError

_VARIABLE_PATTERN = re.compile(r"\$\{([A-Za-z_]\w*)\}", re.ASCII)
_URL_CHARACTERS = "%/:?#[]@!$&'()*+,;=~|"


@dataclass(frozen=True)
class SecretUrl:
    """A URL that prints as `scheme://host:port`. Its path and query are omitted too, since they often hold a key."""

    value: str = field(repr=False)

    def __str__(self) -> str:
        parts = urlsplit(self.value)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"

    @property
    def credentials(self) -> tuple[str, str] | None:
        """The decoded user name and password."""
        parts = urlsplit(self.value)
        return None if parts.username is None else (unquote(parts.username), unquote(parts.password or ""))


def resolve_url(template: str, schemes: Collection[str], key: str) -> SecretUrl:
    """Expand and validate `template`. A SettingsError starts with `key`, and quotes no part of the URL."""
    text = _expand_variables(template.strip(), key)
    scheme, separator, remainder = text.partition("://")
    if not separator or scheme.lower() not in schemes:
        raise SettingsError(f"{key}: expected a URL that starts with {' or '.join(f'{name}://' for name in schemes)}")
    authority, path = re.fullmatch(r"([^/?#]*)(.*)", remainder, re.DOTALL).groups()  # type: ignore[union-attr]
    user_info, separator, address = authority.rpartition("@")
    if "@" in path and ":" in authority and not separator:
        # In rtsp://user:12/34@host, "user" would be contacted as the host, and "12" logged as the port.
        raise SettingsError(
            f"{key}: the URL has an @ after its host; write a password that contains /, ? or # as a ${{VARIABLE}}, "
            "and an @ in the path as %40"
        )
    if "@" in path and re.fullmatch(r"[^.:]*", address):  # The same, for a password such as "a@b/c".
        raise SettingsError(f"{key}: the URL is ambiguous; write its password as a ${{VARIABLE}}")
    match = re.fullmatch(r"(?:\[[0-9a-fA-F:.]+\]|[\w-]{1,63}(?:\.[\w-]{1,63})*\.?)(?::(\d{1,5}))?", address, re.ASCII)
    if not match or not 0 < int(match[1] or 1) < 65536:
        raise SettingsError(f"{key}: expected a host name or an IP address after ://, and a port from 1 to 65535")
    user_info, path = quote(user_info, safe="%:"), quote(path, safe=_URL_CHARACTERS)
    url = f"{scheme.lower()}://{user_info}{separator}{address}{path}"
    try:
        urlsplit(url)
    except ValueError:
        raise SettingsError(f"{key}: the host in brackets is not an IPv6 address") from None
    return SecretUrl(url)


def _expand_variables(template: str, key: str) -> str:
    """Percent-encode each value that is part of the credentials or the query, so that it may hold any character."""
    if "${" in _VARIABLE_PATTERN.sub("", template):
        raise SettingsError(f"{key}: expected a variable as ${{NAME}}, with letters, digits and underscores")

    def get_value(match: re.Match[str]) -> str:
        if not (value := os.environ.get(match[1], "")):
            raise SettingsError(f"{key}: the environment variable {match[1]} is not set")
        before, after = template[: match.start()], template[match.end() :]
        if "://" in before and re.match(r"[^/]*@", after):
            return quote(os.fsencode(value), safe=":")  # A variable may hold "user:password".
        return quote(os.fsencode(value), safe="") if "?" in before else value.strip()

    return _VARIABLE_PATTERN.sub(get_value, template)

"""The syntax of `time_pattern`: strptime directives, which may repeat, literal text, and `*`."""

import re
from functools import lru_cache

MONTH_NAMES = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
_UNPADDED_DIRECTIVES = "mdHI"
_REGEX_BY_DIRECTIVE = {
    "Y": "[12][0-9]{3}",
    "j": "[0-9]{3}",
    "b": "|".join(name[:3] for name in MONTH_NAMES),
    "B": "|".join(MONTH_NAMES),
    "p": r"[ap]\.?m",
    "s": "[0-9]{9,10}",
    "f": "[0-9]{1,9}",
    "z": r"(?:UTC|GMT)?[+-][0-9]{1,2}(?:[-_.:]?[0-9]{2})?|Z|UTC|GMT",
    **dict.fromkeys("ymdHIMS", "[0-9]{2}"),
}
_TOKEN_PATTERN = re.compile(r"%-?.?|\*+|.", re.DOTALL)
_NUMERIC_TOKEN_PATTERN = re.compile(r"[0-9]|%-?[YyjsfmdHIMS]")


def validate_time_pattern(pattern: str) -> str:
    codes = [_get_directive(token) for token in _TOKEN_PATTERN.findall(pattern)]
    if invalid_codes := [code for code in codes if code is not None and code not in _REGEX_BY_DIRECTIVE]:
        raise ValueError(f"%{invalid_codes[0]} is unknown; expected some of %{', %'.join(_REGEX_BY_DIRECTIVE)}")
    if "s" not in codes and not all(set(alternatives) & set(codes) for alternatives in ("Yy", "mbBj", "dj", "HI")):
        raise ValueError("expected a year, a month, a day and an hour, as in %Y%m%d_%H%M%S, or %s")
    if "I" in codes and "p" not in codes and "H" not in codes:
        raise ValueError("%I is an hour from 1 to 12, so the pattern also needs %p, for AM or PM")
    if codes.count("f") > 2 or codes.count("s") > 2 or codes.count("z") > 2:
        raise ValueError("%f, %s and %z may each occur at most twice")
    return pattern


def is_timezone_required(pattern: str | None) -> bool:
    return pattern is not None and not {"%s", "%z"} & set(_TOKEN_PATTERN.findall(pattern))


@lru_cache
def compile_time_pattern(pattern: str) -> re.Pattern[str]:
    """Translate `pattern` to a regular expression. Each group's name is its directive and its token index."""
    tokens = _TOKEN_PATTERN.findall(pattern)
    regex, is_in_atomic_group = "", False
    for index, token in enumerate(tokens):
        if token.startswith("*"):
            # As in fnmatch, an atomic group commits to the first match after `*`, which bounds backtracking.
            regex += ")" * is_in_atomic_group + "(?>[^/]*?"
            is_in_atomic_group = True
        elif code := _get_directive(token):
            neighbors = tokens[max(0, index - 1) : index] + tokens[index + 1 : index + 2]
            # Without its leading zero, a number is unambiguous only between separators.
            is_delimited = not any(map(_NUMERIC_TOKEN_PATTERN.fullmatch, neighbors))
            is_unpadded = code in _UNPADDED_DIRECTIVES and is_delimited
            group = "(?<![0-9])[0-9]{1,2}+" if is_unpadded else _REGEX_BY_DIRECTIVE[code]
            regex += f"(?P<{code}{index}>{group})"
        else:
            regex += "[ \u202f\xa0]" if token == " " else re.escape(token[-1])
    # A match neither starts nor ends inside a number.
    boundary = "(?:(?<![0-9])|(?![0-9]))"
    return re.compile(f"{boundary}{regex}{boundary}{')' * is_in_atomic_group}", re.IGNORECASE)


def _get_directive(token: str) -> str | None:
    """Return the letter of a directive such as `%d` or `%-d`, or None for any other token."""
    return token.lstrip("%-") if token.startswith("%") and token != "%%" else None

"""Parsing delimited text as spreadsheet applications write it. An ambiguous number is rejected."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from headcount.datasets.formats.reader import LabelFile
from headcount.datasets.formats.shapes import parse_number
from headcount.errors import LabelError
from headcount.media.discovery import is_image

_DELIMITERS = ",;\t|"
_MAX_HEADER_LINE = 20
_TOTAL_PATTERN = re.compile(r"\b(sub)?totals?\b", re.IGNORECASE)


@dataclass(frozen=True)
class Header:
    line_index: int  # The rows start on the next line.
    delimiter: str
    columns: list[str]  # Lowercase.
    required_columns: tuple[str, ...]


@dataclass(frozen=True)
class Row:
    source_location: str  # The URI and the line number, for error messages.
    cells: dict[str, str]  # By lowercase column name.
    delimiter: str
    has_decimal_commas: bool  # True if any cell of the file has one.

    def parse_number(self, column: str) -> float:
        text = self.cells[column]
        is_comma_ambiguous = self.delimiter != ";" and re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", text)
        if is_comma_ambiguous or (self.has_decimal_commas and re.fullmatch(r"[+-]?[1-9]\d{0,2}\.\d{3}", text)):
            raise LabelError(
                f"{self.source_location}: {column} is {text}, where {text[-4]!r} could separate decimals or thousands"
            )
        try:
            return parse_number(text.replace(",", "" if re.fullmatch(r"[+-]?\d{1,3}(,\d{3})+\.\d*", text) else "."))
        except ValueError:
            raise LabelError(f"{self.source_location}: expected a number for {column}, not {text!r:.40}") from None


def find_header(file: LabelFile, column_sets: Sequence[tuple[str, ...]]) -> Header | None:
    """Find the first line that contains all the columns of one of `column_sets`."""
    for line_index, delimiter, columns in iter_first_lines(file):
        if required_columns := find_column_set(columns, column_sets):
            if duplicates := [name for name in required_columns if columns.count(name) > 1]:
                raise LabelError(f"{file.uri} has two columns named {duplicates[0]}")
            return Header(line_index, delimiter, columns, required_columns)
    return None


def find_column_set(columns: list[str], column_sets: Sequence[tuple[str, ...]]) -> tuple[str, ...]:
    return next((names for names in column_sets if set(names) <= set(columns)), ())


def iter_first_lines(file: LabelFile) -> Iterator[tuple[int, str, list[str]]]:
    """Yield the index and the lowercase cells of each line that may be a header, under each supported delimiter."""
    lines = itertools.islice(io.StringIO(file.text, newline=""), _MAX_HEADER_LINE)
    for (line_index, line), delimiter in itertools.product(enumerate(lines), _DELIMITERS):
        cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
        yield line_index, delimiter, [cell.strip().lower() for cell in cells]


def iter_rows(file: LabelFile, header: Header) -> Iterator[Row]:
    """Yield the rows below the header, skipping empty rows, totals and repetitions of the header."""
    uri, lines = file.uri, io.StringIO(file.text, newline="").readlines()
    delimiter, columns, start = header.delimiter, header.columns, header.line_index + 1
    decimal_comma_pattern = rf"(?m)(^|[{delimiter}]) *-?\d+,\d+\s*([{delimiter}]|$)"
    has_decimal_commas = delimiter != "," and bool(re.search(decimal_comma_pattern, file.text))
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for values in reader:
            cells, location = [value.strip() for value in values], f"{uri}, line {start + reader.line_num}"
            if any(line.count(delimiter) > 1 for cell in cells for line in cell.splitlines()[1:]):
                raise LabelError(f"{location}: a quoted cell spans several rows; is a quote unclosed?")
            if _is_total_row(cells):
                continue
            if any(cells[len(columns) :]):
                raise LabelError(f"{location}: expected {len(columns)} cells, not {len(cells)}; is a comma unquoted?")
            if any(cells) and [cell.lower() for cell in cells] != columns:
                cells_by_column = dict(zip(columns, cells + [""] * len(columns), strict=False))
                yield Row(location, cells_by_column, delimiter, has_decimal_commas)
    except csv.Error as error:
        raise LabelError(f"{uri}, line {start + reader.line_num}: {error}; is a quote unclosed?") from None


def _is_total_row(cells: list[str]) -> bool:
    """Return True for a spreadsheet's "Total", "Grand total" or "a.jpg Total" row."""
    return bool(_TOTAL_PATTERN.search(next(filter(None, cells), ""))) and not any(map(is_image, cells))

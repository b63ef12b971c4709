"""Reads an input file a row at a time. It is JSON Lines, or a table with a header."""

import csv
import json
from collections import deque
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from reprlib import repr as brief
from typing import Any, NamedTuple, TextIO

from pydantic_core import from_json

from spurdog import ConfigError

MAX_ROW_CHARS = 2**24
_HEADER_LINES = 50
"""The header may follow this many lines of titles and notes."""
_DELIMITERS = "\t,;|"
_NO_DELIMITER = "\x1f"
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or an archive",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"\x1f\x8b": "compressed",
    b"PAR1": "a Parquet file",
}
_Line = tuple[int, str]


class Row(NamedTuple):
    line: int
    """Where it starts in the file."""
    fields: dict[str, Any]
    error: str | None = None


def column_of(fields: dict[str, Any], column: str) -> str | None:
    """The key that names the column, whatever its case."""
    return column if column in fields else next((key for key in fields if _is_named(key, column)), None)


def read_rows(path: Path, column: str, encoding: str | None) -> Iterator[Row]:
    """Blank rows are skipped. A row that can't be read has an `error`."""
    with path.open("rb") as raw:
        start = raw.read(4)
    if kind := next((name for magic, name in _NOT_TEXT.items() if start.startswith(magic)), None):
        raise ConfigError(f"{path} is {kind}. Save its rows as CSV in UTF-8, or as JSON Lines.")
    try:
        with path.open(encoding=encoding or json.detect_encoding(start), errors="surrogateescape") as file:
            lines = _lines(file)
            head = list(islice(lines, _HEADER_LINES))
            first = next((text.strip() for _, text in head if text.strip()), "")
            if path.suffix.lower() in _JSON_SUFFIXES or first.startswith("{"):
                if first.startswith("["):
                    raise ConfigError(f"{path} is one JSON list. Put each object on a line of its own.")
                yield from (_json_row(*line) for line in chain(head, lines) if line[1].strip())
            elif first:
                yield from _table_rows(path, head, lines, column)
    except (LookupError, UnicodeError) as error:
        raise ConfigError(f"Can't read {path}: {error}. Give its --encoding, such as cp1252.") from None


def _lines(file: TextIO) -> Iterator[_Line]:
    """Of a line that is too long, only enough to tell."""
    number = 0
    while text := file.readline(MAX_ROW_CHARS + 1):
        rest, number = text, number + 1
        while rest and not rest.endswith("\n"):
            rest = file.readline(MAX_ROW_CHARS)
        yield number, text.removeprefix("\ufeff")  # Files that were joined each bring a byte-order mark.


def _unreadable(text: str) -> str | None:
    if len(text) > MAX_ROW_CHARS:
        return f"It has over {MAX_ROW_CHARS:,} characters. Shorten it."
    try:
        text.encode()
    except UnicodeEncodeError:
        return "It is not UTF-8. Save the file as UTF-8, or give its --encoding, such as cp1252."
    return None


def _json_row(line: int, text: str) -> Row:
    if error := _unreadable(text):
        return Row(line, {}, error)
    try:
        fields = from_json(text.strip(), allow_inf_nan=False)
    except ValueError as cause:
        where = str(cause).replace("line 1 ", "")
        return Row(line, {}, f"It is not valid JSON: {where}. Each line must hold one whole object.")
    if not isinstance(fields, dict):
        return Row(line, {}, f"It must be a JSON object, not {brief(fields)}.")
    return Row(line, fields)


def _table_rows(path: Path, head: list[_Line], rest: Iterator[_Line], column: str) -> Iterator[Row]:
    start, delimiter = _find_header(path, head, column)
    records = _records(chain(head[start:], rest), delimiter)
    _, header, error = next(records)
    if error:
        raise ConfigError(f"The header of {path} can't be read. {error}")
    if sum(_is_named(name, column) for name in header) > 1:
        raise ConfigError(f"{path} has two columns named {column}. Rename one.")
    names = [
        name if name and name not in header[:n] else f"{name or 'column'} {n + 1}"
        for n, name in enumerate(header)
    ]
    for line, cells, error in records:
        if not error and any(cells[len(header) :]):
            error = f"It has {len(cells)} cells, not {len(header)}. Quote any text with {delimiter!r} in it."
        if error:
            yield Row(line, {}, error)
        elif any(cells) and cells != header:
            cells += [""] * (len(header) - len(cells))
            yield Row(
                line,
                {name: cell for name, own, cell in zip(names, header, cells, strict=False) if own or cell},
            )


def _find_header(path: Path, head: list[_Line], column: str) -> tuple[int, str]:
    """Its index and its delimiter. A table of one column has none, so its texts need no quotes."""
    csv.field_size_limit(2 * MAX_ROW_CHARS)
    for index, (_, text) in enumerate(head):
        # With the wrong delimiter, a header that has the name at all has fewer cells.
        splits = {
            each: next(csv.reader([text], delimiter=each, skipinitialspace=True), [])
            for each in (_NO_DELIMITER, *_DELIMITERS)
        }
        if found := [
            each for each, cells in splits.items() if any(_is_named(cell, column) for cell in cells)
        ]:
            return index, max(found, key=lambda each: len(splits[each]))
    first = next(text.strip() for _, text in head if text.strip())
    raise ConfigError(
        f"{path} has no column named {column}. Its first line is {first!r:.200}. Name one with --column, or "
        "add a header."
    )


def _records(lines: Iterator[_Line], delimiter: str) -> Iterator[tuple[int, list[str], str | None]]:
    """A stray quote spoils only the line that it is on: those after it are read again."""
    again, taken = deque[_Line](), list[_Line]()

    def texts() -> Iterator[str]:
        while line := again.popleft() if again else next(lines, None):
            taken.append(line)
            yield line[1]

    while True:
        try:
            for cells in csv.reader(texts(), delimiter=delimiter, skipinitialspace=True, strict=True):
                yield (
                    taken[0][0],
                    [cell.strip() for cell in cells],
                    _unreadable("".join(text for _, text in taken)),
                )
                taken.clear()
            return
        except csv.Error:
            yield (
                taken[0][0],
                [],
                "Its quotes don't match. Put the whole cell in quotes, and write each \" in it twice.",
            )
            again.extendleft(reversed(taken[1:]))
            taken.clear()


def _is_named(name: str, column: str) -> bool:
    return name.strip().casefold() == column.strip().casefold()

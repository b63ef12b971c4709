"""Input files, as people and spreadsheets save them."""

import csv
import io
import json
import random

import pytest

from spurdog import ConfigError
from spurdog.batch.rows import read_rows

PROMPTS = ["Café, ou thé?", 'Say "hi"; then\nstop', "007"]


def table(delimiter=",", header=("id", "prompt"), **style):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, **style).writerows([header, *enumerate(PROMPTS)])
    return text.getvalue()


def read(tmp_path, content, name="in.csv", encoding=None):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_rows(tmp_path / name, "prompt", encoding))


LINES = "".join(
    json.dumps({"id": str(n), "prompt": text}, ensure_ascii=False) + "\r\n" for n, text in enumerate(PROMPTS)
)
SAVED = {
    "plain": table(lineterminator="\n"),
    "Excel's UTF-8": "\ufeff" + table(),
    "Excel in Europe": "sep=;\r\n" + table(";") + ";\r\n;\r\n",
    "Excel's Unicode text": table("\t").encode("utf-16"),
    "Excel on a Mac": table(lineterminator="\r", quoting=csv.QUOTE_ALL),
    "PowerShell": "#TYPE System.Object\r\n" + table(quoting=csv.QUOTE_ALL),
    "a title": "Questions, for the prompt,\r\n,\r\n" + table(),
    "empty columns": table().replace("\r\n", ",,\r\n"),
    "joined": table().replace("2,007", "\ufeffid,prompt\r\n\r\n2,007"),
    "JSON Lines": LINES,
    "JSON Lines from PowerShell": ("\r\n" + LINES.rstrip()).encode("utf-16"),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_file_gives_the_same_rows_however_it_was_saved(tmp_path, how):
    rows = read(tmp_path, SAVED[how], "in.txt")
    assert [row[1:] for row in rows] == [
        ({"id": str(n), "prompt": text}, None) for n, text in enumerate(PROMPTS)
    ]


def test_a_single_column_needs_no_quotes(tmp_path):
    rows = read(tmp_path, ' Prompt \nOne, two; three\n"Two\nlines"\nA 5" nail\n')
    assert [(row.line, row.fields) for row in rows] == [
        (2, {"Prompt": "One, two; three"}),
        (3, {"Prompt": "Two\nlines"}),
        (5, {"Prompt": 'A 5" nail'}),
    ]


def test_a_bad_row_is_named_and_spoils_no_other(tmp_path):
    rows = read(tmp_path, b'id,prompt\n1,"Open\n2,Fine\n3,Too, many\n4,Caf\xe9\n5,"Fine, too"\n')
    assert [(row.line, row.fields.get("prompt") or row.error[:13]) for row in rows] == [
        (2, "Its quotes do"),
        (3, "Fine"),
        (4, "It has 3 cell"),
        (5, "It is not UTF"),
        (6, "Fine, too"),
    ]
    assert read(tmp_path, b"prompt\nCaf\xe9", encoding="cp1252")[0].fields == {"prompt": "Café"}
    rows = read(tmp_path, '{"prompt": "a",}\n5\n{"prompt": "\\ud800"}\n{"prompt": "b"}', "in.jsonl")
    assert [bool(row.error) for row in rows] == [True, True, True, False]


@pytest.mark.parametrize(
    ("content", "name", "words"),
    [
        ("id,question\n1,a", "in.csv", "no column named prompt.*id,question"),
        ("prompt,Prompt\na,b", "in.csv", "two columns"),
        (b"PK\x03\x04...", "in.xlsx", "workbook"),
        ('[{"prompt": "a"}]', "in.json", "one JSON list"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(tmp_path, content, name, words):
    with pytest.raises(ConfigError, match=words):
        read(tmp_path, content, name)


def test_every_line_of_a_mangled_table_ends_in_a_row_or_a_refusal(tmp_path):
    rng = random.Random(0)
    for _ in range(300):
        noise = bytes(rng.choices(b'a,"\n\r \t;\0\xe9', k=rng.randrange(30)))
        rows = read(tmp_path, b"id,prompt\n" + noise + b"\n9,last\n")
        assert rows[-1].fields == {"id": "9", "prompt": "last"}

import csv
import gzip
import io
import json
import os
import subprocess
import sys
import tracemalloc
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import duckdb
import pytest

from stepgraph.cli import database
from stepgraph.cli.inputs import json_array
from stepgraph.cli.inputs.input_file import FORMATS, input_of_arguments, open_input

PROMPT_COLUMNS = {"prompt", "messages"}
ROWS = [
    {"id": "007", "prompt": "Un café, s'il vous plaît; 潮 🌊", "note": "NA"},
    {"id": "#2", "prompt": "  two\n\nlines", "note": "1.10"},
    {"id": "'3", "prompt": 'say "hi" \\', "note": None},
]


def table(rows=ROWS, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), **{"lineterminator": "\n"} | dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def parquet(folder, query):
    duckdb.connect().execute(f"COPY ({query}) TO '{folder}/made' (FORMAT parquet)")
    return (folder / "made").read_bytes()


def sample(format, folder, rows=ROWS):
    if format == "parquet":
        (folder / "rows.json").write_text(json.dumps(rows))
        return parquet(folder, f"FROM '{folder}/rows.json'")
    return {
        "text": "".join(json.dumps(row["prompt"])[1:-1] + "\n" for row in rows),
        "jsonl": "".join(json.dumps(row) + "\n" for row in rows),
        "json": json.dumps(rows, indent=2),
        "csv": table(rows),
        "tsv": table(rows, delimiter="\t"),
    }[format].encode()


def outcome(row):
    try:
        return row.fields()
    except ValueError as error:
        return f"{row.location}: {error}"


class Read:
    def __init__(self, path, format=None, encoding=None, columns=PROMPT_COLUMNS):
        with open_input(path, format, encoding, columns) as file:
            self.format, self.total, self.rows = file.format, file.total, list(file.rows)
        self.values = [outcome(row) for row in self.rows]
        self.checksums = [row.checksum for row in self.rows]
        assert [row.index for row in self.rows] == list(range(len(self.rows)))
        assert self.total in (None, len(self.rows))


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Reads `data` from a file of that name, or from a pipe for None."""

    def read(name, data, **options):
        data = data.encode() if isinstance(data, str) else data
        if name:
            (tmp_path / name).write_bytes(data)
            return Read(tmp_path / name, **options)
        reader, writer = os.pipe()
        os.write(writer, data)
        os.close(writer)
        with open(reader) as pipe:
            monkeypatch.setattr(sys, "stdin", pipe)
            return Read(None, **options)

    return read


def prompts(*texts):
    return [{"prompt": text} for text in texts]


@pytest.mark.parametrize("format", FORMATS[1:])
@pytest.mark.parametrize("name", ["in.{}", "IN.{}.GZ", "in.dat", "in.txt", None, "gzip pipe"])
def test_every_format_gives_the_same_rows(read, tmp_path, format, name):
    data = sample(format, tmp_path)
    if name in ("IN.{}.GZ", "gzip pipe"):
        data = gzip.compress(data)
    piped = name in (None, "gzip pipe")
    got = read(None if piped else name.format(format), data)
    assert got.values == ROWS
    assert got.total == (None if piped and format == "jsonl" else 3)
    assert got.format == ("csv" if format == "tsv" and "{}" not in str(name) else format)
    assert got.rows[0].has_text_cells == (format in ("csv", "tsv"))


def test_lines_keep_the_indices_and_checksums_that_stored_results_have(read):
    got = read("in.txt", "\ufeffThe capital of France is\r\n \n\n  b\u2028c")
    assert got.values == prompts("The capital of France is", "  b\u2028c")
    assert got.checksums == [1852237252, zlib.crc32("  b\u2028c".encode())]
    assert [row.location for row in got.rows] == ["line 1", "line 4"]
    assert [row.checksum for row in input_of_arguments(["The capital of France is"]).rows] == [
        1852237252
    ]
    got = read("in.json", '{"prompt":  "a", "x": NaN}\n"b"\n[1]\n')
    assert (got.format, got.checksums[0]) == ("jsonl", zlib.crc32(b'{"prompt":  "a", "x": NaN}'))
    assert got.values == [
        {"prompt": "a", "x": None},
        {"prompt": "b"},
        "line 3: it must be one JSON object or string",
    ]


SAVED_AS = {
    "semicolons": table(delimiter=";"),
    "bars": table(delimiter="|"),
    "all quoted": table(quoting=csv.QUOTE_ALL),
    "crlf": table(lineterminator="\r\n"),
    "cr": table(lineterminator="\r", quoting=csv.QUOTE_ALL),
    "bom": table().encode("utf-8-sig"),
    "utf-16 tabs": table(delimiter="\t").encode("utf-16"),
    "utf-16-be": table().encode("utf-16-be"),
    "utf-32": table().encode("utf-32"),
    "title": 'My "best" prompts, 2026\n\n' + table(delimiter=";"),
    "padded title": "Questions,,\n,,\n" + table(),
    "excel hint": "sep=;\n" + table(delimiter=";"),
    "empty rows": "\n" + table().replace("NA\n", "NA\n\n,,\n  \n") + ",,\n",
    "empty last column": table(lineterminator=",\n"),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_however_a_table_was_saved_its_rows_and_checksums_are_the_same(read, name):
    got = read("in.csv", SAVED_AS[name])
    assert got.values == ROWS
    assert got.checksums == read("in.csv", table()).checksums
    assert len(set(got.checksums)) == 3


def test_column_names_keep_their_case_and_unnamed_columns_their_values(read):
    got = read("in.csv", ', PROMPT ,"Two\nlines"\n0,a,b\n')
    assert got.values == [{"column_1": "0", "PROMPT": "a", "Two\nlines": "b"}]
    assert got.rows[0].location == "line 3"


@pytest.mark.parametrize("name", ["title", "padded title", "excel hint", "utf-16 tabs"])
def test_a_piped_table_is_recognized(read, name):
    assert read(None, SAVED_AS[name]).values == ROWS


def test_skipped_titles_are_reported(read, capsys):
    read("in.csv", "Title\n\n" + table())
    assert "line 3 is the header" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["in.csv", None])
def test_one_column_holds_any_separator(read, name):
    got = read(name, 'Prompt\na, b\nc, d; e\n"f, g"\n# h\n\'i\tj\n"K" she said\n')
    expected = ["a, b", "c, d; e", "f, g", "# h", "'i\tj", '"K" she said']
    assert got.values == [{"Prompt": text} for text in expected]


def test_commas_in_prompts_do_not_hide_the_separator(read):
    got = read("in.csv", "id;prompt\n" + "1;a, b, c, d\n" * 5)
    assert got.values == [{"id": "1", "prompt": "a, b, c, d"}] * 5


def test_a_bad_row_fails_alone_however_far_down(read):
    tail = b'1,a, b\n2\n3,"a" b\n4,caf\xe9\nid,prompt\n5,5" disk\n6,"x,\r\ny"\n'
    values = read("in.csv", b"id,prompt\n" + b"0,a\n" * 30_000 + tail).values[30_000:]
    assert [message.partition(";")[0] for message in values[:5]] == [
        "line 30002: the header has 2 cells, and this row has 3",
        "line 30003: the header has 2 cells, and this row has 1",
        "line 30004: it has a stray quote",
        "line 30005: cell 2 cannot be decoded",
        "line 30006: it repeats the header",
    ]
    assert values[5:] == [{"id": "5", "prompt": '5" disk'}, {"id": "6", "prompt": "x,\r\ny"}]


def test_a_long_cell_and_a_named_encoding(read):
    text = "é" * 200_000
    assert read("in.csv", f"prompt\n{text}".encode("cp1252"), encoding="cp1252").values == prompts(
        text
    )


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("in.csv", "Title\nid;Question\n1;a\n", "'id', 'Question'. --column.*--template"),
        ("in.csv", "prompt,id,Prompt\na,1,b\n", "columns 1 and 3 are both named"),
        ("in.csv", 'id,prompt\n1,"a\n2,b\n3,"c"\n', "line 2: a quote .* by line 4"),
        ("in.csv", 'id,prompt\n1,"a\n2,b\n', "line 2: a quote"),
        ("in.tsv", 'id\tprompt\n1\t"a\n2\tb 5"\n', "lines 2 to 3 could be one row"),
        ("in.csv", "Prompt\nid,prompt\n1,a\n", "either line 1 or line 2"),
        ("in.csv", "question,kind\na,x\nb,prompt\nc,y\n", "line 1 above it is as wide"),
        ("in.csv", b"prompt,r\xe9ponse\na,b\n", "header cannot be decoded; pass --encoding"),
        (None, "id,question\n1,Why?\n", "may be a table"),
        (None, "id,What is the user's question?\n1,Why?\n", "may be a table"),
        (None, "id, question\n1, Why?\n2, How?\n", "may be a table"),
        ("in.txt", "Title\nid\tprompt\n1\ta\n", "may be a table"),
        ("in.json", '[\n"a",\n"b"\n"c"]', "line 4: .*Expecting ','"),
        ("in.json", '[{"prompt": "a"},\n{"prompt": "b', "line 2: .*Unterminated string"),
        (None, '["a"]\n["b"]\n', "more follows its end"),
        ("in.json", '{\n"rows": []\n}', "one JSON document"),
        ("in.txt", '{\n"prompt": "a"\n}', "one JSON document"),
        ("in.parquet", "prompt\na\n", "cannot be read as Parquet"),
        ("in.txt.gz", gzip.compress(b"a\n" * 99, mtime=0)[:-5], "gzip input is damaged"),
        ("in.xlsx", b"PK\3\4\x14\0\0\0", "save a spreadsheet as CSV"),
        ("in.txt", "潮\n水\n".encode("utf-16-le"), "needs --encoding"),
    ],
)
def test_what_is_ambiguous_or_broken_is_refused_with_its_cause(read, name, data, message):
    with pytest.raises(ValueError, match=message):
        read(name, data)


@pytest.mark.parametrize(
    "lines",
    [
        ["Hello, world", "Goodbye, moon"],
        ["Write a poem", "Define these: input, prompt, output", "Why?"],
        ["Once upon a time, there was", "In the end, we"],
        ["1,2,3,", "2,4,6,"],
        ["for(i=0;i<n;i++)"],
        ["你好,世界", "再见"],
        ['["b", "a"] sorted is'],
        ["[INST] Hi [/INST]"],
        ["PAR1 is"],
        ["a\0b"],
        ["Hello,world", "Why?", "How?"],
    ],
)
def test_text_stays_text(read, lines):
    assert read(None, "\n".join(lines)).values == prompts(*lines)


@pytest.mark.parametrize("line", ['{"prompt": "a"}', "id,prompt", '["a"]'])
def test_anything_is_text_when_asked(read, line):
    assert read("in.csv", line, format="text").values == prompts(line)


def test_a_txt_file_may_start_like_json(read):
    assert read("in.txt", '{"a": 1} in YAML is').values == prompts('{"a": 1} in YAML is')


@pytest.mark.parametrize("name", ["in.txt", "in.jsonl", "in.json", "in.csv", None])
@pytest.mark.parametrize("data", ["", "\n \n"])
def test_an_empty_input_has_no_rows(read, name, data):
    assert read(name, data).rows == []


def test_a_json_array_may_be_cut_anywhere_between_reads(read, monkeypatch):
    elements = ["a, ]", 1.5e300, {"prompt": "b", "x": [1, {}]}, None]
    clean = read("in.json", json.dumps(elements, indent=1))
    assert clean.values[::2] == [{"prompt": "a, ]"}, elements[2]]
    assert clean.values[1] == "row 2: it must be one JSON object or string"
    for size in range(1, 20):
        monkeypatch.setattr(json_array, "_CHUNK_CHARACTERS", size)
        got = read("in.json", json.dumps(elements))
        assert (got.values, got.checksums) == (clean.values, clean.checksums)


def test_parquet_values_become_json_values(read, tmp_path):
    cases = {
        "[{'role': 'user', 'a \"b': DATE '2026-01-02'}]": [{"role": "user", 'a "b': "2026-01-02"}],
        "TIMESTAMPTZ '2026-01-02 03:04:05+01'": "2026-01-02 02:04:05+00",
        "TIMESTAMP_NS '2026-01-02 03:04:05.123456789'": "2026-01-02 03:04:05.123456789",
        "['0.1', 'nan', 'inf', NULL]::FLOAT[]": [0.1, None, None, None],
        "1.10::DECIMAL(4, 2)": 1.1,
        "12345678901234567890.12": "12345678901234567890.12",
        "9007199254740993": 9007199254740993,
        "['hi'::BLOB, '\\xFF'::BLOB]": ["hi", "data:application/octet-stream;base64,/w=="],
        "MAP {7: -100}": {"7": -100},
        "'{\"a\": [1]}'::JSON": {"a": [1]},
        "true": True,
        "''": "",
        "NULL": None,
    }
    columns = ", ".join(f"{value} AS c{i}" for i, value in enumerate(cases))
    (row,) = read("in.parquet", parquet(tmp_path, f"SELECT {columns}"), columns={"c0"}).values
    assert json.dumps(list(row.values())) == json.dumps(list(cases.values()))


def test_parquet_skips_empty_rows_and_needs_a_prompt_column(read, tmp_path):
    data = parquet(tmp_path, "SELECT unnest(['a', NULL, 'b']) AS \" Text \"")
    got = read("in.parquet", data, columns={"text"})
    assert got.values == [{"Text": "a"}, {"Text": "b"}]
    assert (got.total, got.rows[1].location) == (2, "row 3")
    with pytest.raises(ValueError, match=r"its columns are 'Text'\. --column"):
        read("in.parquet", data)


def test_parquet_refuses_a_repeated_column_name(read, tmp_path):
    data = parquet(tmp_path, "SELECT 'a' AS prompt, 'b' AS second").replace(b"second", b"PROMPT")
    with pytest.raises(ValueError, match="both named 'PROMPT'"):
        read("in.parquet", data)


@pytest.mark.parametrize("format", ["csv", "parquet"])
@pytest.mark.parametrize("name", ["*", "[a]", "it's", "id=9/a", "~/a"])
def test_a_file_name_is_only_a_name(tmp_path, monkeypatch, format, name):
    monkeypatch.chdir(tmp_path)
    Path(f"a.{format}").write_bytes(sample(format, tmp_path, prompts("other")))
    path = Path(f"{name}.{format}")
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(sample(format, tmp_path))
    assert Read(path).values == ROWS


@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzip"])
@pytest.mark.parametrize("line", [b"a\n", b'{"prompt": "a"}\n'])
def test_a_pipe_of_lines_is_read_before_its_end(monkeypatch, line, pack):
    def first_row():
        with open_input(None, None, None, PROMPT_COLUMNS) as file:
            return next(file.rows).fields()

    reader, writer = os.pipe()
    with open(reader) as pipe, ThreadPoolExecutor() as pool, open(writer, "wb", 0) as producer:
        monkeypatch.setattr(sys, "stdin", pipe)
        producer.write(pack(line))
        assert pool.submit(first_row).result(timeout=10) == {"prompt": "a"}


@pytest.mark.parametrize("format", FORMATS)
def test_rows_are_not_kept(tmp_path, format):
    path = tmp_path / f"in.{format}"
    path.write_bytes(sample(format, tmp_path, prompts(*(f"{i} " * 200 for i in range(4000)))))
    tracemalloc.start()
    try:
        with open_input(path, None, None, PROMPT_COLUMNS) as file:
            assert sum(1 for _ in file.rows) == 4000
        assert tracemalloc.get_traced_memory()[1] < 1_500_000  # the prompts have 3.8 MB
    finally:
        tracemalloc.stop()


def test_text_does_not_load_duckdb():
    code = """if True:
        import sys
        from stepgraph.cli.inputs.input_file import open_input
        with open_input(None, None, None, {"prompt"}) as file:
            print(len(list(file.rows)), "duckdb" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", code], input=b"a, b\n") == b"1 False\n"


def test_duckdb_may_not_fetch_extensions():
    query = "SELECT value FROM duckdb_settings() WHERE name LIKE 'auto%_known_extensions'"
    assert database.connect().execute(query).fetchall() == [("false",), ("false",)]

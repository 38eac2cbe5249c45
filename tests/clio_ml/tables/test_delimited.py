import bz2
import csv
import gzip
import io
import lzma
import os
import random
import zipfile
from pathlib import Path

import pyarrow as pa
import pytest

from clio_client.errors import InputError
from clio_ml.tables.readers import chunks
from clio_ml.tables.readers.fields import Parser
from clio_ml.tables.readers.table import Column, Table, Wanted
from tests.clio_ml.tables.files import read

CLEAN = 'code,name,x,y\n007,Ann,1.5,-2\n1E5,"Bob, Jr",0.25,3000\n009,José,-7,1250000\n'
EXPECTED = (
    ["x", "y"],
    [[1.5, -2], [0.25, 3000], [-7, 1250000]],
    {"code": ["007", "1E5", "009"], "name": ["Ann", "Bob, Jr", "José"]},
)


def rewritten(delimiter=",", change=lambda cell: cell, **style):
    text = io.StringIO()
    rows = ([*row[:2], *map(change, row[2:])] for row in csv.reader(io.StringIO(CLEAN)))
    csv.writer(text, delimiter=delimiter, **style).writerows(rows)
    return text.getvalue()


def german(cell):
    return {"3000": "3.000", "1250000": "1.250.000"}.get(cell, cell.replace(".", ","))


def zipped(*names):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name in names:
            archive.writestr(zipfile.ZipInfo(name), CLEAN)
    return file.getvalue()


FORMS = {
    "clean": CLEAN,
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "mixed ends": CLEAN.replace("\n", "\r\n", 2).rstrip(),
    "blank rows": CLEAN.replace("\n", "\n\n  \n,,,\n"),
    "bare separators": CLEAN.replace("-2\n", "-2\n,,,\n"),
    "title": "Sales, 2024\n\n" + CLEAN,
    "padded title": "Sales,,,\n,,,\n" + CLEAN,
    "group names": "Who,,Where,\n" + CLEAN,
    "units": CLEAN.replace("y\n", "y\n,,cm,(kg)\n"),
    "no units": CLEAN.replace("y\n", "y\n,,-,-\n"),
    "code fence": f"```csv\n{CLEAN}```\n",
    "sep line": "sep=;\n" + rewritten(";"),
    "tabs": rewritten("\t"),
    "bars": rewritten("|"),
    "all quoted": rewritten(quoting=csv.QUOTE_ALL),
    "decimal commas": rewritten(";", lambda cell: cell.replace(".", ",")),
    "quoted decimal commas": rewritten(",", lambda cell: cell.replace(".", ",")),
    "thousands points": rewritten(";", german),
    "thousands commas": CLEAN.replace("3000", '"3,000"').replace("1250000", '"1,250,000"'),
    "thousands spaces": CLEAN.replace("3000", "3\xa0000"),
    "thousands apostrophes": CLEAN.replace("3000", "3\N{RIGHT SINGLE QUOTATION MARK}000").replace(
        "1250000", "1\N{RIGHT SINGLE QUOTATION MARK}250\N{RIGHT SINGLE QUOTATION MARK}000"
    ),
    "minus sign": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "exponent and plus": CLEAN.replace("3000", "+3e3"),
    "spaces": CLEAN.replace(",", " , ").replace("Bob ,  Jr", "Bob, Jr").replace("\n", " \n "),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "on the header alone": CLEAN.replace("\n", ",\n", 1),
    "on the rows alone": CLEAN.replace("\n", ",\n").replace("y,\n", "y\n"),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "zip": zipped("d/", "d/t.csv", "d/.DS_Store", "__MACOSX/d/._t.csv"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_saved_file_reads_as_the_clean_one(form):
    assert read(FORMS[form], append="code,name") == EXPECTED


@pytest.mark.parametrize(
    ("text", "message", "flags"),
    [
        (CLEAN + "Total,,-5.25,1252998\n", "--footer 1", {"footer": 1}),
        (CLEAN + "Total,,-5.25,1252998\n\nSource: our shops,,,\n", "--footer 2", {"footer": 2}),
        (CLEAN + "Average,,-1.75,417666\n", "--footer 1", {"footer": 1}),
        (CLEAN.encode("cp1252"), "line 4, column 'name' .* --encoding", {"encoding": "cp1252"}),
        (CLEAN.encode("utf-16"), "--encoding", {"encoding": "utf-16"}),
        ("made,by,our,team\n1,,,\n" + CLEAN, "line 3", {"skip_rows": 2}),
    ],
)
def test_the_flag_that_a_message_names_settles_it(text, message, flags):
    with pytest.raises(InputError, match=f"{message}|no column"):
        read(text, append="code,name")
    assert read(text, append="code,name", **flags) == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y\n1,2\n\n3,oops\n5,6\n", "line 4, column 'y': 'oops' is not a number"),
        ("x,y\n1,2\n3,NA\n5,6\n", "line 3, column 'y': the value is missing; give --missing"),
        ('n,x\n"a\nb",2\nc\nd,6\n', "line 4, column 'x': the value is missing"),
        ("n,x,y\na,-,-\nb,3,4\nc,5,6\n", "line 2, column 'x': the value is missing"),
        ("n,x,y\na,n.a.,n.a.\nb,3,4\nc,5,6\n", "line 2, column 'x': the value is missing"),
        ("n,x,y\na,<5,<5\nb,3,4\nc,5,6\n", "line 2, column 'x': '<5' is not a number"),
        ("x,y\n1,2\n3,4\nx,y\n5,6\n", "line 4, column 'x': the header is repeated"),
        ("n,x,y\na,1,2\nb,3,4\n\nSource: us\n", "line 5, .* --footer"),
        ("n,x\na,9007199254740992\nb,9007199254740993\n", "rounding to float64"),
        ("x,y\n1,2\n3,inf\n", "line 3, column 'y': the value is infinite"),
        ("x,y\n1,$2\n3,$4\n", r"'\$2' is not a number"),
        ("x;y\n1.234;2\n3;4\n", "'1.234' could have decimals or thousands; .* --decimal"),
        ('x,y\n"1,234",2\n3,4\n', "'1,234' could have decimals or thousands"),
        ("x;y\n1,5;2\n2,5;3\n1.25;4\n", "line 4, column 'x': '1.25' .* --decimal"),
        ("x\n1,5\n2,5\n", "--delimiter"),
        ("x,y\n1,2,3\n4,5,6\n", "line 1: .* does not name all"),
        ("x,y\n1,2\n3,4,5\n6,7\n8,9\n", "line 3: 3 fields"),
        ('x,n\n1,a\n2,"b\n3,c\n4,d\n', "line 3: a quoted value"),
        ("land,2019,2020\na,1,2\nb,3,4\n", "--header or --no-header"),
        ("a,b\nc,d\n", "no numeric column"),
        ("x,y\n", "no rows"),
        ("", "no rows"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "cannot read t.csv"),
    ],
)
def test_what_cannot_be_read_is_named(text, message):
    with pytest.raises(InputError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("1,2.5\n3,4.5\n", ["f0", "f1"]),
        ("1.0e+00  2.5\n3 4.5\n", ["f0", "f1"]),
        (",0,1\n0,1,2.5\n1,3,4.5\n", ["0", "1"]),
        ("ID,select,x,empty\n8,1,2.5,\n9,3,4.5,\n", ["select", "x"]),
        ("# x y\n1 2.5\n3 4.5\n", ["x", "y"]),
        ('"x" "y"\n"1" 1 2.5\n"2" 3 4.5\n', ["x", "y"]),
        ("x\ty\nBRCA1\t1\t2.5\nTP53\t3\t4.5\n", ["x", "y"]),
        ('n,v\na,"{1,2.5}"\nb,"[np.float32(3.0), np.float32(4.5)]"\n', ["v"]),
        ("PAR1,PAR2\n1,2.5\n3,4.5\n", ["PAR1", "PAR2"]),
        ("x,y\n-,1/s\n1,2.5\n3,4.5\n", ["x", "y"]),
        ("a,a\n1,2.5\n3,4.5\n", ["a", "a.1"]),
    ],
)
def test_default_columns(text, names):
    assert read(text)[:2] == (names, [[1, 2.5], [3, 4.5]])


def test_names_match_in_another_case_unless_that_is_ambiguous():
    assert read(CLEAN, columns="Y, X")[:2] == (["y", "x"], [row[::-1] for row in EXPECTED[1]])
    assert read("ab,AB\n1,2\n", columns="AB")[1] == [[2]]
    with pytest.raises(InputError, match="both 'ab' and 'AB'"):
        read("ab,AB\n1,2\n", columns="Ab")


def test_a_first_row_with_gaps_is_no_title_without_a_header():
    with pytest.raises(InputError, match="line 1, column 'f1': the value is missing"):
        read("1,,\n2,3,4\n5,6,7\n", header=False)


def test_a_zip_that_cannot_be_used_says_why():
    locked = bytearray(zipped("t.csv"))
    locked[locked.index(b"PK\1\2") + 8] |= 1
    for data, message in [(bytes(locked), "password"), (zipped("a.csv", "b.csv"), "archive of 2 files")]:
        with pytest.raises(InputError, match=message):
            read(data)
    out, into = os.pipe()
    os.write(into, zipped("t.csv"))
    os.close(into)
    with open(out), pytest.raises(InputError, match="not a pipe"):
        read(Path(f"/dev/fd/{out}"))


def test_spaces_within_quotes_are_kept():
    assert read('n,x\n" a ",1\n b ,2\n', append="n")[2] == {"n": [" a ", "b"]}


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "BATCH_BYTES", 512)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(
    ("delimiter", "mark", "end"), [(",", ".", "\n"), (";", ",", "\r\n"), ("\t", ".", "\r")]
)
def test_regular_and_irregular_chunks_agree_with_python(monkeypatch, delimiter, mark, end):
    taken = []

    def counted(function):
        return lambda *given: (batch := function(*given)) and (taken.append(function.__name__) or batch)

    monkeypatch.setattr(Parser, "_with_arrow", counted(Parser._with_arrow))
    monkeypatch.setattr(Parser, "_row_by_row", counted(Parser._row_by_row))
    rng = random.Random(0)

    def number():
        value = rng.gauss(0, 10 ** rng.randint(-3, 9))
        return rng.choice(
            [f"{value:.{rng.randint(0, 9)}f}"] * 9 + [repr(value), f"{value:.18e}", "-.5", "5.", " 7"]
        )

    odd = ["a,b;c", 'say "hi"', "two\nlines", "é", "", " padded "]
    rows = [[number(), rng.choice(["n"] * 60 + odd), number()] for _ in range(3000)]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, quoting=csv.QUOTE_MINIMAL)
    writer.writerows([["x", "n", "y"], *([cell.replace(".", mark) for cell in row] for row in rows)])
    _, values, appended = read(text.getvalue().replace("\r\n", end), columns="y,x", append="n")
    assert values == [[float(y), float(x)] for x, _, y in rows]
    assert appended == {"n": [row[1].strip() for row in rows]}
    assert len(set(taken)) == 2


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1,1.5.2,", "column 'y': '1.5.2' is not a number"),
        ("1,-,", "column 'y': the value is missing"),
        ('1,"1,234",', "'1,234' is not a number"),
        ("1,2,,4", "4 fields"),
        ("1,2,3", "column 'late' has numbers"),
    ],
)
def test_a_fault_far_down_a_file_has_its_line(end, line, message):
    lines = ["x,y,late", *["1,2,"] * 500, "", line, *["1,2,"] * 500]
    with pytest.raises(InputError, match=f"line 503.*{message}"):
        read(end.join(lines))


@pytest.mark.parametrize("delimiter", ", ")
def test_arrow_and_the_csv_module_give_the_same_rows_and_lines(delimiter):
    rng = random.Random(0)
    cells = ["1", "2.5", "a"] * 3 + ["", " ", " b", '"c,d"', '" e "', '"f\ng"', '""', '"h""i"', ' "j"', 'k"']
    table = Table(name="t", columns=dict.fromkeys("xyz", Column(pa.string())), parts=None)
    parser = Parser(table, delimiter, 3, Wanted({}, [], ["z", "x"]))
    for _ in range(300):
        rows = (",".join(rng.choices(cells, k=rng.choice([3] * 9 + [0, 2]))) for _ in range(3))
        data = rng.choice(["\n", "\r\n", "\r"]).join(["1,2,3", *rows]).replace(",", delimiter).encode()
        chunk = chunks.Chunk(data, range(7, 7 + chunks.count_lines(data)), last=True)
        found, expected = parser.parse(chunk), parser._row_by_row(chunk)
        assert (found.cells, list(found.places)) == (expected.cells, list(expected.places)), data


@pytest.mark.usefixtures("small_chunks")
def test_an_inch_mark_is_not_a_quote():
    assert read("n,x\n" + ("a,1\n" * 90 + '5" nail,2\n') * 9, append="n")[2]["n"].count('5" nail') == 9

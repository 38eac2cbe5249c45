import json
from decimal import Decimal
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse

from clio_client.errors import InputError, LimitError
from clio_ml.tables.readers import chunks, lines
from tests.clio_ml.tables.files import read

COLUMNS = {"code": ["007", "1E5"], "x": [0.1, -2.0], "y": [3, 4]}
VALUES = [[0.1, 3], [-2, 4]]
EXPECTED = (["x", "y"], VALUES, {"code": COLUMNS["code"]})


def workbook(*sheets):
    book = openpyxl.Workbook()
    for at, rows in enumerate(sheets):
        sheet = book.create_sheet(f"S{at}")
        for row in rows:
            sheet.append(row)
    book.save("t.XLSX")
    return Path("t.XLSX")


def test_named_formats_agree():
    pq.write_table(pa.table(COLUMNS | {"x": [Decimal("0.1"), Decimal(-2)]}), "t.parquet")
    records = [dict(zip(COLUMNS, row, strict=True)) for row in zip(*COLUMNS.values(), strict=True)]
    Path("t.jsonl").write_text("\n\n".join(map(json.dumps, records)))
    sheet = workbook([[], ["A title"], list(COLUMNS), *(list(each.values()) for each in records)])
    frame = pd.DataFrame(COLUMNS).astype({"code": "category", "y": "Int64"})
    for source in (Path("t.parquet"), Path("t.jsonl"), sheet, frame, pa.table(COLUMNS), COLUMNS):
        assert read(source, append="code") == EXPECTED


@pytest.mark.parametrize("layout", [np.array, np.asfortranarray, lambda rows: np.array(rows, ">f8")])
def test_npy(layout):
    np.save("t.npy", layout(VALUES))
    assert read(Path("t.npy"))[:2] == (["f0", "f1"], VALUES)
    assert read(Path("t.npy"), append="f1") == (["f0"], [[0.1], [-2]], {"f1": [3, 4]})


def test_a_json_number_is_appended_as_it_was_written():
    assert read('{"n": 1E5, "x": 1}\n{"x": 2, "n": 1.50}', "t.jsonl", append="n")[2] == {"n": ["1E5", "1.50"]}


def test_a_nested_json_value_keeps_its_numbers():
    assert read('{"n": [1, {"a": 2.5}], "x": 1}', "t.jsonl", append="n")[2] == {"n": ['[1, {"a": 2.5}]']}


@pytest.mark.parametrize("as_array", [False, True])
def test_the_later_chunks_of_json_read_as_the_first(monkeypatch, as_array):
    monkeypatch.setattr(chunks, "BATCH_BYTES", 1024)
    monkeypatch.setattr(lines, "BATCH_BYTES", 97)
    notes = ['a "b", [c]', "d\\", "2024-01-01", None, "é},{"]
    records = [
        {"n": at, "note": notes[at % 5], "x": at / 7 if at > 50 else at, "v": [at, 0.5], "more": {"a": [at]}}
        for at in range(300)
    ]
    records[200] |= {"n": 1.5, "x": "2.5"}
    text = json.dumps(records, indent=1) if as_array else "\n".join(map(json.dumps, records))
    _, values, appended = read(text, "t.json", columns="x,v", append="n,note")
    assert values == [[float(each["x"]), *each["v"]] for each in records]
    assert appended == {"n": [str(each["n"]) for each in records], "note": notes * 60}
    for last in ("null", '{"x": true}', '{"x": 1} {"x": 2}'):
        with pytest.raises(InputError, match="line 301"):
            read("\n".join([*map(json.dumps, records), last]), "t.json", columns="x")


def test_a_true_number_is_never_read_as_thousands():
    Path("t.jsonl").write_text('{"x": 1.234, "y": "1,5"}\n{"x": 2, "y": 2.125}\n')
    for source in (Path("t.jsonl"), workbook([["x", "y"], [1.234, "1,5"], [2, 2.125]])):
        with pytest.raises(InputError, match="--decimal"):
            read(source)
        assert read(source, decimal=",")[1] == [[1.234, 1.5], [2, 2.125]]


def test_options_that_cannot_apply_are_refused():
    with pytest.raises(InputError, match="not for jsonl"):
        read('{"x": 1}\n{"x": 2}\n', "t.jsonl", footer=1)
    with pytest.raises(InputError, match="column 'w' holds list"):
        read({"x": [1], "w": [[1]]}, weight_column="w")


def test_faults_name_their_place():
    pq.write_table(pa.table({"x": [1.0, None]}), "t.parquet")
    np.save("t.npy", np.array([{}], object))
    np.savez("bad.npz", format="csr")
    Path("zip.npy").write_bytes(Path("bad.npz").read_bytes())
    Path("bad.parquet").write_text("x,y\n1,2\n")
    Path("bad.xlsx").write_text("x,y\n1,2\n")
    Path("t.jsonl").write_text('{"x": 1}\n\n{"x": \n')
    for source, message in [
        (Path("t.parquet"), "row 1, column 'x': the value is missing"),
        (pd.DataFrame({"x": [1, 2, "oops"]}), "row 2, column 'x': 'oops' is not a number"),
        (workbook([[], ["x", "y"], [1, 2], [3, None], [5, 6]]), "line 4, column 'y'"),
        ({"x": 1}, "column 'x' is one value"),
        (Path("bad.npz"), "not a CSR matrix"),
        (Path("zip.npy"), "cannot read zip.npy"),
        (Path("t.jsonl"), "line 3 is not a JSON object"),
        *((Path(name), f"cannot read {name}") for name in ("t.npy", "bad.parquet", "bad.xlsx", "absent.csv")),
    ]:
        with pytest.raises(InputError, match=message):
            read(source)


def test_a_wrapped_cell_does_not_shift_the_row_in_an_error():
    with pytest.raises(InputError, match="line 3, column 'y'"):
        read(workbook([["net\nsales", "y"], [1, 2], [3, None], [5, 6]]))


def test_a_workbook_with_two_tables_needs_a_sheet():
    book = workbook([["x"], [1]], [["x"], [2]])
    with pytest.raises(InputError, match="S0, S1; choose one with --sheet"):
        read(book)
    assert read(book, sheet="s1")[1] == [[2]]
    assert read(workbook([["Read me"], ["Sales in euros"]], [["x"], [3]]))[1] == [[3]]


def test_partitions():
    files = {
        "y=1/m=02": "x,z\n1,2\n",
        "y=1/m=10": "Z;X\n4,5;3\n",
        "y=2/m=02": "x,z\n5,6\n",
        "y=3/m=02": "x,z\n",
    }
    for folder, text in files.items():
        Path("t", folder).mkdir(parents=True)
        Path("t", folder, "part.csv").write_text(text)
    Path("t/_SUCCESS").write_text("done")
    assert read(Path("t"), append="m") == (["x", "z"], [[1, 2], [3, 4.5], [5, 6]], {"m": ["02", "10", "02"]})
    assert read(Path("t"), partitions="y=2,y=1/m=10", columns="x,z")[1] == [[3, 4.5], [5, 6]]
    assert read(Path("t"), partitions="m=02")[1] == [[1, 2], [5, 6]]
    with pytest.raises(InputError, match="no partition 'y=9'; it has y=1/m=02"):
        read(Path("t"), partitions="y=9")


def test_sparse_forms_agree():
    rows = [[0, 1.5, 0, 2], [0, 0, 0, 0], [-1, 0, 3, 0]]
    scipy.sparse.save_npz("t.npz", scipy.sparse.csr_array(rows))
    assert read(Path("t.npz"))[1] == rows
    assert read('id,kv\n1,"3:2, 1:1.5,"\n2,\n3,"0:-1,2:3"\n')[1] == rows
    odd = "n,a,b\np,3=2,1=1.5\nq,,\nr,2=3;0=-1,\n"
    assert read(odd, sparse=True, item_delimiter=";", kv_delimiter="=")[1] == rows
    libsvm = "# made by hand\n+1 qid:4 1:1.5  3:2 # note\n-1\n2\t0:-1 2:3\n"
    assert read(libsvm, "t.svm", append="label") == (["features"], rows, {"label": ["+1", "-1", "2"]})


@pytest.mark.parametrize(
    ("cells", "error", "message"),
    [
        ("1:2,1:3", InputError, "line 3, column 'b': the key 1 is repeated"),
        ("1:2,x:3", InputError, "line 3, column 'b': 'x:3' is not"),
        ("-1:2,", InputError, "line 3, column 'a'"),
        ("1:nan,", InputError, "line 3, column 'a'"),
        ("1:2 3:4,", InputError, "--item-delimiter"),
        ("2000000:1,", LimitError, "2,000,000 features"),
    ],
)
def test_bad_pairs(cells, error, message):
    with pytest.raises(error, match=message):
        read(f"a,b\n0:1,5:1\n{cells}\n", sparse=True, columns="a,b")

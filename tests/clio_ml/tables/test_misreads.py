"""A file gives the clean file's result, or the job stops with the cause and the flag."""

import json
import zipfile
from compression import zstd
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest

from clio_client.errors import InputError
from clio_ml.tables.readers import chunks, delimited
from clio_ml.tables.rows import totals
from tests.clio_ml.tables.files import columns_of, read

ROWS = [[1, 2], [2, 3], [50, 60], [55, 66]]
CLEAN = "name,a,b/x,1,2/y,2,3/z,50,60/w,55,66"


def lines(text):
    return text.replace("/", "\n") + "\n"


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("CustomerID", [10001, 10002, 10007, 10002]),
        ("customerid", [7, 31, 12, 4]),
        ("index", [0, 1, 2, 3]),
        ("Postal Code", [94110, 10001, 60614, 10001]),
        ("order_no", [17, 4, 90, 33]),
        ("Kunde", [50001, 50002, 50003, 50004]),
        ("customer", [4021, 1187, 9034, 5550]),
        ("zip_cd", [94110, 10001, 60614, 10001]),
        ("patientid", [7, 7, 12, 4]),
        ("mobile", [5550123, 5550188, 5550142, 5550110]),
        ("area", ["00501", 94110, 10001, 60614]),
        ("contact", [4155550123, 2125550188, 3125550142, 6175550110]),
        ("contact", ["+1 415 555 012", "+1 212 555 018", "+1 312 555 014", "+1 617 555 011"]),
    ],
)
def test_ids_are_left_out_and_said_so(clio, name, cells):
    pd.DataFrame(ROWS, columns=["a", "b"]).assign(**{name: cells}).to_csv("t.csv", index=False)
    assert f"column {name!r} looks like ids" in clio("kmeans t.csv --k 2 --out out")
    assert list(columns_of("out/centers.csv")) == ["cluster_index", "a", "b"]
    assert read(Path("t.csv"), columns=["*", name])[0] == ["a", "b", name]


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("x", range(1, 7)),
        ("year", range(2015, 2021)),
        ("age", range(20, 26)),
        ("mobile", [120, 450, 330, 90, 75, 800]),
        ("no", [80, 90, 700, 600, 31, 12]),
        ("hybrid", [3, 9, 4, 12, 7, 1]),
        ("lines of code", [120, 5000, 340, 900, 77, 15]),
        ("population", [331002651, 212559417, 145934462, 126476461, 128932753, 102334404]),
        ("revenue", [millions * 10**6 for millions in (1200, 4500, 9800, 3100, 2700, 1900)]),
    ],
)
def test_measures_are_not_taken_for_ids(name, cells):
    table = pd.DataFrame({name: cells, "b": [2.5, 3, 60, 66, 7, 9]})
    assert read(table.to_csv(index=False))[0] == [name, "b"]


def test_a_numbering_is_known_by_its_values_in_any_format():
    rng = np.random.default_rng(0)
    columns = {
        "asiakas": rng.permutation(np.arange(7000, 7600, 2)),
        "income": rng.integers(20_000, 99_999, 300),
        "amount paid": rng.choice(10**6, 300, replace=False),
        "number of visits": rng.integers(9, size=300),
    }
    for source in (columns, pd.DataFrame(columns).astype(float).to_csv(index=False)):
        assert read(source)[0] == list(columns)[1:]
    assert read({"Klant": [10001, 10002, 10005, 10009], "b": [2, 3, 60, 66]})[0] == ["b"]
    assert read({"step": np.arange(30)})[0] == ["step"]
    with pytest.raises(InputError, match="no numbers but zip"):
        read({"zip": [94110, 10001], "name": ["a", "b"]})


@pytest.mark.parametrize(
    ("text", "where"),
    [
        (CLEAN + "/All,108,131", "line 6"),
        (CLEAN + "/,108,131", "line 6"),
        (CLEAN + "/Gesamt,108,131/Mittel,27,32.75", "lines 6, 7"),
        (CLEAN + "/Gesamt,108,1.21", "line 6"),
        (CLEAN + "/Moyenne,27,32.75", "line 6"),
        (CLEAN.replace("/x", "/All,108,131/x"), "line 2"),
        (CLEAN.replace("/z", "/All,108,131/z"), "line 4"),
        (CLEAN.replace("/z", "/N,3,5/z") + "/S,105,126", "lines 4, 7"),
        (CLEAN.replace("/z", "/N,3,5/z") + "/S,105,126/All,108,131", "lines 4, 7, 8"),
        (CLEAN.replace("/x", "/All,108,131/N,3,5/x").replace("/z", "/S,105,126/z"), "lines 2, 3, 6"),
        (CLEAN.replace("/y", "/N,1,2/y") + "/S,107,129", "lines 3, 7"),
    ],
)
def test_totals_are_found_by_their_arithmetic(text, where):
    with pytest.raises(InputError, match=f"{where}: .* --totals drop"):
        read(lines(text))
    assert read(lines(text), totals="drop")[1] == ROWS
    assert len(read(lines(text), totals="keep")[1]) == text.count("/")


def test_a_subtotal_of_only_some_rows():
    with pytest.raises(InputError, match="line 5: "):
        read(lines("name,a,b/x,120,210/y,230,340/q,150,90/North,500,640/z,50,60/w,55,66"))


@pytest.mark.parametrize("position", [0, 300])
def test_a_rounded_total_at_either_end_of_a_long_table(monkeypatch, position):
    monkeypatch.setattr(totals, "HEAD_ROWS", 50)
    monkeypatch.setattr(chunks, "BATCH_BYTES", 512)
    rows = np.random.default_rng(1).lognormal(3, 1, (300, 3))
    text = pd.DataFrame(np.insert(rows, position, rows.sum(axis=0), axis=0), columns=list("abc"))
    text = text.to_csv(index=False, float_format="%.1f")
    with pytest.raises(InputError, match=f"line {position + 2}: "):
        read(text)
    assert read(text, totals="drop")[1] == rows.round(1).tolist()


@pytest.mark.parametrize("below", [True, False])
def test_the_subtotals_of_long_groups(monkeypatch, below):
    monkeypatch.setattr(totals, "HEAD_ROWS", 50)
    monkeypatch.setattr(chunks, "BATCH_BYTES", 4096)
    groups = np.random.default_rng(1).integers(1, 500, (3, 200, 2))
    rows = np.insert(groups, 200 * below, groups.sum(axis=1), axis=1).reshape(-1, 2)
    text = pd.DataFrame(rows, columns=["a", "b"]).to_csv(index=False)
    with pytest.raises(InputError, match="lines 202, 403, 604: " if below else "lines 2, 203, 404: "):
        read(text)
    assert read(text, totals="drop")[1] == groups.reshape(-1, 2).tolist()


def test_a_total_of_few_rows_needs_a_label_that_stands_out():
    text = lines("name,a,b/p1,50,51/p2,100,99/p3,150,150")
    assert len(read(text)[1]) == 3
    for label in ("", "All"):
        with pytest.raises(InputError, match="line 4: "):
            read(text.replace("p3", label))


def test_rare_counts_and_fill_values_are_no_totals():
    rng = np.random.default_rng(0)
    counts, filled = rng.poisson(0.3, (300, 20)), rng.normal(size=(300, 3))
    counts[-1], filled[[150, 280]] = 0, 1e30
    for rows in (counts, filled):
        table = pd.DataFrame(rows).add_prefix("x").assign(name="shop")
        assert len(read(table)[1]) == 300


def test_the_margins_of_a_pivot_table():
    sales = pd.DataFrame({"shop": list("aabbcc"), "year": ["old", "new"] * 3, "sold": [12, 7, 30, 41, 9, 18]})
    with pytest.raises(InputError, match="row 3: "):
        read(sales.pivot_table("sold", "shop", "year", "sum", margins=True))


def test_ordinary_rows_are_seldom_taken_for_totals():
    rng = np.random.default_rng(2)
    tables = [[[0, 0], [1, 1], [100, 100], [101, 101]], [[1, 2], [2, 4], [3, 6], [4, 8]], [[5, 5]] * 6]
    tables.append([[center + step, center] for step in range(2) for center in (100, 200, 300)])
    for rows, dims in [(8, 2), (12, 1), (30, 2), (200, 1), (200, 3)] * 3:
        shape = rows, dims
        tables += rng.integers(1, 6, shape), rng.poisson(0.5, shape), rng.zipf(1.8, shape)
        tables += rng.normal(size=shape).round(2), rng.integers(100, size=shape)
    for rows in [3, 4, 10] * 10:
        tables.append((50 * rng.integers(5, size=(rows, 1)) + rng.normal(size=(rows, 2))).round())
    for table in tables:
        columns = {f"x{at}": column for at, column in enumerate(np.transpose(table))}
        assert read(columns, columns=list(columns))[1] == np.asarray(table).tolist()


@pytest.mark.parametrize(
    "names", ["202401,202402", "122023,12024", "2024.1,2024.2", "45355,45386", "10,20", "0.5,2", "25%,75%"]
)
def test_a_header_of_numbers_stops_the_job(names):
    text = lines(CLEAN.replace("name,a,b", f"store,{names}"))
    with pytest.raises(InputError, match=r"line 1: .* --header or --no-header"):
        read(text)
    assert read(text, header=True)[1] == ROWS


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.removeprefix("name,a,b/"),
        "1,2,3/2,1,3/5,4,5/4,1,2",
        "0,1/0.5,1/10,10.5/10.5,11",
        "54620,56000/1200,98000/77000,310/45000,91000",
        "21.4,20.3/41.4,41.0/41.1,38.3/41.1,40.8",
        "Dmitri,3,5,9/Ann,4,1,7/Carla,8,9,2/Eve,6,2,3",
    ],
)
def test_a_first_row_of_data_is_not_taken_for_a_header(text):
    assert len(read(lines(text))[1]) == 4


@pytest.mark.parametrize(
    "form",
    [
        "{} kg",
        "{}m2",
        "USD {}",
        "{} EUR",
        "₹{}",
        "R$ {}",
        "{} °C",
        "<{}",
        "{} US dollars",
        "JPY{}",
        "{} ± 0.2",
    ],
)
def test_amounts_with_units_stop_the_job(form):
    text = "a,b,c\n" + "".join(f"{a},{b},{form.format(b + 900)}\n" for a, b in ROWS)
    with pytest.raises(InputError, match=r"line 2, column 'c': .* --exclude"):
        read(text)
    assert read(text, exclude="c")[1] == ROWS


@pytest.mark.parametrize(
    "form", ["Store {}", "p{}", "2024-01-{}", "{}th", "10:{}", "{} Jan", "{}pm", "<={}K"]
)
def test_labels_with_digits_are_text(form):
    assert read("a,b,c\n" + "".join(f"{a},{b},{form.format(a + 3)}\n" for a, b in ROWS))[1] == ROWS


def test_addresses_are_text():
    streets = ["12 Main St", "7 Elm Road", "301 High St", "5 Park Lane"]
    assert read({"a": [1, 2, 50, 55], "address": streets})[0] == ["a"]


def test_lakhs():
    assert read('a,b\n1,"1,00,000"\n2,"12,34,567.5"\n')[1] == [[1, 100_000], [2, 1_234_567.5]]


@pytest.mark.parametrize("delimiter", "\t;|, ")
def test_points_that_may_group_thousands(delimiter):
    text = lines("a,b/1.200,1/1.350,2/950,4").replace(",", delimiter)
    with pytest.raises(InputError, match="--decimal"):
        read(text)
    assert read(text, decimal=",")[1] == [[1200, 1], [1350, 2], [950, 4]]


@pytest.mark.parametrize("delimiter", ";\t")
def test_a_mark_that_first_comes_far_down(monkeypatch, delimiter):
    monkeypatch.setattr(delimited, "HEAD_BYTES", 100)
    top = f"a{delimiter}b\n" + f"950{delimiter}1\n" * 50
    with pytest.raises(InputError, match=r"'1\.200' could have decimals or thousands"):
        read(f"{top}1.200{delimiter}2\n")
    for cell in ("2.5", "2,5"):
        assert read(f"{top}{cell}{delimiter}2\n")[1][-1] == [2.5, 2]


def test_fixed_decimals_between_tabs():
    table = pd.DataFrame(np.random.default_rng(0).uniform(1, 99, (8, 2)).round(3), columns=["a", "b"])
    assert read(table.to_csv(sep="\t", index=False, float_format="%.3f"))[1] == table.to_numpy().tolist()


@pytest.mark.parametrize("orient", ["columns", "split", "table"])
def test_a_json_document_is_not_taken_for_one_row(orient):
    with pytest.raises(InputError, match="one nested JSON object"):
        read(pd.DataFrame(ROWS).to_json(orient=orient), "t.json")


def test_a_json_key_that_comes_late(clio, monkeypatch):
    monkeypatch.setattr(chunks, "BATCH_BYTES", 512)
    Path("t.jsonl").write_text('{"a": 1}\n' * 300 + '{"a": 2, "b": 5}\n')
    assert "line 301: the first rows have no key 'b'" in clio("kmeans t.jsonl --k 1 --out out", 2)
    assert read(Path("t.jsonl"), columns="a,b", missing="drop")[1] == [[2, 5]]
    assert read(Path("t.jsonl"), exclude="b")[0] == ["a"]
    assert "left out: b" in clio("kmeans t.jsonl --k 1 --columns a --out out")
    with pytest.raises(InputError, match="no column 'c'"):
        read(Path("t.jsonl"), columns="a", append="c")


def test_json_arrays_feather_and_pzstd():
    records = [{"a": a, "b": b} for a, b in ROWS]
    for name in ("t.json", "t"):
        assert read("\ufeff" + json.dumps(records, indent=2), name)[1] == ROWS
    with pytest.raises(InputError, match="row 1, column 'b': the value is missing"):
        read(json.dumps([records[0], {"a": 1}], indent=2), "t.json")
    with pytest.raises(InputError, match="not a JSON array of objects"):
        read(json.dumps(records)[:-1], "t.json")
    table = pa.Table.from_pylist(records)
    for name, new in ("t.feather", pa.ipc.new_file), ("t.arrows", pa.ipc.new_stream), ("u", pa.ipc.new_file):
        with new(name, table.schema) as writer:
            writer.write_table(table, 3)
        assert read(Path(name))[1] == ROWS
    frames = map(zstd.compress, (lines(CLEAN)[:14].encode(), lines(CLEAN)[14:].encode()))
    packed = b"".join(b"\x50\x2a\x4d\x18\4\0\0\0" + len(each).to_bytes(4, "little") + each for each in frames)
    assert read(packed, "t.csv.zst")[1] == ROWS


def saved_book(third_column):
    book = openpyxl.Workbook()
    for row in [["a", "b", "c"], *([*row, cell] for row, cell in zip(ROWS, third_column, strict=True))]:
        book.active.append(row)
    for cell in book.active["C"]:
        cell.number_format = "00000"
    hidden = book.create_sheet("lookup")
    hidden.append([1, 2])
    hidden.sheet_state = "veryHidden"
    book.save("t.xlsx")
    return Path("t.xlsx")


def test_a_workbooks_codes_are_as_it_shows_them():
    found = read(saved_book([501, 94110, 7, 123456]), append="c")
    assert found == (["a", "b"], ROWS, {"c": ["00501", "94110", "00007", "123456"]})


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([0.5, "#DIV/0!", 1.5, 2], "line 3, column 'c': '#DIV/0!' is a spreadsheet's error"),
        (["#REF!"] * 4, "line 2, column 'c'"),
        (["=A2*B2"] * 4, "line 2, column 'c': its formula was never calculated"),
    ],
)
def test_a_workbooks_errors_are_not_gaps(cells, message):
    with pytest.raises(InputError, match=message):
        read(saved_book(cells), missing="drop")
    assert read(Path("t.xlsx"), exclude="c")[1] == ROWS


@pytest.mark.parametrize("value", [0, 7])
def test_a_formulas_stored_value_counts_unless_it_is_a_placeholder(value):
    with zipfile.ZipFile(saved_book(["=A2*B2"] * 4)) as old, zipfile.ZipFile("u.xlsx", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"<v />", b"<v>%d</v>" % value))
    if value:
        assert read(Path("u.xlsx"), append="c")[2] == {"c": ["00007"] * 4}
    else:
        with pytest.raises(InputError, match="never calculated"):
            read(Path("u.xlsx"))


def test_a_column_with_all_the_variance_is_named(clio):
    Path("t.csv").write_text(lines("name,joined,a/x,45355,1/y,44000,2/z,45360,50/w,44010,55"))
    assert "Column 'joined' has 99.9% of the variance" in clio("kmeans t.csv --k 2 --out out")
    assert "variance" not in clio("kmeans t.csv --k 2 --standardize --out scaled")


def test_rounding_is_not_standardized(clio):
    Path("t.csv").write_text(lines(f"a,c/0,0.3/1,{0.1 + 0.2}/50,0.3/51,{0.1 + 0.2}"))
    clio("kmeans t.csv --init-rows 0,3 --standardize --out out")
    found = pd.read_csv("out/assignments.csv")
    assert found["cluster_index"].tolist() == [0, 0, 1, 1]
    assert np.allclose(found["distance"], 0.5 / np.std([0, 1, 50, 51]))


def test_a_prediction_checks_the_header_and_the_units(clio, capsys):
    Path("t.csv").write_text(lines(CLEAN))
    clio("kmeans t.csv --k 2 --out fit --save-model m")
    Path("bare.csv").write_text(lines("2,1/60,50"))
    assert "--no-header" in clio("predict bare.csv --model m --out out", 2)
    assert json.loads(clio("predict bare.csv --model m --columns f1,f0 --out out --json"))["warnings"] == []
    Path("cents.csv").write_text(lines("a,b/100,200/5000,6000"))
    (warning,) = json.loads(clio("predict cents.csv --model m --out cents --json"))["warnings"]
    assert "2 of 2 rows lie far from every centre" in warning


@pytest.mark.parametrize(
    ("metric", "row", "message"),
    [("cosine", "0,0", "u.csv, line 4: the data has only zeros"), ("kl", "3,-1", "line 4, column 'b': ")],
)
def test_a_modules_error_gives_the_line(clio, metric, row, message):
    Path("t.csv").write_text(lines(CLEAN))
    Path("u.csv").write_text(lines(f"a,b/1,NA//{row}/4,4"))
    clio(f"kmeans t.csv --k 2 --init first --metric {metric} --out fit --save-model m")
    for command in (f"kmeans t.csv u.csv --k 2 --metric {metric}", "predict t.csv u.csv --model m"):
        assert message in clio(f"{command} --missing drop --out out", 2)

import gzip
import subprocess
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest
import scipy.io
import scipy.sparse
import xlwt
from handmade import given, make_spec, observed, restored
from numpy.testing import assert_array_equal

from emdsl.data.files import open_file
from emdsl.runtime.base.faults import Fault, InputError
from emdsl.runtime.dataset.binding import bind_data
from emdsl.runtime.dataset.rows import PlainCsv
from emdsl.runtime.dataset.tables import FileHints

SPEC = make_spec(given("kind", labels="Kind"), observed("y"))
ONE = make_spec(observed("y"))
FRAME = pd.DataFrame({"kind": ["a", "é", "a"], "y": [1.5, np.nan, -2.25]})
FORMS = {
    "clean": "kind,y\na,1.5\né,\na,-2.25\n",
    "semicolons and decimal commas": "kind;y\na;1,5\né;NA\na;-2,25\n",
    "quoted decimal commas": 'kind,y\na,"1,5"\né,\na,"-2,25"\n',
    "tabs": "kind\ty\na\t1.5\né\tNaN\na\t-2.25",
    "byte-order mark": "\ufeffkind,y\r\na,1.5\r\né,\r\na,-2.25\r\n",
    "mixed line ends": "kind,y\r\na,1.5\né,\r\na,-2.25\n",
    "title": "Results; kind, of\n\nkind,y\na,1.5\né,\na,-2.25\n",
    "empty rows": "kind,y\n\na,1.5\n  \né,\na,-2.25\n,\n,\n\n",
    "stray spaces and case": " Kind , Y \n a , 1.5 \ne\u0301, NA \na,-225e-2\n",
    "row names of pandas": ",kind,y\n0,a,1.5\n1,é,\n2,a,-2.25\n",
    "row names of R": '"kind","y"\n"1","a",1.5\n"2","é",NA\n"3","a",-2.25\n',
    "write.table of R": '"kind" "y"\n"1" "a" 1.5\n"2" "é" NA\n"3" "a" -2.25\n',
    "trailing separators": "kind,y\na,1.5,\né,,\na,-2.25,\n",
    "aligned": "  kind      y\n     a    1.5\n     é      .\n     a  -2.25  \n",
    "aligned, with row names": "  kind     y\n1    a   1.5\n2    é    NA\n3    a -2.25\n",
    "one space, with an empty cell": "kind y z\na 1.5 0\né  0\na -2.25 0\n",
    "unused columns": 'x,x,"y\nz",y,kind\n?,"a\nb",inf,1.5,a\n,,,,é\n1,2,3,-2.25,a\n',
}


def write(folder, text, name="data.csv"):
    (folder / name).write_bytes(text.encode())
    return folder / name


def assert_is_the_frame(dataset):
    assert dataset.givens.labels["Kind"] == ["a", "é"]
    assert_array_equal(restored(dataset, "y"), FRAME.y)
    assert_array_equal(restored(dataset, "kind"), [0, 1, 0])


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_text_file_reads_the_same(tmp_path, form):
    assert_is_the_frame(bind_data(SPEC, write(tmp_path, FORMS[form])))


def test_other_formats_read_the_same(tmp_path):
    FRAME.to_parquet(tmp_path / "a.parquet")
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        pd.DataFrame({"notes": ["see the next sheet"]}).to_excel(book, sheet_name="about")
        FRAME.to_excel(book, sheet_name="data", startrow=2)
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(FORMS["clean"].encode()))
    np.savez(tmp_path / "a.npz", kind=FRAME.kind.to_numpy(str), y=FRAME.y)
    for name in ("a.parquet", "a.xlsx", "a.csv.gz", "a.npz"):
        assert_is_the_frame(bind_data(SPEC, str(tmp_path / name)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("kind,y\na,1\n\na,two\n", r"row 2 \(line 4 of data.csv\), column 'y': 'two' is not a number"),
        ("kind,y\na,inf\n", r"line 2 .*column 'y': inf is infinite"),
        ("kind,y\n,1\n", r"line 2 .*column 'kind': the cell is empty"),
        ("kind,yy\na,1\n", "no column 'y'.*'kind', 'yy'"),
        ("kind,y,y\na,1,2\n", "more than once"),
        ("kind,y\na,1\na,1,5\n", "line 3: the header has 2 fields, but this row has 3"),
        ("kind,y,z\na,1,2\na,1\n", "line 3: the header has 3 fields, but this row has 2"),
        ('kind,y\na,1\n"b,2\nc,3\n', "line 3.*quotation mark"),
        ('kind,y\na,"1,234"\n', "decimal comma or a separator of thousands"),
        ("kind;y\na;1,5\na;1.234\n", "'1,5' in row 1.*'1.234' in row 2"),
        ("kind,y\na,1\na,2\nTotal,3\n", "line 4.*totals"),
        ("kind,y\n", "no rows"),
        ("", "is empty"),
    ],
)
def test_faults_are_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        bind_data(SPEC, write(tmp_path, text))


@pytest.mark.parametrize("name", ["a.parquet", "a.xlsx", "a.npz", "a.mtx", "a.csv.gz", "a.csv"])
def test_damaged_and_absent_files_are_named(tmp_path, name):
    with pytest.raises(InputError, match="cannot read .*No such file"):
        bind_data(SPEC, tmp_path / name)
    (tmp_path / name).write_bytes(b"kind,y\n\xe9,1\n")
    with pytest.raises(InputError, match=name):
        bind_data(SPEC, tmp_path / name)


def test_totals_in_a_workbook_are_refused(tmp_path):
    pd.DataFrame({"y": [1, 2, 3]}, index=["a", "b", "Total"]).to_excel(tmp_path / "a.xlsx")
    with pytest.raises(InputError, match="row 4 of sheet 'Sheet1' holds the totals"):
        bind_data(ONE, tmp_path / "a.xlsx")


def test_a_row_of_data_is_never_taken_for_the_header_in_silence(tmp_path):
    spec = make_spec(observed("y", "N J", labels="C"))
    with pytest.raises(InputError, match="no column '0'"):
        bind_data(spec, write(tmp_path, "a,b\n0,1\n1,1\n"), bind={"y": "0,1"})
    assert "above the header" in bind_data(spec, write(tmp_path, "a,b\np,q\nq,q\n"), bind={"y": "p,q"}).notes[0]


def test_a_type_does_not_rest_on_the_first_rows(tmp_path):
    dataset = bind_data(SPEC, write(tmp_path, "kind,y\n" + "1,1\n" * 50_000 + "x,0.5\n"))
    assert dataset.givens.labels["Kind"] == ["1", "x"]
    assert dataset.whole.data["y"][-1] == 0.5


def test_a_blank_line_in_one_column_is_an_empty_cell(tmp_path):
    dataset = bind_data(ONE, write(tmp_path, 'y\n1,5\n\n2\n""\n\n'))
    assert_array_equal(restored(dataset, "y"), [1.5, np.nan, 2, np.nan])


def test_a_row_of_separators_is_left_out_aloud_and_keeps_its_place(tmp_path):
    dataset = bind_data(SPEC, write(tmp_path, "kind,y\na,1\n,\na,2\n"))
    assert dataset.n == 2 and "line 3" in dataset.notes[0]
    assert_array_equal(restored(dataset, "y"), [1, np.nan, 2])


def test_codes_for_empty_cells(tmp_path):
    dataset = bind_data(ONE, write(tmp_path, "y\n1\n-99.0\n.\n"), missing=["-99", "."])
    assert dataset.gaps == {"y": 2}


def test_names_and_paths_stay_text(tmp_path):
    name = "y'); DROP TABLE t; -- $path"
    write(tmp_path, f"{name}\n9\n", "it's1.csv")
    dataset = bind_data(ONE, write(tmp_path, f"{name}\n4\n", "it's[1]*.csv"), bind={"y": name})
    assert_array_equal(restored(dataset, "y"), [4])


def test_matrices_in_every_form(tmp_path):
    spec = make_spec(given("doc", labels="Doc"), observed("word", labels="Word"), indexed="Doc Word")
    counts = np.array([[0, 2, 0], [0, 0, 0], [1, 3, 0]])
    sparse = scipy.sparse.coo_array(counts)
    scipy.sparse.save_npz(tmp_path / "m.npz", sparse)
    scipy.io.mmwrite(tmp_path / "m.mtx", sparse)
    frame = pd.DataFrame(counts, index=["p", "q", "r"], columns=["a", "b", "c"])
    frame.to_csv(tmp_path / "m.csv")
    frame.to_csv(tmp_path / "bare.csv", index=False)
    for data in (sparse, counts, frame, *(tmp_path / name for name in ("m.npz", "m.mtx", "m.csv", "bare.csv"))):
        dataset = bind_data(spec, data, cells=("doc", "word"))
        rebuilt = np.zeros((dataset.givens.size["Doc"], dataset.givens.size["Word"]))
        rebuilt[dataset.whole.data["doc"], dataset.whole.data["word"]] = dataset.whole.weight
        assert_array_equal(rebuilt, counts)
    assert bind_data(spec, tmp_path / "m.csv", cells="doc,word").givens.labels == {"Doc": [*"pqr"], "Word": [*"abc"]}
    with pytest.raises(InputError, match="cell in row 0 and column 1.*-2"):
        bind_data(spec, -sparse, cells="doc,word")
    with pytest.raises(InputError, match="cells="):
        bind_data(spec, sparse)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(ImportError, match=r"pip install .\.\[excel\]"):
        bind_data(SPEC, write(tmp_path, "", "a.xlsx"))


def test_reading_a_text_file_imports_nothing_heavy(tmp_path):
    script = (
        "import sys; from handmade import *; from emdsl.runtime.dataset.binding import bind_data;"
        "bind_data(make_spec(given('kind', labels='Kind'), observed('y')), sys.argv[1]);"
        "print({'pandas', 'pyarrow', 'polars', 'scipy'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, write(tmp_path, FORMS["clean"])]
    assert subprocess.check_output(command, cwd=Path(__file__).parent, text=True).strip() == "set()"


@pytest.mark.parametrize("last", ["3", "007", "-1", "", "word"])
@pytest.mark.parametrize("kinds", [4, 100])
def test_labels_are_read_as_written_however_they_began(kinds, last, tmp_path):
    texts = [*(str(at % kinds) for at in range(10_050)), last]
    table = open_file(str(write(tmp_path, "kind,y\n" + "".join(f"{text},1\n" for text in texts))), FileHints(("kind",)))
    cells = table.read({0: True}, frozenset())[0]
    assert [str(cells.values[code]) for code in cells.codes] == texts


def test_a_file_that_is_rewritten_is_read_anew_while_another_table_is_open(tmp_path):
    tables, path = [], tmp_path / "data.parquet"
    for value in (1.0, 2.0):
        pd.DataFrame({"y": [value]}).to_parquet(path)
        tables.append(open_file(str(path), FileHints(("y",))))
        assert tables[-1].read({0: False}, frozenset())[0].tolist() == [value]


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (b'"a\nb",y,kind\r\n', {}),
        (b"Title\nother,y,kind\r\n", {}),
        (b"\xef\xbb\xbf", {"columns": "other,y,kind"}),
        (b"other,y,kind\r\n", {"columns": "other,y,kind"}),
        (b"\xf6ther,y,kind\r\n", {"encoding": "cp1252"}),
    ],
)
@pytest.mark.parametrize("layout", ["commas", "aligned", "packed"])
def test_no_row_is_lost_below_any_header_whole_or_in_pieces(tmp_path, content, options, layout):
    content += "".join(f"é,{at},k\r\n" for at in range(3000)).encode(options.get("encoding", "utf-8"))
    if layout == "aligned":
        content = content.replace(b",", b"   ").replace(b"a\nb", b"a b")
    path = tmp_path / ("a.csv.gz" if layout == "packed" else "a.csv")
    path.write_bytes(gzip.compress(content) if layout == "packed" else content)
    whole = open_file(str(path), FileHints.of(["y", "kind"], **options))
    pieces = [piece() for piece in whole.pieces(1000, 10**6)]
    assert len(pieces) > 2
    for tables in ([whole], pieces):
        assert_array_equal(np.concatenate([each.read({1: False}, frozenset())[1] for each in tables]), range(3000))


def test_columns_that_are_aligned_only_further_down_and_names_that_are_too_few(tmp_path):
    dataset = bind_data(SPEC, write(tmp_path, "y kind\n" + "10 a\n" * 99 + " 5 a\n"))
    assert_array_equal(restored(dataset, "y"), [10] * 99 + [5])
    with pytest.raises(InputError, match="name its columns with columns="):
        bind_data(ONE, write(tmp_path, "5,1\n6,2\n"))
    with pytest.raises(InputError, match="this row has 2"):
        bind_data(ONE, tmp_path / "data.csv", columns="y")


def test_an_encoding_is_asked_for_wherever_the_first_foreign_byte_is(tmp_path):
    (tmp_path / "a.csv").write_bytes(("kind,y\n" + "a,1\n" * 9000 + "é,2\n").encode("cp1252"))
    with pytest.raises(InputError, match="encoding='cp1252'"):
        bind_data(SPEC, tmp_path / "a.csv")
    with pytest.raises(InputError, match="'cp9' is no encoding"):
        bind_data(SPEC, tmp_path / "a.csv", encoding="cp9")
    (tmp_path / "a.csv").write_text(FORMS["tabs"], encoding="utf-16")
    assert_is_the_frame(bind_data(SPEC, tmp_path / "a.csv", encoding="utf-16"))


@pytest.mark.parametrize("name", ["a.csv.gz", "a.xlsx", "a.npz", "a.dta", "a.parquet"])
def test_a_file_that_is_cut_short_or_fails_its_checksum_is_refused(tmp_path, name):
    frame, path = pd.DataFrame({"y": np.arange(3000.0) ** 0.5}), tmp_path / name
    writers = {".gz": frame.to_csv, ".xlsx": frame.to_excel, ".dta": frame.to_stata, ".parquet": frame.to_parquet}
    writers.get(path.suffix, lambda file: np.savez_compressed(file, y=frame.y))(path)
    content = path.read_bytes()
    middle = len(content) // 2
    altered = [content[:middle] + bytes(9) + content[middle + 9 :]] * (path.suffix not in (".dta", ".parquet"))
    for damaged in (content[:middle], *altered):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=name):
            bind_data(ONE, path)


def test_the_files_of_statistical_packages_and_of_old_excel(tmp_path):
    pyreadstat.write_sav(FRAME, tmp_path / "a.sav")
    pyreadstat.write_xport(FRAME, tmp_path / "a.xpt")
    FRAME.astype({"kind": "category"}).to_stata(tmp_path / "a.dta", version=118)
    book = xlwt.Workbook()
    sheet = book.add_sheet("data")
    for row, cells in enumerate([list(FRAME), *FRAME.fillna("").to_numpy().tolist()]):
        for column, cell in enumerate(cells):
            sheet.write(row, column, cell)
    book.save(tmp_path / "a.xls")
    for name in ("a.sav", "a.xpt", "a.dta", "a.xls"):
        assert_is_the_frame(bind_data(SPEC, tmp_path / name))
    assert_array_equal(restored(bind_data(ONE, tmp_path / "a.dta", bind={"y": "kind"}), "y"), [0, 1, 0])


def test_merged_cells_are_filled_and_a_formula_needs_its_value(tmp_path):
    book = openpyxl.Workbook()
    for row in (["kind", "y", "twice"], ["a", 1, "=2*B2"], [None, 2], ["b", 3]):
        book.active.append(row)
    book.active.merge_cells("A2:A3")
    book.save(tmp_path / "a.xlsx")
    assert_array_equal(restored(bind_data(SPEC, tmp_path / "a.xlsx"), "kind"), [0, 0, 1])
    with pytest.raises(InputError, match=r"row 2 .*'twice': the formula =2\*B2 has no value"):
        bind_data(SPEC, tmp_path / "a.xlsx", bind={"y": "twice"})


def test_the_names_of_a_parquet_file_are_its_own(tmp_path):
    pd.DataFrame({"Y": 0, "pair": [{"y": 1}] * 9, "y": range(9), "file_row_number": 99}).to_parquet(tmp_path / "a.pq")
    whole = open_file(str(tmp_path / "a.pq"), FileHints())
    assert whole.names == ["Y", "pair", "y", "file_row_number"]
    assert [each().read({2: False}, frozenset())[2][0] for each in whole.pieces(3, 999)] == [0, 3, 6]


@pytest.mark.parametrize("form", FORMS)
def test_without_emdsl_a_file_is_read_rightly_or_refused(tmp_path, form):
    def read():
        return bind_data(SPEC, PlainCsv(str(write(tmp_path, FORMS[form])), FileHints()))

    if any(word in form for word in ("decimal", "tabs", "title", "of R", "trailing", "aligned", "one space")):
        with pytest.raises(Fault, match="needs emdsl|'1,5' is not a number"):
            read()
    else:
        assert_is_the_frame(read())

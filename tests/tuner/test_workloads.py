import json

import pytest

import tilewright as tw
from tilewright.records import limits
from tilewright.workloads import files, matrix_files

CLEAN = "name,op,m,n,k,dtype,bias,epilogue,alpha\nüp,linear,128,4096,384,float16,true,gelu_tanh,0.5\n,,1|16,8,4,,,,\n"
EXPECTED = [
    ("üp", tw.ops.linear(128, 4096, 384, dtype="float16", bias=True, epilogue="gelu_tanh", alpha=0.5)),
    (None, tw.ops.linear(tw.Dynamic(1, 16), 8, 4)),
]
UP = {"M": 128, "n": 4096.0, "k": "384", "dtype": "FP16", "bias": True, "epilogue": "gelu_tanh", "alpha": 0.5}
TOML = """
[[layers]]
name = "üp"
m = 128
n = 4_096
k = 384.0
dtype = "half"
bias = true
epilogue = "GELU tanh"
alpha = 0.5

[[layers]]
m = [1, 16]
n = 8
k = 4
"""


@pytest.fixture
def read(tmp_path):
    def read_file(content, name="shapes.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return files.read(tmp_path / name)

    return read_file


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r").encode("cp1252"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        "sep=;\n" + CLEAN.replace(",", ";").replace("0.5", "0,5").replace("4096", "4096,00"),
        CLEAN.upper().replace("ÜP", "üp"),
        CLEAN.replace("alpha", "alpha,Remarks").replace("0.5", '0.5,"first, and widest"'),
        "Layers by m, n, k\n" + CLEAN + "# old,linear,1,2,3,,,,1\n",
        CLEAN.replace(",", " ,\xa0 "),
        CLEAN.replace("\n", ",,\n\n,,,,\n"),
        "Shapes of 2026, batch 1\nexported 2026-01-02,,\n\n" + CLEAN + "# the end\n",
        CLEAN.replace("float16", "fp16").replace("4096", "4096.0").replace("true", "Yes"),
        CLEAN.replace("4096", "4.096E+03").replace("1|16", '"Dynamic(16, 1)"'),
        CLEAN.replace("\n,,1", f"\n{CLEAN.splitlines()[0]}\n,,1").replace("4,,,,", "4"),
    ],
)
def test_a_csv_as_people_save_it(read, content):
    assert read(content) == EXPECTED


def test_toml_and_json(read):
    entries = [{"name": "üp", **UP}, {"m": [1, 16], "n": 8, "k": 4, "epilogue": None}]
    assert read(TOML, "a.toml") == read(TOML.replace("\n", "\r\n").encode("utf-8-sig"), "b.TOML") == EXPECTED
    assert read('title = "x"' + TOML, "c.toml") == EXPECTED
    assert read("[layers.a]\nm = 1\nn = 2\nk = 3", "d.toml") == read("name,m,n,k\na,1,2,3")
    assert read("name,m,n,k,dtype\n#1,1,2,3,")[0][0] == "#1"
    assert read(json.dumps(entries), "a.json") == read(json.dumps({"workloads": entries}), "b.json") == EXPECTED
    assert read(json.dumps({"üp": UP}), "c.json") == read(json.dumps(entries[0]), "d.json") == EXPECTED[:1]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "title\n\nm,n,k\n1,2,3\n1,4.096,3", r"a.csv, row 5, column 'n': .*ambiguous.*4096"),
        ("a.csv", 'm,n,k\n"1,000",2,3', "row 2, column 'm': .*ambiguous"),
        ("a.csv", "m,n,k\n1 128,2,3", "row 2, column 'm': .*ambiguous"),
        ("a.csv", "m,n,k\n1,5.03E+04,3", "column 'n': .*rounded"),
        ("a.csv", "m,n,k\n1,2,3.5", "column 'k': k must be an integer"),
        ("a.csv", "m,n,k\n1,2,-3", "column 'k': k must be from 0"),
        ("a.csv", "m,n,k\n1,2", "row 2, column 'k': k is missing"),
        ("a.csv", "m,n,k\n1,4,096,3", "row 2, column 4: '3' stands under no heading"),
        ("a.csv", "m,n,k,dtpye\n1,2,3,fp16", "row 1, column 4: .*did you mean 'dtype'"),
        ("a.csv", "m,n,k,N\n1,2,3,4", "column 4: 'n' is given twice"),
        ("a.csv", "m,n,k,bias\n1,2,3,maybe", "column 'bias'"),
        ("a.csv", "m,n,k,op\n1,2,3,conv", "column 'op'"),
        ("a.csv", "m,n,k,beta\n1,2,3,2", "row 2: beta .*needs bias"),
        ("a.csv", 'm,n,k,name\n1,2,3,"open\n4,5,6,next', "row 2: .*quote"),
        ("a.csv", "1,2,3\nm,n,k\n4,5,6", "row 1: .*no header above"),
        ("a.csv", "name,m,n,k\na,1,2,3\nTotal,1,2,3", "row 3, column 'name': .*sums"),
        ("a.csv", 'm,n,k\n"[1, 2,048]",2,3', "column 'm': .*thousands"),
        ("a.csv", "m,n,k,name\n1,4,096,768", "column 'k': .*thousands"),
        ("a.csv", 'name,m,n,k\n"a,1,2,3\n"b",4,5,6', "row 2: .*quote"),
        ("a.csv", "a,8.0,16.0,32.0\nname,m,n,k\nb,4,5,6", "row 1: .*no header above"),
        ("a.toml", "m = 1\nn = 1.000\nk = 3", "column 'n': .*ambiguous"),
        ("a.toml", "m = 1\nk = 1\nn = 0x" + "f" * 5000, "too large"),
        ("a.toml", "m = 1\nk = 1\nn = 1\nname = 0x" + "f" * 5000, "too many digits"),
        ("a.toml", "m = 1e30\nk = 1\nn = 1", "column 'm': .*too large"),
        ("a.json", f'{{"m": [1, {10**30}], "n": 2, "k": 3}}', "column 'm': .*too large"),
        ("a.csv", "m,n,k\n1,2," + "9" * 100_000, "column 'k': .*too large"),
        ("a.csv", "m,n,k\n1,2,1E+999999", "column 'k': .*too large"),
        ("a.csv", f"m,n,k\n1,2,{-(10**30)}", "column 'k': k must be from 0 to 2147483647, not -10{30}$"),
        ("a.csv", "m,n,k\n", "no operators"),
        ("a.csv", "m,n,k\n2000000000,2000000000,1", "row 2: .*GiB"),
        ("a.csv", b"PK\x03\x04\x00\x00", "not text"),
        ("a.xlsx", "", "must end in"),
        ("a.json", '[{"m": 1, "n": 2, "k": 3}, {"m": true, "n": 2, "k": 3}]', "entry 2, column 'm'"),
        ("a.json", '[{"m": 1, "n": 2, "k": 3, "m": 4}]', "'m' is given twice"),
        ("a.json", '[{"m": 1, "n": 2, "k": 3, "epilog": "relu"}]', "did you mean 'epilogue'"),
        ("a.json", "[\n{]", "line 2"),
        ("a.toml", "m = \n", "line 1"),
    ],
)
def test_a_wrong_value_is_located(read, name, content, message):
    with pytest.raises(tw.InputError, match=message):
        read(content, name)


@pytest.mark.parametrize("number", [2**31, 10**30, "1e30", "9" * 4000], ids=lambda number: str(number)[:12])
@pytest.mark.parametrize(
    "words",
    [
        "linear --n 1 --k 1 --m {}",
        "linear --n 1 --k 1 --m [1,{}]",
        "linear --m 1 --n 1 --k {}",
        "quantized_linear --m 1 --n 1 --k 1 --group-size {}",
        "batch_matmul --m 1 --n 1 --k 1 --batch {}",
        "conv2d --channels 1 --height 1 --width 1 --filters 1 --kernel 1x{}",
        "attention --heads 1 --queries 1 --depth 1 --keys {}",
    ],
)
def test_a_number_that_is_too_large_is_called_so(cli, db, words, number):
    status, _, message = cli("tune", *words.format(number).split(), "--db", db)
    assert (status, words.split()[-2] in message, "too large" in message, len(message) < 200) == (2, True, True, True)


@pytest.mark.parametrize("option", ["--trials", "--threads", "--seed", "--batch", "--length"])
def test_so_is_an_option_that_is_too_large(cli, db, option):
    status, _, message = cli("tune-model", "absent.pt2", option, 10**30, "--db", db)
    assert (status, option[2:] in message, "too large" in message) == (2, True, True)


@pytest.fixture
def matrix(tmp_path):
    def read_matrix(text):
        (path := tmp_path / "a.mtx").write_bytes(text.encode())
        return matrix_files.read(path).to_dense().tolist()

    return read_matrix


MATRIX = "%%MatrixMarket matrix coordinate real general\n% a + remark\n2 2 2\n1 2 1.5\n2 1 -250\n"


@pytest.mark.parametrize(
    "text",
    [
        MATRIX.replace("1.5", "+1.5"),
        MATRIX.replace("\n2", "\n+2").replace("1.5", "+.15E+01"),
        MATRIX.replace("-250", "-2.5D+02"),
        MATRIX.replace("real", "integer"),
        MATRIX.replace("1.5", "1.5 % first\n% second\n") + "% the end",
        MATRIX.replace("\n", " \r").replace(" ", "\t"),
        "\ufeff" + MATRIX.upper().replace("\n", "\r\n  "),
        "%%MatrixMarket matrix array real general\n2 2\n+0\n-25e1\n+15d-1\n0.\n",
        "%%MatrixMarket matrix coordinate complex general\n2 2 2\n1 2 +1.5 +0\n2 1 -250 -0\n",
    ],
)
def test_matrix_market_as_programs_write_it(matrix, text):
    assert matrix(text) == [[0, 1.5], [-250, 0]]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        *(("1.5", value, "line 4 must hold") for value in ("1,5", "1.5+100", "0x10", "1 500", "+-1", "+ 1", "")),
        ("2 1 -250", "2 1.0 -250", "line 5 must hold a row, a column and one number"),
        ("2 2 2", f"{10**30} 2 2", "rows .* too large"),
        ("2 2 2", "2 2 2000000000", "fewer lines than entries"),
        ("2 2 2", "2 2", "rows and columns and entries"),
        ("%%", "", "first line"),
    ],
)
def test_a_matrix_is_never_read_in_part(matrix, old, new, message):
    with pytest.raises(tw.InputError, match=message):
        matrix(MATRIX.replace(old, new))


def test_limits(read):
    for name, content, cause in (
        ("a.json", "[" * 100_000, "nested more than"),
        ("a.toml", "a = " + "[" * 100_000, "nested more than"),
        ("a.toml", "a." * 100_000 + "a = 1", "nested more than"),
        ("a.csv", "m,n,k\n" + "1,1,1\n" * (limits.WORKLOAD_ROWS + 1), "more than 10000 operators"),
        ("a.csv", " " * (limits.WORKLOAD_BYTES + 1), "larger than 16 MiB"),
    ):
        with pytest.raises(tw.InputError, match=cause):
            read(content, name)


def test_a_file_is_tuned_under_its_names_or_not_at_all(cli, db, tmp_path):
    shapes = tmp_path / "shapes.csv"
    shapes.write_text("name,m,n,k\nq,2,8,8\nv,2,8,8\nhead,1,8,x\n")
    assert cli("tune", shapes, "--trials", 1, "--db", db)[0] == 2
    assert not db.exists()
    shapes.write_text(shapes.read_text().replace("x", "8"))
    assert cli("tune", shapes, "--trials", 1, "--db", db)[0] == 0
    assert [row["name"] for row in json.loads(cli("records", "best", "--db", db, "--format", "json")[1])] == [
        "q, v",
        "head",
    ]

"""Parameters mean what people intend, and mistakes are refused before a notebook starts."""

from pathlib import Path

import pytest

from warpbook.bench.harness import parameters, runner

IMPORTS = '%matplotlib inline\nDtype = Literal["float32", "float16"]'
CELL = """
rows: PositiveInt = 10
k: list[PositiveInt] = [1]
dtype: list[Dtype] = ["float32"]
bits: list[Literal[2, 4, 8]] = [8]
share: float = 0.1
reserve: bool = False
limit: PositiveInt = None
shapes: list[tuple[PositiveInt, PositiveInt]] = []
sweeps: dict[Literal["k", "dim"], list[PositiveInt]] = {}
custom: SomethingOfItsOwn = 1
plain = [1, 2]
label = "x"
"""
DECLARED = parameters.declared_in(CELL, [IMPORTS])


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        *[("rows", typed, 10**6) for typed in ("1e6", 1e6, "1_000_000", " 1E6", "10**6", "1,000,000")],
        ("rows", "9007199254740993", 2**53 + 1),
        *[("k", typed, [1, 10]) for typed in ("1,10", "1, 1e1", "[1, 10]", ["1", 10.0], "1 10", "(1, 10)")],
        ("k", 5, [5]),
        ("k", "1,100", [1, 100]),
        ("dtype", "FLOAT32", ["float32"]),
        ("dtype", "Float16, float32", ["float16", "float32"]),
        ("bits", "4,8", [4, 8]),
        ("share", "1e-2", 0.01),
        *[("reserve", typed, False) for typed in ("false", "No", "0", False)],
        ("limit", "None", None),
        ("limit", "1e3", 1000),
        ("shapes", "[[1e3, 2], [3, 4]]", [(1000, 2), (3, 4)]),
        ("shapes", [8, 16], [(8, 16)]),
        ("sweeps", {"K": "1e2"}, {"k": [100]}),
        ("sweeps", "{dim: [8, 16]}", {"dim": [8, 16]}),
        ("custom", "1e6", 10**6),
        ("plain", "1e3", [1000]),
        ("label", "1e3", "1e3"),
        ("trials", "1e1", 10),
    ],
)
def test_values_mean_what_was_intended(name, typed, meant):
    assert repr(parameters.validate({name: typed}, DECLARED)[name]) == repr(meant)


@pytest.mark.parametrize(
    ("name", "typed", "message"),
    [
        ("rowz", 1, "unknown parameter 'rowz'; did you mean 'rows'"),
        ("K", 1, "did you mean 'k'"),
        ("rows", "1.5", "rows = '1.5'.*integer"),
        ("rows", 0, "greater than 0"),
        ("rows", True, "should be a number"),
        ("rows", "1,10", "integer"),
        ("rows", "1e999999999", "integer"),
        ("k", "1,000", "write 1_000"),
        ("k", "[1, 10", "should read like"),
        ("k", "", "needs a value"),
        ("k", None, "needs a value"),
        ("dtype", "float8", "'float8' should be 'float32' or 'float16'"),
        ("sweeps", {"dims": 1}, "'dims' should be 'k' or 'dim'"),
        ("trials", "0", "greater than 0"),
    ],
)
def test_mistakes_are_named(name, typed, message):
    with pytest.raises(ValueError, match=message):
        parameters.validate({name: typed}, DECLARED)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_params_file_saved_on_windows_works(encoding):
    Path("p.yaml").write_text("# größe\nrows: 1e6\nk:\n  - 1\n  - 10\n", encoding, newline="\r\n")
    assert parameters.validate(parameters.read_file(Path("p.yaml")), DECLARED) == {"rows": 10**6, "k": [1, 10]}


@pytest.mark.parametrize("text", ["rows = 1", "rows: [1", "\0", "rows: !!python/name:os.getcwd"])
def test_a_file_that_is_not_params_is_refused_by_name(text):
    Path("p.yaml").write_text(text)
    with pytest.raises(ValueError, match=r"p\.yaml"):
        parameters.read_file(Path("p.yaml"))


def from_file(text):
    Path("p.yaml").write_text(text)
    return parameters.validate(parameters.read_file(Path("p.yaml")), DECLARED)


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("rows: 0100", {"rows": 100}),
        ("k: [0100, 8]", {"k": [100, 8]}),
        ("label: 007", {"label": "007"}),
        ("label: 1:30", {"label": "1:30"}),
        ("rows: 0x10\nshare: 0.5", {"rows": 16, "share": 0.5}),
        ("rows: 1,000,000", {"rows": 10**6}),
        ("k: 64,128", {"k": [64, 128]}),
        ("k: 12, 500", {"k": [12, 500]}),
        ("k: [12,500]", {"k": [12, 500]}),
        ("sweeps: {<<: {k: 1, dim: 2}, k: 3}", {"sweeps": {"k": [3], "dim": [2]}}),
    ],
)
def test_a_params_file_means_what_it_says(text, meant):
    assert from_file(text) == meant


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("k: 12,500", r"12,500 may be one number or a list; write 12_500 or \[12,500\]"),
        ("sweeps:\n  k: 1,250,500", "1,250,500 may be"),
        ("k: [1,024]", "024 looks like part of a number"),
        ("k: 1,000, 2,500", "000 looks like part of a number"),
        ("rows: 1:30", "integer"),
        ("rows: 1\nk: 2\nrows: 3", r"p\.yaml: 'rows' is given twice, on lines 1 and 3"),
        ("sweeps: {k: 1, k: 2}", "'k' is given twice"),
    ],
)
def test_an_ambiguous_params_file_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        from_file(text)


@pytest.mark.parametrize("name", ["rows", "dim"])
def test_commas_are_read_by_the_type_whatever_the_name(name):
    assert parameters.validate({name: "384,768"}, {name: list[int]}) == {name: [384, 768]}
    assert parameters.validate({name: "12,500"}, {name: int}) == {name: 12_500}
    with pytest.raises(ValueError, match="write 12_500"):
        parameters.validate({name: "12,500"}, {name: list[int]})


def test_a_kernel_finds_the_parameters_cell_however_the_cells_were_run():
    passed = "# Parameters\nrowz = 5\n"
    assert parameters.in_history([IMPORTS, CELL, passed]) == (DECLARED, ["rowz"])
    assert parameters.in_history([IMPORTS, CELL, "run = start()", "x: int = f()\nprint(x)", "y = 2"]) == (DECLARED, [])
    assert parameters.in_history(["n = 1", passed]) == ({"n": int}, ["rowz"])
    assert parameters.in_history(["# Parameters\nn = 1", passed]) == ({"n": int}, ["rowz"])


@pytest.mark.parametrize("preset", ["smoke", "standard", "full"])
def test_every_packaged_params_file_is_valid(preset):
    names = " ".join(job.name for job in runner.plan([], preset, {}))
    assert names == "knn kmeans search ivfpq cluster quantize bags lower_bound gemm models"


def test_an_override_reaches_only_the_notebooks_that_declare_it(write_notebook):
    write_notebook("a", "k = [1]\nn = 1", params="n: 1e3")
    write_notebook("b", "n = 1")
    assert [job.values for job in runner.plan([], "smoke", {"k": "1,10"})] == [{"n": 1000, "k": [1, 10]}, {}]

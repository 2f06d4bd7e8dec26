"""Text files lose and invent no row, column or digit in silence."""

import base64
import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from warpbook import iter_vectors, read_vectors
from warpbook.datasets import Source, text, words

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
VECTORS = [[0.5, 1.5], [2.5, -3.5]]


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(content, file="x.csv", **options):
    Path(file).write_bytes(content.encode())
    return read_vectors(file, **options).tolist()


@pytest.mark.parametrize("separator", ["\t", ",", " "])
@pytest.mark.parametrize("plain_rows", [1, 300])
@pytest.mark.parametrize("odd", [['"bee', "cow", 'doe"', "eel"], ['"', "cow", "doe", "eel"], ['"', '"', "a", "b"]])
def test_a_stray_quote_swallows_no_rows(separator, plain_rows, odd):
    labels = [f"w{row}" for row in range(plain_rows)] + odd
    vectors = [[row + 5.0, 2.0] for row in range(len(labels))]
    content = "".join(
        separator.join([label, *map(str, row)]) + "\n" for label, row in zip(labels, vectors, strict=True)
    )
    assert read(content) == vectors
    assert read(content, name="0") == [[label] for label in labels]


def test_a_lone_quote_on_the_last_line_is_a_word():
    assert read('ant\t0.5\t1.5\n"\t2.5\t-3.5\n', "x.tsv") == VECTORS


@given(
    st.lists(st.text('ab ,;\t"\n', max_size=12).map("t{}".format), min_size=4, max_size=4),
    st.sampled_from(",\t"),
    st.permutations(["text", "x", "y"]),
    st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
)
def test_quoted_text_may_hold_anything(texts, separator, order, quoting):
    frame = pd.DataFrame({"text": texts, "x": [0.5, 1.5, 2.5, 3.5], "y": 7.25})
    content = frame[order].to_csv(sep=separator, index=False, quoting=quoting)
    assert read(content) == frame[[name for name in order if name != "text"]].to_numpy().tolist()


@pytest.mark.parametrize(
    "spelling",
    [
        "[{}, {}]",
        "[{},{}]",
        "[ {}\n {} ]",
        "({}, {})",
        "{{{},{}}}",
        "[[{}, {}]]",
        "tensor([{}, {}])",
        "tensor([[{}, {}]], device='cuda:0')",
        "array([{}, {}], dtype=float32)",
        "[np.float32({}), np.float32({})]",
    ],
)
@pytest.mark.parametrize("separator", ",\t;")
def test_a_list_in_a_cell_is_the_vector(spelling, separator):
    frame = pd.DataFrame({"text": ["[1] a, b", "c"], "n_tokens": [7, 9], "e": [spelling.format(*v) for v in VECTORS]})
    assert read(frame.to_csv(sep=separator)) == VECTORS
    assert read(frame.to_csv(sep=separator, header=False, index=False)) == VECTORS
    assert read(frame.to_csv(sep=separator), name="n_tokens") == [[7], [9]]
    assert read(frame.to_csv(sep=separator), columns="n_tokens") == [[7], [9]]


def test_long_lists_keep_every_digit_and_stay_out_of_messages(monkeypatch):
    monkeypatch.setattr(text, "BLOCK_VALUES", 10_000)
    vectors = np.random.default_rng(0).normal(size=(3, 8192)).tolist()
    content = pd.DataFrame({"n": 1, "embedding": vectors}).to_csv(index=False)
    assert read(content) == vectors
    for broken in (content.replace(str(vectors[2][5]), "x"), content.replace("[", "").replace("]", "")):
        with pytest.raises(ValueError, match="column 'embedding'") as error:
            read(broken)
        assert len(str(error.value)) < 300


@pytest.mark.parametrize("name", ["embedding", "e"])
def test_encoded_vectors_are_not_mistaken_for_a_note(name):
    cells = [base64.b64encode(np.float32(vector).tobytes()).decode() for vector in VECTORS]
    content = pd.DataFrame({"text": ["a", "b"], "n_tokens": [7, 9], name: cells}).to_csv(index=False)
    with pytest.raises(ValueError, match=f"encoded data in '{name}'.*columns="):
        read(content)


def read_table(frame, file, **options):
    frame.to_csv(file, index=False) if file == "x.csv" else frame.to_parquet(file)
    return read_vectors(file, **options).tolist()


@pytest.mark.parametrize("file", ["x.csv", "x.parquet"])
@pytest.mark.parametrize(
    ("vectors", "names", "other", "cells"),
    [
        *[(VECTORS, ["x", "y"], name, [3, 8]) for name in ("sku", "label", "id", "2020")],
        (VECTORS, ["x", "y"], "flag", [True, False]),
        (VECTORS, ["x", "y"], "doc_id", [3.0, 8.0]),
        (VECTORS, ["e0", "e1"], "price", [0.25, 8.5]),
        ([[5, 7], [6, 2]], ["pixel1", "pixel2"], "label", [3, 8]),
        ([[5, 7], [6, 2]], ["x", "y"], "docId", [3, 8]),
        ([[5, 7], [6, 2]], ["x", "y"], "n", [0, 1]),
    ],
)
def test_columns_that_are_not_all_alike_need_columns(file, vectors, names, other, cells):
    frame = pd.DataFrame({other: cells}).join(pd.DataFrame(vectors, columns=names)).assign(note=["a", "b"])
    suggested = "..".join(names)
    with pytest.raises(ValueError, match=f"not all alike.*'{other}'.*columns='{suggested}'"):
        read_table(frame, file, **({"header": True} if other == "2020" else {}))
    assert read_table(frame, file, header=True, columns=suggested) == vectors
    assert read_table(frame, file, header=True, columns=[*names, other]) == np.c_[vectors, cells].tolist()
    assert read_table(frame.drop(columns=other), file) == vectors


@pytest.mark.parametrize("file", ["x.csv", "x.parquet"])
def test_names_are_found_in_any_letter_case(file):
    frame = pd.DataFrame({"ID": [7, 9], "X": [0.5, 2.5], "y": [1.5, -3.5], "Y": 0.0})
    assert read_table(frame, file, name="id") == [[7], [9]]
    assert read_table(frame, file, columns="x,y") == VECTORS


def test_a_name_that_two_columns_share_is_refused():
    with pytest.raises(ValueError, match="several called 'x'"):
        read("x,x\n5,7\n", name="x")


@pytest.mark.parametrize("notes", [["", ""], ["", "new"], ["old", ""]])
@pytest.mark.parametrize("order", [["note", "x", "y"], ["x", "note", "y"], ["x", "y", "note"]])
def test_a_text_column_may_be_empty(notes, order):
    frame = pd.DataFrame(VECTORS, columns=["x", "y"]).assign(note=notes)[order]
    assert read_table(frame, "x.csv") == read_table(frame, "x.parquet") == VECTORS
    assert read_table(frame, "x.csv", name="note") == [[note] for note in notes]


def test_an_empty_column_of_a_numbered_series_is_a_missing_value():
    with pytest.raises(ValueError, match="line 2 has no value in column 'x1'"):
        read("x0,x1,x2\n0.5,,1.5\n")


@pytest.mark.parametrize("marker", ["NA", "null", "#N/A", "None", "", "pending"])
def test_a_column_whose_first_values_are_missing_is_not_dropped(marker):
    with pytest.raises(ValueError, match=r"line 2 has .* in column 'y'"):
        read("x,y,z\n" + f"0.5,{marker},1.0\n" * 250 + "0.5,1.5,1.0\n")


@pytest.mark.parametrize(
    ("first", "rest"),
    [
        ("cat,1,2,3", "dog,5,7,1\nbird,2,9,4"),
        ("cat,0,1,2", "dog,5,7,1\nbird,2,9,4"),
        ("country,2020,2021,2022", "fr,0.5,1.5,2.5\nde,3.5,4.5,5.5"),
        ("country,2022,2010,2000", "fr,5,6,7\nde,8,9,3"),
        ("2020,2021,2022", "5000,9000,7000\n1,2,3"),
        ("400,410,420", "0.5,1.5,2.5\n3.5,4.5,5.5"),
    ],
)
def test_a_first_row_that_may_be_either_asks_for_header(first, rest):
    content = f"{first}\n{rest}\n"
    rows = [[float(cell) for cell in line.split(",")[-3:]] for line in content.split()]
    with pytest.raises(ValueError, match="header=True or header=False"):
        read(content)
    assert (read(content, header=False), read(content, header=True)) == (rows, rows[1:])


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ("1,2,3\n4,5,6\n", [[1, 2, 3], [4, 5, 6]]),
        ("1,2\n3.5,4.5\n", [[1, 2], [3.5, 4.5]]),
        ("cat,3,1,2\ndog,5,7,1\n", [[3, 1, 2], [5, 7, 1]]),
        (",0,1\n9,5,7\n", [[5, 7]]),
        ("0,1,label\n0.5,1.5,dog\n", [[0.5, 1.5]]),
        ("gene,0,1\nabc,0.5,1.5\n", [[0.5, 1.5]]),
        ("2020-01,2020-02\n5,7\n", [[5, 7]]),
        ("the,5,7\nof,6,8\n2009,1,2\nand,3,4\n", [[5, 7], [6, 8], [1, 2], [3, 4]]),
        ("x,y,kind\n5,7,a\n6,8,a\n", [[5, 7], [6, 8]]),
        ("x|y\n5|7\n", [[5, 7]]),
        ("# x y\n5 7\n", [[5, 7]]),
        ('"two\nlines",y\n5,7\n6,8\n', [[5, 7], [6, 8]]),
    ],
)
def test_what_is_plain_needs_no_argument(content, rows):
    assert read(content) == rows


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("NA,NA\n5,7\n", "header="),
        ("−1.5,−2\n5,7\n", "header="),
        ("x,y\n5,7\x001\n", "zero bytes"),
        ('e\n"[1, 2]"\n"[1, 2, 3]"\n', "line 3 has 3 values"),
        ('e\n"[0.1 0.2 ... 0.8 0.9]"\n', "shortened"),
        ('e\n"[1, 2]"\n"[1, 2', "cut off"),
        ("x,y\n5,(3)\n7,(4)\n", "line 2 has '.3.' in column 'y', which is not a plain number"),
        ("a,b,c,d,e,f,g,h,i,tags\n" + "0.5," * 9 + '"[3, 4]"\n', "'tags', 'vectors'; pick one"),
        ('x,y\n"1,234.5",7\n', "decimal="),
        ('x,y,note\n5,7,"a\nb', "never closed"),
        ("x,y\n5,7\n6,1_0\n", "'1_0' in column 'y'"),
    ],
)
def test_what_is_broken_names_the_cause(content, cause):
    with pytest.raises(ValueError, match=cause):
        read(content)


def test_decimal_settles_the_marks():
    assert read("x;y\n1,234;5,0\n", decimal=",") == [[1.234, 5]]
    assert read("x;y\n1,234;5\n", decimal=".") == [[1234, 5]]
    assert read("x;y\n1.234,5;1.000,0\n", decimal=",") == [[1234.5, 1000]]
    assert read("x;y\n1.234,5;1.000\n", decimal=",", name="x") == [[1234.5]]
    assert read("1,5\n2,25\n", decimal=",") == [[1.5], [2.25]]


@pytest.mark.parametrize(("columns", "cause"), [("z", "no 'z'; it holds"), ("y..x", "comes before"), ([], "empty")])
def test_columns_must_be_there(columns, cause):
    with pytest.raises(ValueError, match=cause):
        read("x,y\n5,7\n", columns=columns)


def test_every_digit_is_kept_or_the_file_is_refused():
    rng = np.random.default_rng(0)
    values = (rng.normal(size=(200, 2)) * 10.0 ** rng.integers(-30, 30, (200, 2))).tolist()
    assert read("".join(f"{x!r},{y:.60f}\n" for x, y in values)) == values
    assert read("0.000000000000000025,1.0\n") == [[2.5e-17, 1]]
    for first_row in ("", "0.5,0.5\n", "5,7\n\n"):
        with pytest.raises(ValueError, match=f"'{2**53 + 1}' in column 'x', which has more digits"):
            read(f"x,y\n{first_row}{2**53 + 1},1\n")


@pytest.mark.parametrize("last", ["Total,11,15", "Summe,11,15", ",11,15", "mean,5.5,7.5"])
@pytest.mark.parametrize("columns", [None, "x,y"])
def test_a_row_of_totals_is_refused(last, columns):
    content = f"name,x,y\na,5,7\nb,6,8\n{last}\n"
    with pytest.raises(ValueError, match=r"line 4, looks like a total.*strict=False"):
        read(content, columns=columns)
    assert len(read(content, columns=columns, strict=False)) == 3


def test_a_very_wide_table():
    values = np.random.default_rng(0).integers(0, 99, (3, 30_000)) / 4
    np.savetxt("x.csv", values, "%.2f", ",")
    np.testing.assert_array_equal(read_vectors("x.csv"), values)


WORDS = ["#", "the", ",", '"', "2009", "nan", "NA", ". . .", "a\xa0b", "\x85", "é", "007", '"', "</s>"]


@pytest.mark.parametrize("file", ["x.txt", "x.vec"])
@pytest.mark.parametrize("counts", ["", f"{len(WORDS)} 3\n"])
@pytest.mark.parametrize("end", ["\n", " \n", "\r\n"])
def test_glove_word2vec_and_fasttext(monkeypatch, file, counts, end):
    monkeypatch.setattr(words, "BLOCK_VALUES", 20)
    vectors = np.random.default_rng(0).normal(size=(len(WORDS), 3)).tolist()
    content = counts + "".join(" ".join([word, *map(str, row)]) + end for word, row in zip(WORDS, vectors, strict=True))
    assert read(content, file) == vectors
    assert Source.parse(file).column("words").tolist() == WORDS
    assert np.concatenate(list(iter_vectors(file, batch_size=4))).tolist() == vectors


def test_words_may_all_be_numbers_after_a_line_of_counts():
    assert read("2 2\n17 0.5 1.5\n4 2.5 -3.5\n", "x.txt") == VECTORS


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("3 2\na 0.5 1.5\nb 2.5 3.5\n", "claims 3 rows and holds 2"),
        ("1 2\na 0.5 1.5\nb 2.5 3.5\n", "more than the 1 rows"),
        ("a 0.5 1.5\nb 2.5\n", "line 2 has 1 values, not 2"),
        ("a 0.5 1.5\nb 2.5 3.5 4.5\n", "line 2 has 3 values, not 2"),
        ("a 0.5 1.5\nb 2.5 x\n", "line 2 has 'x'"),
    ],
)
def test_broken_word_vectors_name_the_cause(content, cause):
    with pytest.raises(ValueError, match=cause):
        read(content, "x.vec")


@pytest.mark.parametrize(
    "content",
    ["0.5 1.5\n2.5 -3.5\n", "# x y\n0.5 1.5\n2.5 -3.5\n", "x\ty\n0.5\t1.5\n2.5\t-3.5\n", "0.5, 1.5\n2.5, -3.5\n"],
)
def test_any_other_txt_file_is_a_table(content):
    assert read(content, "x.txt") == VECTORS

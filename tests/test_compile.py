"""Every kernel compiles for every generation of card, and CUDA agrees with what Python says of it.

Each tests/<stem>/kernels.txt has two kinds of line:

    exact.cu select<float, 256, false>                         an instantiation to compile
    exact.cu sizeof(Slab<float, 16>) == plan.slab_bytes(4, 16)  a C++ constant, and Python's figure for it

The Python side sees `card`, and the modules beside the kernels' folder.
"""

import importlib
import pkgutil
import re
import struct
from pathlib import Path

import pytest

import warpbook
from warpbook.runtime import kernels
from warpbook.runtime.compiler import SHARED_HEADERS, compile_kernels
from warpbook.runtime.devices import Card
from warpbook.runtime.structs import Pointer, Struct, i64

PACKAGE = Path(warpbook.__file__).parent
ANY_CARD = Card(0, "NVIDIA H100", 90, 90, 132, 227 << 10, 50 << 20, 80 << 30)
KINDS = """
#define offsetof(T, field) __INTADDR__(&((T*)0)->field)  // NVRTC has no <cstddef>
template <class T> constexpr char kind = 'n';
template <class T> constexpr char kind<const T> = kind<T>;
template <class T> constexpr char kind<T*> = 'P';
template <class T> constexpr char kind<T* __restrict__> = 'P';
template <> constexpr char kind<float> = 'f';
template <> constexpr char kind<double> = 'd';
"""


def modules_in(folder):
    package = ".".join(folder.relative_to(PACKAGE.parent).parts)
    names = [found.name for found in pkgutil.iter_modules([str(folder)])]
    return {name: importlib.import_module(f"{package}.{name}") for name in names}


def declared_structs():
    for file in PACKAGE.rglob("*.py"):
        if "(Struct," in file.read_text():
            modules_in(file.parent)
    return [kind for kind in Struct.__subclasses__() if kind.__module__.startswith("warpbook")]


def compile_with(claims, source, folder, card=ANY_CARD, names=()):
    checks = "".join(f'static_assert({claim}, "Python says {claim}");\n' for claim in claims)
    (file := folder / "checked.cu").write_text(f'#include "{source}"\n{KINDS}{checks}')
    return compile_kernels(card, file, names)


def claims_of(kind):
    name = f"decltype(({kind.c_name}*)0)"
    yield f"sizeof({kind.c_name}) == {kind.c_size}"
    for path, code, offset in kind.c_fields:
        field = f"{name}()->{path}"
        yield f"offsetof(Checked, {path}) == {offset}"
        yield f"sizeof({field}) == {struct.calcsize(code)}"
        yield f"kind<decltype({field})> == '{code if code in 'Pfd' else 'n'}'"


def check_struct(kind, folder):
    (header := folder / "named.cuh").write_text(f'#include "{kind.c_source}"\nusing Checked = {kind.c_name};\n')
    compile_with(claims_of(kind), header, folder)


@pytest.mark.parametrize("source", sorted(PACKAGE.rglob("*.cu")), ids=lambda path: f"{path.parts[-3]}/{path.name}")
def test_every_kernel_compiles(source, card, tmp_path):
    home = source.parents[1]
    listing = Path(__file__).parent / ("bench" if home.name == "harness" else home.name) / "kernels.txt"
    lines = [
        line.split(maxsplit=1)[1] for line in listing.read_text().splitlines() if line.startswith(f"{source.name} ")
    ]
    names, figures = (
        [line for line in lines if " == " not in line],
        [line.split(" == ") for line in lines if " == " in line],
    )
    defined = re.findall(
        r"__global__.*?\b([a-z]\w*)\((?:const )?[\w:]+(?:<[^(){}]*>)?[*&]* \w", source.read_text(), re.DOTALL
    )
    assert {name.partition("<")[0] for name in names} == set(defined)

    claims = [f"({cuda}) == {int(eval(python, modules_in(home) | {'card': card}))}" for cuda, python in figures]
    cubin, symbols = compile_with(claims, source, tmp_path, card, names)
    assert all(symbol.encode() in cubin for symbol in symbols)


@pytest.mark.parametrize("kind", declared_structs(), ids=lambda kind: f"{kind.__module__}.{kind.__name__}")
def test_a_struct_is_the_same_in_both_languages(kind, tmp_path):
    check_struct(kind, tmp_path)


def test_the_shared_constants_are_the_same_in_both_languages(tmp_path):
    names = ("WARP", "TILE_ROWS", "TILE_K", "TILE_BYTES")
    compile_with([f"{name} == {getattr(kernels, name)}" for name in names], SHARED_HEADERS / "tiles.cuh", tmp_path)


def test_two_swapped_fields_are_caught(tmp_path):
    class Swapped(Struct, source=SHARED_HEADERS / "matrix.cuh", name="Matrix<float>"):
        data: Pointer
        rows: i64
        dim: i64
        column_stride: i64
        row_stride: i64

    with pytest.raises(Exception, match=r"Python says offsetof\(Checked, column_stride\) == 24"):
        check_struct(Swapped, tmp_path)


def test_a_wrong_size_is_caught(tmp_path):
    with pytest.raises(Exception, match="Python says TILE_BYTES == 8192"):
        compile_with(["TILE_BYTES == 8192"], SHARED_HEADERS / "tiles.cuh", tmp_path)

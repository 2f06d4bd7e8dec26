"""Every kernel compiles for every generation of card. Each tests/<stem>/kernels.txt lists the instantiations."""

import re
from pathlib import Path

import pytest

import warpbook
from warpbook.runtime.compiler import compile_kernels

PACKAGE = Path(warpbook.__file__).parent


@pytest.mark.parametrize("source", sorted(PACKAGE.rglob("*.cu")), ids=lambda path: f"{path.parent.name}/{path.name}")
def test_every_kernel_compiles(source, card):
    listing = (Path(__file__).parent / source.parent.name / "kernels.txt").read_text().splitlines()
    names = [line.split(maxsplit=1)[1] for line in listing if line.startswith(f"{source.name} ")]
    defined = re.findall(
        r"__global__.*?\b([a-z]\w*)\((?:const )?[\w:]+(?:<[^(){}]*>)?[*&]* \w", source.read_text(), re.DOTALL
    )
    assert {name.partition("<")[0] for name in names} == set(defined)

    cubin, symbols = compile_kernels(card, source, names)
    assert all(symbol.encode() in cubin for symbol in symbols)

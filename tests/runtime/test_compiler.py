from concurrent.futures import ThreadPoolExecutor

import pytest

from warpbook.runtime import compiler
from warpbook.runtime.devices import Card

H100 = Card(0, "NVIDIA H100", 90, 90, 132, 227 << 10, 50 << 20, 80 << 30)


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("WARPBOOK_CACHE", str(tmp_path / "cache"))
    (tmp_path / "value.cuh").write_text("constexpr int VALUE = 1;")
    (tmp_path / "fill.cu").write_text(
        '#include "value.cuh"\ntemplate <class T> __global__ void fill(T* x) { *x = VALUE; }'
    )
    return tmp_path / "fill.cu"


def test_a_cached_kernel_is_not_compiled_again(source, monkeypatch):
    first = compiler.cached_kernel(H100, source, "fill<int>")
    monkeypatch.delattr(compiler, "compile_kernels")
    assert compiler.cached_kernel(H100, source, "fill<int>") == first


def test_the_key_covers_the_name_and_the_headers(source):
    cubins = {compiler.cached_kernel(H100, source, name)[0] for name in ("fill<int>", "fill<float>")}
    source.with_name("value.cuh").write_text("constexpr int VALUE = 2;")
    cubins.add(compiler.cached_kernel(H100, source, "fill<int>")[0])
    assert len(cubins) == 3


@pytest.mark.parametrize("damage", [lambda entry: entry[:-100], lambda entry: b"", lambda entry: entry[::-1]])
def test_a_corrupt_entry_is_compiled_again(source, damage):
    cubin, symbol = compiler.cached_kernel(H100, source, "fill<int>")
    (entry,) = (file for file in source.with_name("cache").rglob("*") if file.is_file() and file.stat().st_size)
    entry.write_bytes(damage(entry.read_bytes()))
    assert compiler.cached_kernel(H100, source, "fill<int>") == (cubin, symbol)


def test_a_cache_that_cannot_be_written_is_survived(source, monkeypatch):
    monkeypatch.setenv("WARPBOOK_CACHE", str(source / "below a file"))  # permissions would not stop root
    assert compiler.cached_kernel(H100, source, "fill<int>")[0].startswith(b"\x7fELF")


def test_writers_at_once_agree(source):
    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(lambda _: compiler.cached_kernel(H100, source, "fill<int>"), range(8)))) == 1

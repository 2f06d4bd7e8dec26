from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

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


@pytest.mark.parametrize(("capability", "target"), [(86, "sm_86"), (103, "sm_100"), (121, "sm_120"), (110, None)])
def test_a_card_newer_than_nvrtc_takes_a_target_of_its_generation(source, capability, target, monkeypatch):
    from cuda.bindings import nvrtc

    known = [75, 80, 86, 87, 89, 90, 100, 120]
    monkeypatch.setattr(nvrtc, "nvrtcGetSupportedArchs", lambda: (0, known))
    card = replace(H100, capability=capability, arch=80)
    if target:
        assert compiler.target(card) == target
    else:
        with pytest.raises(ValueError, match=r"sm_110, which NVRTC .* upgrade"):
            compiler.cached_kernel(card, source, "fill<int>")


def test_a_card_that_no_nvrtc_knows_yet_is_compiled_for(source):
    assert compiler.cached_kernel(replace(H100, capability=129, arch=80), source, "fill<int>")[0][:4] == b"\x7fELF"

import numpy as np
import pytest

from warpbook.runtime import streaming


def test_chunk_slices_cover_the_rows_and_show_progress(capsys):
    assert list(streaming.chunk_slices(0, 3)) == []
    assert list(streaming.chunk_slices(7, 3, progress=True)) == [slice(0, 3), slice(3, 6), slice(6, 7)]
    assert "100%" in capsys.readouterr().err


@pytest.fixture
def small_staging(monkeypatch):
    monkeypatch.setattr(streaming, "STAGING_BYTES", 10_000)
    monkeypatch.setattr(streaming, "BYTES_PER_THREAD", 1_000)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["pageable", "pinned", "strided", "float64"])
@pytest.mark.parametrize("shape", [(0, 5), (1, 5), (1001, 37), (9, 4000), (5, 0)])
def test_chunks_go_up_and_come_down_unchanged(small_staging, kind, shape):
    import cupyx

    values = np.random.default_rng(0).random(shape, np.float32)
    host = {"strided": np.asfortranarray(values), "float64": values.astype(np.float64)}.get(kind, values)
    if kind == "pinned" and values.size:
        host = cupyx.empty_like_pinned(values)
        host[...] = values
    back = np.full(shape, np.nan, np.float32)
    for rows, chunk in streaming.upload_chunks(host, 1 + len(host) // 4, dtype=np.float32):
        streaming.download(chunk * 2, back[rows])
    np.testing.assert_array_equal(back, values * 2)


@pytest.mark.gpu
def test_a_buffer_is_not_refilled_while_a_slow_kernel_reads_it():
    import cupy as cp

    host = np.repeat(np.arange(8, dtype=np.float32), 1000)
    slow, copies = cp.ones((2048, 2048), np.float64), []
    with cp.cuda.Stream(non_blocking=True):
        for _, chunk in streaming.upload_chunks(host, 1000):
            slow @ slow
            copies.append(chunk.copy())
        np.testing.assert_array_equal(cp.concatenate(copies).get(), host)


@pytest.mark.gpu
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("rows", [3, 3000])
def test_upload_keeps_the_order(small_staging, order, rows):
    host = np.arange(rows * 7.0).reshape(rows, 7).copy(order)
    uploaded = streaming.upload(host)
    assert uploaded.strides == host.strides
    np.testing.assert_array_equal(uploaded.get(), host)

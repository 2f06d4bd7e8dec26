from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from warpbook.runtime import copier, streaming


def test_chunk_slices_cover_the_rows_and_show_progress(capsys):
    assert list(streaming.chunk_slices(0, 3)) == []
    assert list(streaming.chunk_slices(7, 3, progress=True)) == [slice(0, 3), slice(3, 6), slice(6, 7)]
    assert "100%" in capsys.readouterr().err


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(copier, "PIECE_BYTES", 2_000)
    for module in (copier, streaming):
        monkeypatch.setattr(module, "BYTES_PER_THREAD", 1_000)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["pageable", "pinned", "strided", "float64"])
@pytest.mark.parametrize("shape", [(0, 5), (1, 5), (1001, 37), (9, 4000), (5, 0)])
def test_chunks_go_up_and_come_down_unchanged(small_pieces, kind, shape):
    import cupyx

    values = np.random.default_rng(0).random(shape, np.float32)
    host = {"strided": np.asfortranarray(values), "float64": values.astype(np.float64)}.get(kind, values)
    back = np.empty_like(host)
    if kind == "pinned" and values.size:
        host, back = cupyx.empty_like_pinned(values), cupyx.empty_like_pinned(values)
        host[...] = values
    back[...] = np.nan
    for rows, chunk in streaming.upload_chunks(host, 1 + len(host) // 4, dtype=np.float32):
        streaming.download(chunk * 2, back[rows])
    np.testing.assert_array_equal(back, values * 2)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1,), (1, 2000), (2, 1400), (7, 333), (2999,), (101, 5, 5)])
@pytest.mark.parametrize("order", "CF")
def test_a_short_upload_arrives_whole(small_pieces, monkeypatch, shape, order):
    import cupy as cp

    monkeypatch.setattr(copier, "THREADS", 12)
    host = np.random.default_rng(0).random(shape, np.float32).copy(order)[::-1]
    assert copier.is_short(host)
    with cp.cuda.Stream(non_blocking=True):
        [(rows, doubled)] = [(rows, chunk * 2) for rows, chunk in streaming.upload_chunks(host, len(host))]
        np.testing.assert_array_equal(doubled.get(), host * 2)
    assert rows == slice(0, len(host))


@pytest.mark.gpu
def test_a_buffer_is_not_refilled_while_a_slow_kernel_reads_it(small_pieces):
    import cupy as cp

    host = np.repeat(np.arange(8, dtype=np.float32), 50_000)
    slow, copies = cp.ones((2048, 2048), np.float64), []
    with cp.cuda.Stream(non_blocking=True):
        for _, chunk in streaming.upload_chunks(host, 50_000):
            slow @ slow
            copies.append(chunk.copy())
        np.testing.assert_array_equal(cp.concatenate(copies).get(), host)


@pytest.mark.gpu
def test_a_download_waits_for_a_slow_kernel(small_pieces):
    import cupy as cp

    back, ones = np.zeros((16, 4096)), cp.ones((4096, 4096))
    with cp.cuda.Stream(non_blocking=True):
        cp.cuda.Device().synchronize()
        streaming.download((ones @ ones)[-16:], back)
    assert (back == 4096).all()


@pytest.mark.gpu
def test_an_abandoned_upload_writes_no_more(small_pieces):
    import cupy as cp

    with cp.cuda.using_allocator(cp.cuda.MemoryPool().malloc):
        chunks = streaming.upload_chunks(np.ones(2 << 20, np.float32), 1 << 20)
        next(chunks)
        chunks.close()
        reused = cp.zeros(1 << 20, np.float32), cp.zeros(1 << 20, np.float32)
    streaming.upload(np.ones(1 << 20, np.float32))  # queues behind any thread that was left running
    assert not any(array.any() for array in reused)


@pytest.mark.gpu
def test_an_error_on_any_thread_reaches_the_caller(small_pieces):
    host = np.full(50_000, "1", "U1")
    for row in (0, 20_000, 49_999):
        host[row] = "x"
        with pytest.raises(ValueError, match="could not convert"):
            list(streaming.upload_chunks(host, 30_000, dtype=np.float32))
        host[row] = "1"


@pytest.mark.gpu
def test_threads_may_stream_at_once(small_pieces):
    def round_trip(seed):
        host = np.random.default_rng(seed).random((2000, 33))
        back = np.zeros_like(host)
        for rows, chunk in streaming.upload_chunks(host, 300):
            streaming.download(-chunk, back[rows])
        return np.array_equal(back, -host)

    with ThreadPoolExecutor(6) as threads:
        assert all(threads.map(round_trip, range(12)))


@pytest.mark.gpu
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("rows", [3, 3000])
def test_upload_keeps_the_order(small_pieces, order, rows):
    host = np.arange(rows * 7.0).reshape(rows, 7).copy(order)
    uploaded = streaming.upload(host)
    assert uploaded.strides == host.strides
    np.testing.assert_array_equal(uploaded.get(), host)

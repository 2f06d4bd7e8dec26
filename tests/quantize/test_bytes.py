"""Our bytes are FBGEMM's, on every device and kernel path."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import warpbook as wb

torch = pytest.importorskip("torch")
OPERATOR = {2: "embedding_bag_2bit", 4: "embedding_bag_4bit", 8: "embedding_bag_byte"}


def fbgemm_pack(x, bits, scale_dtype):
    """PyTorch's CPU operator, made to take any width by padding with the row's minimum and masking the padding."""
    x = np.asarray(x, np.float32)
    if (bits, scale_dtype) == (8, "float16"):
        return np.array([pack_with_half_scale(row) for row in x])
    padding = -x.shape[1] % (8 // bits)
    padded = np.hstack([x, np.repeat(x.min(axis=1, keepdims=True), padding, axis=1)])
    packed = getattr(torch.ops.quantized, f"{OPERATOR[bits]}_prepack")(torch.tensor(padded)).numpy()
    packed[:, padded.shape[1] * bits // 8 - 1] &= 0xFF >> padding * bits
    return packed


def pack_with_half_scale(row):
    """The one format that PyTorch lacks."""
    bias = np.float16(row.min())
    scale = np.float16((row.max() - bias) / np.float32(255)) or np.float16(1)
    codes = np.round((row - bias) * (np.float32(1) / scale)).clip(0, 255).astype(np.uint8)
    return np.frombuffer(codes.tobytes() + scale.tobytes() + bias.tobytes(), np.uint8)


def fbgemm_unpack(packed, bits, scale_dtype):
    if (bits, scale_dtype) == (8, "float16"):  # every float16 is a float32
        wide_trailer = packed[:, -4:].copy().view(np.float16).astype(np.float32).view(np.uint8)
        packed = np.hstack([packed[:, :-4], wide_trailer])
    return getattr(torch.ops.quantized, f"{OPERATOR[bits]}_unpack")(torch.tensor(packed)).numpy()


def assert_matches_fbgemm(x, format, device, dtype="float32"):
    expected = fbgemm_pack(x, **format)
    np.testing.assert_array_equal(wb.quantize_rowwise(x, **format, device=device), expected, strict=True)
    decoded = wb.dequantize_rowwise(expected, **format, columns=x.shape[1], dtype=dtype, device=device)
    np.testing.assert_array_equal(
        decoded, fbgemm_unpack(expected, **format)[:, : x.shape[1]].astype(dtype), strict=True
    )


@pytest.mark.parametrize(
    ("row", "bits", "scale_dtype", "expected"),
    [
        ([0, 1, 2, 3], 8, None, "0055aaff c1c0403c 00000000"),
        ([0, 1, 2, 3], 8, "float16", "0055aaff 0622 0000"),
        ([0, 1, 2, 3], 4, None, "50fa 6632 0000"),
        ([0, 1, 2, 3], 2, None, "e4 003c 0000"),
        ([0.3, 0.3, 0.3, 0.3], 4, None, "ffff 3780 cd34"),  # the bias rounds up, so the scale is negative
        ([0.3, 0.3, 0.3, 0.3, 0.3], 4, None, "ffff0f 3780 cd34"),  # and still the padding is zero
        ([0.0, -0.0, 0.0, 0.0], 8, None, "00000000 00000000 00000080"),
        ([-0.0, -0.0, -0.0, -0.0], 8, None, "00000000 00000000 00000080"),
    ],
)
def test_known_rows(row, bits, scale_dtype, expected, device):
    packed = wb.quantize_rowwise(np.float32(row), bits, scale_dtype=scale_dtype, device=device)
    assert packed.tobytes() == bytes.fromhex(expected)


def test_odd_width_round_trips_exactly(device):
    x = np.float32([[0, 1, 2, 3, 255], [1, 2, 3, 4, 256]])
    packed = wb.quantize_rowwise(x, device=device)
    assert packed.shape == (2, 13)
    np.testing.assert_array_equal(wb.dequantize_rowwise(packed, 8, device=device), x)


@pytest.mark.parametrize("columns", [1, 2, 3, 4, 5, 16, 28, 63, 64, 100, 129, 300, 1024, 2047, 2048, 4097, 8192])
@pytest.mark.usefixtures("full_tiles")
def test_every_team_size(columns, format, device, rng):
    rows = 257 if columns < 64 else 33 if columns < 1024 else 5
    assert_matches_fbgemm(rng.uniform(-10, 10, (rows, columns)).astype(np.float32), format, device)


@pytest.mark.parametrize("columns", [20_001, 200_003])
def test_rows_wider_than_a_tile(columns, format, device, rng):
    x = rng.uniform(-1, 1, (3, columns)).astype(np.float32)
    x[[0, 0, 1, 1], [0, -1, -1, columns // 2]] = -3, 4, -5, 6
    assert_matches_fbgemm(x, format, device)


def test_many_rows_of_two_spans(gpu_path, rng):
    import cupy as cp

    rows = cp.cuda.Device().attributes["MultiProcessorCount"]
    for columns in (20_001, 60_001):  # two spans on the smallest card, and on the largest
        assert_matches_fbgemm(
            rng.standard_normal((rows, columns), np.float32), {"bits": 8, "scale_dtype": None}, gpu_path
        )


def test_millions_of_columns(device, rng):
    x = rng.standard_normal((1, 3_000_001), np.float32)
    assert_matches_fbgemm(x, {"bits": 4, "scale_dtype": "float16"}, device)


@pytest.mark.sanitize
@pytest.mark.parametrize(("rows", "columns"), [(35, 129), (3, 3001), (2, 12_001), (2, 90_001)])
@pytest.mark.usefixtures("full_tiles")
def test_every_kernel_on_every_path(rows, columns, path, rng):
    x = rng.standard_normal((rows, columns), np.float32)
    assert_matches_fbgemm(x, {"bits": 4, "scale_dtype": "float16"}, path)


def test_hard_rows(format, device, rng):
    top = 2 ** format["bits"] - 1
    noise = rng.uniform(0, 1, (40, 64))
    halves = rng.integers(0, top, (40, 64)) + 0.5
    halves[:, :2] = 0, top
    levels = rng.standard_normal((40, 1)) * np.logspace(-8, 4, 40)[:, None]
    x = np.vstack(
        [
            np.zeros((1, 64)),
            levels + 0 * noise,  # constant
            levels * (1 + noise * 2.0**-21),  # nearly constant
            levels * (1 + noise * 2.0**-10),  # a range that the bias's rounding can swallow
            noise * np.logspace(-44, -3, 40)[:, None],  # subnormal values, ranges and scales
            halves * 2.0 ** np.arange(-32, 8)[:, None],  # exactly between two codes
            halves * 0.1 - 3,  # and within a rounding error of that
        ]
    )
    assert_matches_fbgemm(x.astype(np.float32), format, device)


@given(st.data())
def test_any_table(format, device, data):
    shape = data.draw(st.tuples(st.integers(1, 4), st.integers(1, 40)))
    x = data.draw(arrays(np.float32, shape, elements=st.floats(-60_000, 60_000, width=32)))
    assert_matches_fbgemm(x + np.float32(0), format, device)  # FBGEMM's choice between 0 and −0 is arbitrary


def test_real_tables(format, device, sift, minilm):
    assert_matches_fbgemm(sift.base[:2000].astype(np.float32), format, device)
    assert_matches_fbgemm(minilm[::10], format, device)


@pytest.mark.parametrize("columns", [100, 129])
@pytest.mark.parametrize(("bits", "scale_dtype"), [(2, "float16"), (8, "float32")])
@pytest.mark.usefixtures("full_tiles")
def test_float16_in_and_out(columns, bits, scale_dtype, device, rng):
    x = rng.standard_normal((70, columns)).astype(np.float16)
    assert_matches_fbgemm(x, {"bits": bits, "scale_dtype": scale_dtype}, device, dtype="float16")


@pytest.mark.parametrize("dtype", ["bfloat16", "float64", "uint8"])
def test_other_types_become_float32_first(dtype, device, xp, rng):
    x = torch.tensor(rng.uniform(0, 200, (70, 36))).to(getattr(torch, dtype))
    expected = fbgemm_pack(x.float().numpy(), 8, "float32")
    np.testing.assert_array_equal(wb.quantize_rowwise(x, device=device), expected)
    if dtype != "bfloat16":
        assert wb.quantize_rowwise(xp.asarray(x.numpy()), device=device).tolist() == expected.tolist()


def test_decoding_rounds_once(device):
    """3 × scale is exactly between two floats, so a bias far too small for float64 to see decides the rounding."""
    scale = np.float32(1 + 2.0**-23)
    trailers = np.float32([[scale, 1e-30], [scale, -1e-30]])
    packed = np.hstack([np.full((2, 1), 3, np.uint8), trailers.view(np.uint8)])
    up, down = (Fraction(float(value)) for value in wb.dequantize_rowwise(packed, 8, device=device)[:, 0])
    assert down < 3 * Fraction(float(scale)) < up


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_pytorch_serves_our_table(bits, device):
    torch.manual_seed(0)
    bag = torch.nn.EmbeddingBag(50, 32, mode="sum")
    indices, offsets = torch.tensor([3, 7, 49, 0, 7]), torch.tensor([0, 2])
    packed = wb.quantize_rowwise(bag.weight, bits, device=device)

    served = getattr(torch.ops.quantized, f"{OPERATOR[bits]}_rowwise_offsets")(packed, indices, offsets)
    decoded = wb.dequantize_rowwise(packed, bits, rows=indices, device=device)
    torch.testing.assert_close(served, torch.stack([decoded[:2].sum(0), decoded[2:].sum(0)]))
    step = (bag.weight.max() - bag.weight.min()) / (2**bits - 1)
    assert (served - bag(indices, offsets)).abs().max() < 3 * step / 2


@pytest.mark.large
def test_table_of_over_two_billion_elements():
    import cupy as cp

    x = cp.zeros((2**21 + 1, 1024), np.float16)
    x[-1, :16] = cp.arange(16)
    for bits in (8, 4):
        packed = wb.quantize_rowwise(x, bits)
        last = wb.dequantize_rowwise(packed, bits, rows=[2**21], dtype="float16")
        assert last.tolist() == x[-1:].tolist()
    decoded = wb.dequantize_rowwise(packed, 4, dtype="float16")
    assert decoded[-1].tolist() == x[-1].tolist()
    assert not decoded[:-1].any()

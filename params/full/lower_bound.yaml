size: 33_554_432  # 2**25
needle_share: 0.1
dtype: [float32, float64, int8, uint8, float16, complex64, complex128]
order: [random, sorted]
hard_keys: {lognormal: float32, uniform: int64, clustered: float64, duplicates: int64}
sweep_sizes: [1000, 16_384, 262_144, 4_194_304, 33_554_432, 268_435_456]
sweep_shares: [0.001, 0.1, 1.0]
peers: [cupy, torch, cub]

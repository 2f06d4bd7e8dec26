size: 50_000
hard_keys: [[lognormal, float32], [uniform, int64], [clustered, float64], [duplicates, int32]]
sweep_sizes: [1000, 30_000]
sweep_shares: [1.0]
trials: 3

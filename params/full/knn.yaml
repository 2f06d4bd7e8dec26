# The first value of each list makes the base case; the others are tried one at a time.
queries: [10_000, 1, 100, 1_000]
rows: [1_000_000, 100_000, 10_000_000]
dim: [128, 96, 100, 768]
k: [10, 1, 100, 1024]
metric: [l2, inner_product, cosine]
dtype: [float32, float16, uint8]
layout: [row-row, column-column]
hard: [unit, shifted, tiny, huge, duplicates, identical, outlier, clusters, sorted]
portable: true
flashlib_k: [10]
streamed_bytes: 10_000_000_000
streamed_queries: 1_000
max_memory: 1_000_000_000

# The standard preset, and more kinds of index, every peer, an index that is worn by changes, and two large ones
rows: 1000000
dim: 384
queries: [10000, 100, 1]
k: 10
recall: 0.95
recalls: [0.8, 0.9, 0.98]
kinds: [flat, int8, pq]
peers: [faiss, flashlib, cuvs]
allowed: [0.1, 0.01, 0.0001]
rounds: 50
large_rows: 100000000
large_dim: 96
budgets: [0.25, 0.6]
host_rows: 30000000
host_dim: 768
dated: [0.5, 0.1, 0.01]
tenants: 1000
callers: [1, 8, 64, 256]
requests: 6400

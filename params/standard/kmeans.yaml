clusterings:  # kind, rows, dim, k
  - [clusters, 300_000, 128, 1024]
  - [tight, 300_000, 128, 1024]
  - [tight, 100_000, 32, 20]
data_clusterings: [[300_000, 1024], [100_000, 20]]

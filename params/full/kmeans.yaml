clusterings:  # kind, rows, dim, k
  - [clusters, 300_000, 128, 1024]
  - [tight, 300_000, 128, 1024]
  - [clusters, 50_000, 128, 256]
  - [tight, 50_000, 128, 20]
  - [places, 50_000, 2, 256]
data_clusterings: [[1_000_000, 1024], [1_000_000, 16_384], [30_000, 256]]
most_on_cpu: 3_000_000_000
flashlib: true

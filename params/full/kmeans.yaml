clusterings:  # kind, rows, dim, k
  - [clusters, 300_000, 128, 1024]
  - [tight, 300_000, 128, 1024]
  - [tight, 300_000, 128, 20]
  - [clusters, 300_000, 2, 1024]
  - [places, 300_000, 2, 1024]
  - [clusters, 1_000_000, 384, 16_384]
most_on_cpu: 50_000_000_000
flashlib: true

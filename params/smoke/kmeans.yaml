clusterings:  # kind, rows, dim, k
  - [clusters, 2_000, 16, 50]
  - [tight, 2_000, 16, 20]

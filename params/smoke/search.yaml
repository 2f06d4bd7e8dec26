rows: 20000
dim: 16
rounds: 2

rows: 4000000
dim: 128
nlist: 4096
nprobe: 32
queries: [10000, 1]
workers: [1, 4]
blocks: [16, 64]
card_rows: 125000000
card_nlist: 32768

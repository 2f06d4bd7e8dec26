rows: 4000000
dim: 128
nlist: 4096
nprobe: 32
queries: [10000, 1]
workers: [1, 2, 4]
blocks: [16, 256]
card_rows: 125000000
card_nlist: 32768

bits: [8, 4, 2]
rows: 10_000_000
bags: 65_536
longest: 100_000
widths: [16, 32, 64, 100, 256, 512, 1024]
batch: 8_192
model: sentence-transformers/all-MiniLM-L6-v2
data_rows: 2_097_152 # a gigabyte

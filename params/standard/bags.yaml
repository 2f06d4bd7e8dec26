bits: [8, 4]
rows: 10_000_000
bags: 65_536
longest: 100_000
widths: [16, 64, 1024]
batch: 8_192
model: sentence-transformers/all-MiniLM-L6-v2
data_rows: 262_144

bits: [8, 4]
rows: 5_000
bags: 128
longest: 2_000
widths: [16, 512]
batch: 8
data_rows: 300

model: sentence-transformers/all-MiniLM-L6-v2
sequences: 128
tokens: 256
least_gflop: 1

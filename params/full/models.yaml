model: sentence-transformers/all-MiniLM-L6-v2
sequences: 128
tokens: 256
least_gflop: 1
every: 3  # the six layers repeat their shapes
width: 1024
windows: 256
training_steps: 400
peers: [cublas, cublas_tf32, flashlib, triton]

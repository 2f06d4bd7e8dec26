# The standard preset, and every id storage, a large index, a longer curve and every peer
batches: 10
batch_size: 10000
dim: 256
centroids: 4096
bytes_per_vec: 32
bits_per_code: 8
id_storage: [int64, int32, host]
time_gpu: true
time_cpu: false
reserve_memory: [false, true]
per_batch_time: true
held_rows: [0, 10000000]

rows: 1000000
search_dim: 128
train_rows: 262144
nlist: 4096
m: [16, 32, 64]
queries: 10000
k: 10
nprobe: [1, 8, 32, 128]
peers: [faiss, flashlib]

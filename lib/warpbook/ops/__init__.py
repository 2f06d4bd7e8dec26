"""One package per primitive: its public calls, a NumPy version (cpu.py) and its kernels (gpu.py, *.cu)."""

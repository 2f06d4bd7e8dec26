"""The stateless primitives. Each has api.py, plan.py, cpu.py, gpu.py and kernels/: see docs/internals/architecture.md."""

"""What every primitive needs: arrays in and out, the choice of device, kernels, memory and streaming."""

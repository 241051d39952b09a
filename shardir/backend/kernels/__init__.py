"""The fused kernels that a rank's graph calls, chosen by device, dtype and shape."""

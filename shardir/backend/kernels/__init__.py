"""Our own kernels, for a rank's graph to call. Most pick one of torch's by device and shape."""

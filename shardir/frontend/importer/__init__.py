"""ATen calls, from a trace or from a torch-mlir file, become ops of the `aten` dialect."""

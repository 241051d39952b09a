"""Running a model on tensors without data, and recording the ATen calls of its forward and backward pass."""

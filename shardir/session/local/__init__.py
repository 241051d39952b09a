"""`local=True`: each rank passes its own rows, and the program runs on the global batch."""

"""What may take a rank's graph further: inductor and CUDA graphs."""

"""Makes a rank's graph faster than Python runs it: with inductor, and with CUDA graphs."""

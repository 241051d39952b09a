"""One-device scripts that never name shardir. Each takes a folder, and leaves its files there."""

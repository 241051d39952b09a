"""Small pieces that any layer may use: errors, files, caches and digests."""

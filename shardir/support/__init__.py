"""Small pieces that every layer uses: errors, files, caches and digests."""

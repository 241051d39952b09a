"""The `fuse` pass and its rewrite patterns, one file a family."""

"""The benchmarks. They run without the cache of decisions, unless one is named."""

import os

os.environ.setdefault("SHARDIR_CACHE", "0")

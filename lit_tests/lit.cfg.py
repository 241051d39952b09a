# ruff: noqa: F821
import importlib
import os
import sys
from pathlib import Path

import lit.formats

config.name = "shardir"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir"]
config.excludes = ["Inputs"]
config.test_source_root = str(Path(__file__).parent)
config.environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
config.environment["PYTHONPATH"] = str(
    Path(__file__).parents[1]
)  # this checkout, whichever one is installed
config.environment["SHARDIR_CACHE"] = os.environ["SHARDIR_CACHE"] = "0"
config.substitutions.append((r"\bFileCheck\b", "filecheck"))

sys.path.insert(0, config.environment["PYTHONPATH"])
importlib.import_module("lit_tests.forked_tools").install()

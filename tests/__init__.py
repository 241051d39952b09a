import importlib
import os

from tests.emulation import INHERITED

if os.environ.get(INHERITED):
    importlib.import_module("tests.emulated_gpu")

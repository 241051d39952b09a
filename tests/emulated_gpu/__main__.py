"""`python -m tests.emulated_gpu script.py ARGUMENTS` runs a script on the emulated GPU."""

import runpy
import sys
from pathlib import Path

del sys.argv[0]
sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
runpy.run_path(sys.argv[0], run_name="__main__")

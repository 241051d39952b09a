"""Whether the emulated GPU can run here, and whether it is running. Importing this does not install it."""

import os
import shutil
import sys

INHERITED = "SHARDIR_EMULATED_GPU"
"""An environment variable. Where it is set, importing `tests` installs the emulator, so child processes have it too."""
COMPILER = os.environ.get("CXX", "c++")


def is_emulated():
    return "tests.emulated_gpu" in sys.modules


def obstacle():
    """Returns why the emulator cannot run here, or None if it can."""
    import torch

    if torch.version.cuda or torch.version.hip:
        return "the emulated GPU needs torch's CPU build"
    if not shutil.which(COMPILER):
        return f"the emulated GPU needs a C++ compiler, and there is no {COMPILER}"
    return None


if __name__ == "__main__":
    if reason := obstacle():
        sys.exit(f"The tests on the emulated GPU are skipped: {reason}.")

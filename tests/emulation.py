"""Whether the emulated GPU can run here, and whether it is running. Importing this does not install it."""

import os
import shutil
import sys
from unittest import mock

INHERITED = "SHARDIR_EMULATED_GPU"
"""An environment variable. Where it is set, importing `tests` installs the emulator, so child processes have it too."""
COMPILER = os.environ.get("CXX", "c++")


def is_emulated():
    return "tests.emulated_gpu" in sys.modules


def start_two(**options):
    """Does `shardir.start(2)`. The emulator gives this process one GPU, so the worker gets a second."""
    import shardir

    if not is_emulated():
        return shardir.start(2, **options)
    with (
        mock.patch.dict(os.environ, EMULATED_GPUS="2"),
        mock.patch("shardir.api.workers.count_gpus", lambda: 2),
    ):
        return shardir.start(2, **options)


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

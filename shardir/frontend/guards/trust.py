"""Which code is known to depend only on its arguments and on the objects that it names.

All other Python is followed line by line. All other functions written in C may read anything.
"""

import os
import sys
import sysconfig
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import shardir
from shardir.interop.private.builtin_lookups import LOOKUPS
from shardir.interop.private.modules import cuda_runtime

OWN_FOLDER = os.path.dirname(shardir.__file__) + os.sep
_INSTALLED = (
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
    OWN_FOLDER,
)

MODEL_LIBRARIES = frozenset({"transformers", "peft", "trl", "diffusers", "timm", "torchvision"})
"""The trusted libraries whose globals count, since users change their settings and registries."""

_LIBRARIES = MODEL_LIBRARIES | {
    *("torch", "shardir", "numpy", "einops", "accelerate", "kernels", "huggingface_hub"),
    *("bitsandbytes", "torchao"),
    *("sympy", "mpmath", "optree", "packaging", "typing_extensions"),
}
_STANDARD = sys.stdlib_module_names - {"__main__"}
_PURE_STANDARD = frozenset(
    """
    abc argparse array base64 binascii bisect builtins cmath collections collections_abc contextlib
    contextvars copy copyreg dataclasses decimal enum fractions functools hashlib heapq inspect
    itertools json logging math numbers operator pprint py_warnings random re reprlib statistics
    string struct textwrap traceback types typing unicodedata warnings weakref weakrefset zlib
    """.split()  # noqa: SIM905
)
"""The standard modules whose functions read nothing but their arguments."""
_PURE_MEMBERS = (
    "os.getenv",
    "os._Environ",
    "posixpath.join",
    "posixpath.basename",
    "threading.Event",
)
"""The members of other standard modules that are as safe to call."""
_IMPURE_MEMBERS = (
    "builtins.input",
    "builtins.eval",
    "builtins.exec",
    "builtins.globals",
    "builtins.__import__",
    "builtins.breakpoint",
    *(f"builtins.{name}" for name in LOOKUPS),  # under another name, they report nothing
    "inspect.stack",
    "inspect.currentframe",
    "inspect.getattr_static",
    "inspect.getmembers",
    "inspect.getmodule",
    "operator.attrgetter",
    "operator.methodcaller",
    "contextvars.copy_context",
    "random.Random",  # a new one may seed itself from the system
    "random.SystemRandom",
    "numpy.random",
    "numpy.fromfile",
    "numpy.loadtxt",
    "numpy.genfromtxt",
    "numpy.memmap",
    "numpy.datetime64",
    "torch.hub",
    "torch.multiprocessing",
    "torch.utils.data",
    "torch.accelerator.memory",
    "torch.Event",
    "torch.cuda.memory",
    "torch.cuda.streams.Event",
    "torch.cuda.utilization",
    "torch.cuda.temperature",
)
"""The exceptions within pure packages. Using one of them is a gap."""


def package_of(module: object) -> str:
    """Returns the first part of a module's name."""
    return str(module).partition(".")[0]


def is_trusted(module: object) -> bool:
    """Returns whether guards leave the insides of the module with this name alone."""
    package = package_of(module)
    return package in _LIBRARIES or package in _STANDARD or package.startswith("namedtuple_")


def is_followed(namespace: Mapping[str, Any]) -> bool:
    """Returns whether code with these globals is followed line by line.

    The user's code is, and so is that of unknown packages.
    """
    name = namespace.get("__name__")
    if namespace is cuda_runtime() and name != "__main__":
        return False
    hides_a_standard_module = package_of(name) in _STANDARD and not is_installed(namespace)
    return not is_trusted(name) or hides_a_standard_module


def is_installed(namespace: Mapping[str, Any]) -> bool:
    """Returns whether a module's globals are a library's, and not those of the user's own file."""
    file = namespace.get("__file__")
    if file is None:
        return is_trusted(namespace.get("__name__"))
    return str(file).startswith(_INSTALLED)


@lru_cache(maxsize=4096)
def is_pure(module: str | None, name: str) -> bool:
    """Returns whether a function or class that is not followed reads nothing but its arguments."""
    qualified = f"{module}.{name}".lstrip("_")  # `_operator` is the C half of `operator`
    if _is_among(qualified, _IMPURE_MEMBERS):
        return False
    package = package_of(qualified)
    return package in _LIBRARIES or package in _PURE_STANDARD or _is_among(qualified, _PURE_MEMBERS)


def _is_among(qualified: str, members: tuple[str, ...]) -> bool:
    return any(qualified == member or qualified.startswith(f"{member}.") for member in members)

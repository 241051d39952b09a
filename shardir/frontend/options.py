"""Checking `export`'s keywords, before any time goes into tracing."""

import math
from collections.abc import Mapping
from fnmatch import fnmatchcase
from numbers import Real
from typing import Any

import torch

from shardir.dialects.dist.mesh import Mesh
from shardir.dialects.settings import check_setting
from shardir.errors import ShardirError, did_you_mean
from shardir.passes.cost import Cluster
from shardir.passes.spec import parse_quantity

PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16}


def settings_from(model: torch.nn.Module, mesh: Mesh, **keywords: Any) -> dict[str, Any]:
    """The keywords that were given, as the module's settings."""
    settings = {name: value for name, value in keywords.items() if value is not None}
    if isinstance(settings.get("plan"), Mapping):
        settings["plan"] = "given"
    for name in filter(settings.__contains__, ("stages", "recompute")):
        settings[name] = _module_names(name, settings[name], model)
    if "memory_limit" in settings:
        settings["memory_limit"] = _bytes(settings["memory_limit"])
    if "cluster" in settings:
        settings["cluster"] = Cluster.of(settings["cluster"]).as_setting
    for name, value in settings.items():
        check_setting(name, value)
    _check_axes(settings, mesh)
    return {name: value for name, value in settings.items() if value is not False}


def clip_limit(limit: object, *, training: bool) -> float | None:
    if limit is None:
        return None
    if isinstance(limit, bool) or not isinstance(limit, Real) or math.isnan(limit) or float(limit) <= 0:
        raise ShardirError(f"clip_grad_norm must be a positive number, not {limit!r}")
    if not training:
        raise ShardirError("clip_grad_norm needs gradients; pass optimizer=")
    return float(limit)


def _bytes(limit: Any) -> object:
    try:
        return parse_quantity(limit) if isinstance(limit, str) else int(limit) if isinstance(limit, float) else limit
    except (ValueError, OverflowError):
        raise ShardirError(f"memory_limit must be a number of bytes, or text such as '80GB', not {limit!r}") from None


def _module_names(keyword: str, value: object, model: torch.nn.Module) -> tuple[str, ...]:
    globs = [value] if isinstance(value, str) else value
    if not isinstance(globs, list | tuple) or not all(isinstance(glob, str) for glob in globs):
        raise ShardirError(f"{keyword} must be a list of module names, not {value!r}")
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    for glob in globs:
        if not any(fnmatchcase(name, glob) for name in names):
            raise ShardirError(f"{keyword} entry {glob!r} matches no module{did_you_mean(glob, names)}")
    return tuple(globs)


def _check_axes(settings: Mapping[str, Any], mesh: Mesh) -> None:
    for name, axis in {"zero": "dp", "sequence_parallel": "tp", "stages": "pp"}.items():
        if settings.get(name) and not mesh.has(axis):
            raise ShardirError(f"{name}={settings[name]!r} needs a {axis!r} axis, but the mesh is <{mesh.notation}>")

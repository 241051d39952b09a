"""Splits the call of one of transformers' vision-language models where `generate` does.

What such a model cannot trace is mostly the bookkeeping of its images: their sizes, windows and
positions. Its `forward` also takes the encoded images and the positions ready-made. So the first
step makes those in Python, and the second is one program from the embeddings to the loss, which
skips rows and meets a budget as any language model's does.
"""

import inspect
from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from typing import Any, TypeGuard

import torch

from shardir.interop.private.multimodal import (
    NOT_READ,
    PIXELS,
    encoded_inputs,
    is_stock,
    is_stock_forward,
)
from shardir.interop.private.row_lists import JoinedList
from shardir.interop.private.tracing import is_recording

_KINDS = ("image", "video")
_COMPUTE_POSITIONS = "compute_3d_position_ids"
_JOINED = "joined features"
_FOR_TEXT = {
    *("input_ids", "attention_mask", "position_ids", "token_type_ids", "mm_token_type_ids"),
    *("labels", "shift_labels", "num_items_in_batch", "logits_to_keep", "use_cache"),
    *("second_per_grid_ts", "video_second_per_grid", "return_dict", "output_router_logits"),
}
"""The arguments that no encoder needs. Any other must be one that an encoder takes by name."""


class EncodingFirst:
    """The two steps of one model's calls: see `session/libraries.py`."""

    def __init__(self, model: Any, forward: Callable[..., Any]) -> None:
        self._model = model
        encoders = (getattr(model.base_model, f"get_{kind}_features", None) for kind in _KINDS)
        names = (inspect.signature(each).parameters for each in encoders if each)
        self._for_encoders = set[str]().union(*names) - _FOR_TEXT
        self.second = partial(_decode, forward)

    def applies(self, arguments: Mapping[Any, Any]) -> bool:
        given = _given(arguments)
        has_both = "input_ids" in given and not given.keys().isdisjoint(PIXELS)
        wants_tuple = arguments.get("return_dict", self._model.config.return_dict) is False
        is_known = all(self._has_place(name, value) for name, value in given.items())
        return has_both and is_known and not wants_tuple and is_stock(self._model)

    def _has_place(self, name: str, value: Any) -> bool:
        """Returns whether an argument is the text's, or else data that only the first step needs.

        An encoder's switch may also steer the rest of `forward`, which would not get it.
        """
        is_switch = isinstance(value, str | bool)
        return name in _FOR_TEXT or (name in self._for_encoders and not is_switch)

    def both(self, second: Callable[..., Any]) -> Callable[..., Any]:
        return partial(self._encode_then, second)

    def _encode_then(self, second: Callable[..., Any], /, **arguments: Any) -> Any:
        given = _given(arguments)
        outputs, unused = encoded_inputs(self._model, given)
        others = {name: given[name] for name in given if name in unused or name in _FOR_TEXT}
        positions = None if "position_ids" in given else _positions(self._model.base_model, given)
        encoded = {name: _taken_apart(each) for name, each in outputs.items()}
        result = second(encoded, positions, **others)
        return _with_outputs(result, outputs)


def two_steps(model: Any, forward: Callable[..., Any]) -> EncodingFirst | None:
    """Returns the steps of a model whose own `forward` can take its images encoded."""
    if not is_stock_forward(model, forward):
        return None
    takes_encoded = "mm_encoder_outputs" in inspect.signature(forward).parameters
    is_decoder = hasattr(model, "generate") and not model.config.is_encoder_decoder
    can_split = takes_encoded and is_decoder and _passes_on_for_positions(model.base_model)
    return EncodingFirst(model, forward) if can_split else None


def _given(arguments: Mapping[Any, Any]) -> dict[Any, Any]:
    return {name: value for name, value in arguments.items() if value is not None}


def _passes_on_for_positions(base: Any) -> bool:
    """Returns whether the positions need nothing but arguments of `forward`.

    The second step lacks the images' sizes. Left to itself, it would take the positions of a text.
    """
    compute = getattr(base, _COMPUTE_POSITIONS, None)
    needed = inspect.signature(compute).parameters.keys() if compute else set[str]()
    return needed <= inspect.signature(base.forward).parameters.keys()


def _positions(base: Any, arguments: Mapping[str, Any]) -> torch.Tensor | None:
    """Returns the `position_ids` of a model that works those out from its images' sizes.

    Their first dim, of time, height and width, goes last, so that they begin with the examples.
    """
    compute = getattr(base, _COMPUTE_POSITIONS, None)
    if compute is None:
        return None
    defaults = inspect.signature(base.forward).parameters
    names = inspect.signature(compute).parameters
    positions = compute(**{name: arguments.get(name, defaults[name].default) for name in names})
    return None if positions is None else positions.movedim(0, -1).contiguous()


def _taken_apart(output: Any) -> dict[str, Any]:
    """Returns an encoder's output with its images' features end to end, however many they are."""
    fields = {key: value for key, value in output.items() if key not in NOT_READ}
    pieces = fields.get("pooler_output")
    if not _can_join(pieces):
        return {"kind": type(output), "fields": fields}
    sizes = list(map(len, pieces))

    def joined(value: Any) -> Any:
        if _can_join(value) and list(map(len, value)) == sizes:
            return {_JOINED: torch.cat(value)}
        # Some encoders also return the features of a few layers.
        return list(map(joined, value)) if type(value) is list else value

    fields = {key: joined(value) for key, value in fields.items()}
    return {"kind": type(output), "fields": fields, "sizes": torch.tensor(sizes)}


def _can_join(pieces: Any) -> TypeGuard[list[torch.Tensor]]:
    if not isinstance(pieces, tuple | list):
        return False
    if not all(isinstance(piece, torch.Tensor) and piece.ndim for piece in pieces):
        return False
    return len({(piece.shape[1:], piece.dtype) for piece in pieces}) == 1


def _put_together(kind: type, fields: dict[str, Any], sizes: Any = None) -> Any:
    def split(value: Any) -> Any:
        if type(value) is not dict or _JOINED not in value:
            return list(map(split, value)) if type(value) is list else value
        joined = value[_JOINED]
        return JoinedList(joined[None]) if is_recording() else joined.split(sizes.tolist())

    output = kind(**fields)
    for key, value in fields.items():  # the constructor would look into a lone field's pieces
        output[key] = split(value)
    return output


def _decode(
    forward: Callable[..., Any],
    encoded: dict[str, Any],
    positions: torch.Tensor | None,
    /,
    **arguments: Any,
) -> Any:
    """Is the second step. It leaves the encoders' outputs out of its result."""
    outputs = {name: _put_together(**parts) for name, parts in encoded.items()}
    if positions is not None:
        arguments["position_ids"] = positions.movedim(-1, 0)
    result = forward(mm_encoder_outputs=outputs, **arguments)
    return _with_outputs(result, dict.fromkeys(outputs, ()))


def _with_outputs(result: Any, outputs: Mapping[str, Any]) -> Any:
    for name, output in outputs.items():
        if isinstance(result, MutableMapping) and f"{name}_outputs" in result:
            result[f"{name}_outputs"] = output
    return result

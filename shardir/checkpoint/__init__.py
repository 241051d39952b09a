"""Checkpoints in the format of `torch.distributed.checkpoint`, and weights as safetensors.

Start at `checkpointer.py`, which runs three operations:

- `save.py` has `writing.py` write a checkpoint's files, and commits them with one rename.
- `load.py` fills any layout from a checkpoint or from safetensors. `matching.py` pairs the names.
- `export.py` writes safetensors, in a folder from `staging.py`.

`chunks.py` has `Stored`, a tensor that is read piece by piece. `reader.py` gives those from a
checkpoint's `metadata.py` and `manifest.py`, and `safetensors.py` from its own format. `files.py`
and `lock.py` deal with the file system.

Other code joins in at two points. `hooks.py`, which `live.py` implements, adds a model's
optimizers. `moments.py` takes their quantized state apart, and `packing.py` checks quantized weights.
`formats.py` converts another library's weights, which `deferred.py` does lazily.
"""

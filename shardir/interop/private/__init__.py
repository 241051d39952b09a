"""Every private torch API that shardir uses, and its patches of the libraries that a model calls.

These files bound the range of versions that work. Each patch says why no public hook serves, and
`patching.py` makes it fail loudly if a release drops its target. Patches of trainers, and of
loading and saving, are in `integrations/`.

- Describing tensors and ops: `tensor_meta.py`, `op_schemas.py` and `fake_tensors.py`.
- Recording a model: `tracing.py`, `raw_access.py`, `attention.py`, `portable_ops.py`,
  `adapters.py`, `builtin_lookups.py` and `lazy_init.py`.
- Symbolic sizes and numbers: `sym_nodes.py`, `sym_numbers.py` and `sym_composites.py`.
- Other libraries in a trace: `transformers_tracing.py`, `trl_tracing.py`,
  `bitsandbytes_tracing.py` and `reference_code.py`.
- A user's tensors and modules: `subclasses.py`, `swapping.py`, `autograd.py`, `hooks.py`,
  `modules.py`, `module_calls.py` and `bitsandbytes_parameters.py`.
- Running a program: `kernels.py`, `sdpa_backends.py`, `fx_sources.py`, `profiler.py`,
  `distributed.py` and `checkpoint.py`.
"""

"""What the launcher's server imports, so that the ranks that fork from it need not."""

import gc
import importlib
from contextlib import suppress

MODULES = """
    pytest hypothesis tests.launcher torch._dynamo torch.distributed.checkpoint
    transformers.models.llama.modeling_llama transformers.models.auto.modeling_auto
    transformers.trainer peft trl.trainer.sft_trainer
"""

gc.disable()
for module in MODULES.split():
    with suppress(ModuleNotFoundError):  # only tests of the trainers need their libraries
        importlib.import_module(module)

import shardir  # noqa: E402

for name in shardir.__all__:
    getattr(shardir, name)  # the package imports its parts at their first use

# Otherwise each full collection in a rank would walk, and so copy, all that was imported.
gc.freeze()
gc.enable()

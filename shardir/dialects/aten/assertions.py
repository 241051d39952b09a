"""The op that keeps a check of the model in its program.

    %ok = aten.assert(%condition) {error = "ValueError", message = "..."} : tensor<i1>

It raises unless the condition is true, and else gives the condition. All ranks have the same one,
so all raise together.
"""

import builtins

from shardir.dialects.aten.op import define
from shardir.dialects.rules.rule import Rule, Signature
from shardir.support.errors import ShardirError

ASSERT = "aten.assert"
"""The name of the op that raises unless its operand is true. It stays although it is unused."""


@define("assert", own="(self: Tensor, error: str, message: str) -> 1", raises=True)
def assert_(op: Signature) -> Rule:
    if (*op.inputs, *op.outputs) != ((), ()) or {*op.input_dtypes, *op.output_dtypes} != {"i1"}:
        raise ShardirError("expected a condition and a result of tensor<i1>")
    if error_named(op.args["error"]) is None:
        raise ShardirError("'error' must name one of Python's own exceptions, such as ValueError")
    return op.replicated()


def error_named(name: str) -> type[Exception] | None:
    """Returns the built-in exception of this name, if there is one that takes just a message."""
    kind = vars(builtins).get(name)
    is_error = isinstance(kind, type) and issubclass(kind, Exception)
    needs_more = name.startswith(("Unicode", "ExceptionGroup"))
    return kind if is_error and not needs_more and name.endswith(("Error", "Exception")) else None

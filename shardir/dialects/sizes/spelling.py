"""Symbolic values as text, such as `2*B*S + chunk(S, 4, 1) - 1` or `div(1.0, sqrt(S))`."""

from functools import cache

from shardir.dialects.sizes.expr import Call, Number, RealCall, Symbol, Symbolic


@cache
def spell(value: Symbolic) -> str:
    if isinstance(value, Symbol | Number):
        return value.name
    if isinstance(value, Call | RealCall):
        return f"{value.function}({', '.join(map(_argument, value.args))})"
    text = ""
    for product, count in value.parts:
        factors = [abs(count)] if abs(count) != 1 or not product else []
        text += (" - " if count < 0 else " + ") + "*".join(map(str, (*factors, *product)))
    return text[3:] if text[1] == "+" else "-" + text[3:]


def _argument(value: object) -> str:
    text = repr(value)
    return (
        text.replace("e", ".0e") if isinstance(value, float) and "." not in text else text
    )  # MLIR's floats

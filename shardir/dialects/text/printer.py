"""Prints a module as text."""

import re
from collections.abc import Iterable, Mapping
from io import StringIO

from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.printer import Printer

from shardir.dialects.attributes import print_attrs

_PLAIN = re.compile(r"[ !#-\[\]-~]*")
"""Matches a string that needs no escapes: printable ASCII, with no quote and no backslash."""


def print_module(
    module: Operation, *, generic: bool = False, names: Mapping[SSAValue, str] | None = None
) -> str:
    """Returns a module's text in the custom form, or in the generic one that any MLIR tool reads.

    `names` has the names of its values, which are otherwise numbered in order.
    """
    writer = _Writer(generic, names or {})
    writer.print_op(module)
    return writer.text.getvalue() + "\n"


class _Writer(Printer):
    """xDSL's printer, without its tracking of columns, and formatting each attribute only once."""

    def __init__(self, generic: bool, names: Mapping[SSAValue, str]) -> None:
        self.names = names
        self.text = StringIO()
        super().__init__(self.text, print_generic_format=generic)
        self.formatted: dict[int, tuple[Attribute, str]] = {}
        """The text of each attribute, by its id.

        The attribute is kept alive, so that no other can take the id.
        """

    def print_string(self, text: str, *, indent: int | None = None) -> None:
        self.stream.write(text)

    def print_ssa_value(self, value: SSAValue) -> str:
        if not self.names:
            return super().print_ssa_value(value)
        name = self.names.get(value, "<undefined>")  # a pass that failed may have left such a use
        self.stream.write(f"%{name}")
        return name

    def print_string_literal(self, string: str) -> None:
        if _PLAIN.fullmatch(string):
            self.stream.write(f'"{string}"')
        else:
            self.print_bytes_literal(string.encode("utf-8", "replace"))

    def print_attribute(self, attribute: Attribute) -> None:
        known = self.formatted.get(id(attribute))
        if known is None:
            outer = self.stream
            inner = StringIO()
            self.stream = inner
            super().print_attribute(attribute)
            self.stream = outer
            known = (attribute, inner.getvalue())
            self.formatted[id(attribute)] = known
        self.stream.write(known[1])

    def print_op_attributes(
        self,
        attributes: Mapping[str, Attribute],
        *,
        reserved_attr_names: Iterable[str] = (),
        print_keyword: bool = False,
    ) -> bool:
        shown = {name: attr for name, attr in attributes.items() if name not in reserved_attr_names}
        if shown and print_keyword:
            self.print_string(" attributes")
        print_attrs(self, shown)
        return bool(shown)

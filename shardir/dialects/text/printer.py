"""A module to text."""

import re
from collections.abc import Iterable, Mapping
from io import StringIO

from xdsl.ir import Attribute, Operation
from xdsl.printer import Printer

from shardir.dialects.attributes import print_attrs

_PLAIN = re.compile(r"[ !#-\[\]-~]*")


def print_module(module: Operation, *, generic: bool = False) -> str:
    """The custom form, or the generic one that any MLIR tool reads."""
    writer = _Writer(generic)
    writer.print_op(module)
    return writer.text.getvalue() + "\n"


class _Writer(Printer):
    """xDSL's printer, without its tracking of columns, and formatting each attribute only once."""

    def __init__(self, generic: bool) -> None:
        self.text = StringIO()
        super().__init__(self.text, print_generic_format=generic)
        self.formatted: dict[int, tuple[Attribute, str]] = {}
        """The text of each attribute, by its id. The attribute is kept alive, so that no other can take the id."""

    def print_string(self, text: str, *, indent: int | None = None) -> None:
        self.stream.write(text)

    def print_string_literal(self, string: str) -> None:
        if _PLAIN.fullmatch(string):
            self.stream.write(f'"{string}"')
        else:
            self.print_bytes_literal(string.encode("utf-8", "replace"))

    def print_attribute(self, attribute: Attribute) -> None:
        if (known := self.formatted.get(id(attribute))) is None:
            outer, self.stream = self.stream, (inner := StringIO())
            super().print_attribute(attribute)
            self.stream = outer
            known = self.formatted[id(attribute)] = attribute, inner.getvalue()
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

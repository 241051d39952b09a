"""Prints a module as text."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from io import StringIO

from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.printer import Printer

from shardir.dialects.attributes import print_attrs
from shardir.dialects.dist.origin import origin_of

_PLAIN = re.compile(r"[ !#-\[\]-~]*")
"""Matches a string that needs no escapes: printable ASCII, with no quote and no backslash."""


def print_module(
    module: Operation, *, generic: bool = False, names: Mapping[SSAValue, str] | None = None
) -> str:
    """Returns a module's text in the custom form, or in the generic one that any MLIR tool reads.

    `names` has the names of its values, which are otherwise numbered in order.
    """
    writer = _Writer(generic, names or {})
    if not generic and not names:  # other tools keep an origin as text, and dumps are compared
        writer.declare_positions(module)
    writer.print_op(module)
    return writer.text.getvalue() + "\n"


class _Writer(Printer):
    """xDSL's printer, without its tracking of columns, and formatting each attribute only once."""

    def __init__(self, generic: bool, names: Mapping[SSAValue, str]) -> None:
        self.names = names
        self.text = StringIO()
        super().__init__(self.text, print_generic_format=generic)
        self.positions: dict[tuple[str, int], str] = {}
        """The alias of each file and line that has one. `OriginAttr` prints those."""
        self.formatted: dict[int, tuple[Attribute, str]] = {}
        """The text of each attribute, by its id.

        The attribute is kept alive, so that no other can take the id.
        """

    def declare_positions(self, module: Operation) -> None:
        """Prints an alias for each source position that several ops share."""
        origins = map(origin_of, module.walk())
        counts = Counter((origin.file, origin.line) for origin in origins if origin.file)
        for file, line in sorted(position for position, count in counts.items() if count > 1):
            alias = self.positions[file, line] = f"#loc{len(self.positions)}"
            self.print_string(f"{alias} = loc(")
            self.print_string_literal(file)
            self.print_string(f":{line}:0)\n")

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

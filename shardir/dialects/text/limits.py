"""Refusing text whose nesting or aliases would take unbounded time or memory, before any parser reads it.

An alias costs a parser nothing, since its uses share one object. But hashing, verifying and printing visit every use,
so forty aliases that each hold the one before twice would never finish.
"""

import re
from typing import NamedTuple

from shardir.errors import ShardirError

MAX_NESTING = 64
MAX_ALIAS_NESTING = 2 * MAX_NESTING
"""With the aliases written out. A frame of a call stack, `loc(callsite(...))`, takes two levels."""
MAX_ALIAS_CHARACTERS = 1 << 22
MAX_ALIAS_GROWTH = 100
"""Writing out the aliases may add `MAX_ALIAS_CHARACTERS` to a text, and this many times its size."""

TOO_DEEP = f"the nesting is too deep: the limit is {MAX_NESTING} levels"

_BLANK = r"(?:\s++|//[^\n]*+)*+"
_ALIAS = r"[#!][\w$-]++(?!\.)"
_TOKEN = re.compile(
    rf"""[^][(){{}}<>"/:#!\n-]*+ (?:                                  # skips what starts none of these
        "(?:[^"\\\n]++|\\.)*+"? | //[^\n]*+ | <=                      # brackets in these do not count
      | (?:->|:) {_BLANK}                                             # nor does a line end after these
      | (?P<open>[(\[{{<]) | (?P<close>[)\]}}>])
      | (?P<definition>{_ALIAS}) {_BLANK} = {_BLANK} | (?P<use>{_ALIAS})
      | (?P<line_end>\n) {_BLANK} (?:(?P<continues>->|:) {_BLANK})?
      | . | $
    )""",
    re.VERBOSE,
)


def check_limits(text: str, name: str, first_line: int = 1) -> None:
    """For MLIR text in any dialect. `name` and `first_line` place the text in its file, for errors."""
    scan = _Scan(MAX_ALIAS_CHARACTERS + MAX_ALIAS_GROWTH * len(text))
    for token in _TOKEN.finditer(text):
        if token.lastgroup and (problem := scan.take(token)):
            raise ShardirError(problem, position(text, token.start(token.lastgroup), name, first_line))


def position(text: str, offset: int, name: str, first_line: int = 1) -> str:
    """`file:line:column`"""
    line = first_line + text.count("\n", 0, offset)
    column = offset - text.rfind("\n", 0, offset)
    return f"{name}:{line}:{column}"


class _Extent(NamedTuple):
    """Of an alias's value, with the aliases in it written out."""

    characters: int
    depth: int


class _Scan:
    """Follows the brackets and the aliases. A definition ends with its line, unless its value goes on."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.aliases: dict[str, _Extent] = {}
        self.depth = 0
        self.added = 0
        """The characters that all uses so far stand for."""
        self.defining, self.start, self.deepest = "", 0, 0

    def take(self, token: re.Match[str]) -> str | None:
        """Returns the error, if this token passes a limit."""
        match token.lastgroup:
            case "open":
                self.depth += 1
                self.deepest = max(self.deepest, self.depth)
                return TOO_DEEP if self.depth > MAX_NESTING else None
            case "close":
                self.depth = max(self.depth - 1, 0)
            case "line_end" if self.depth == 0:
                self._end_definition(token.start("line_end"))
            case "definition" if self.depth == 0:
                self._end_definition(token.start("definition"))
                self.defining, self.start, self.deepest = token["definition"], token.end() + self.added, 0
            case "use":
                return self._use(token["use"], token.start("use"))

    def _end_definition(self, offset: int) -> None:
        if self.defining:
            self.aliases[self.defining] = _Extent(offset + self.added - self.start, self.deepest)
        self.defining = ""

    def _use(self, alias: str, offset: int) -> str | None:
        if alias == self.defining:  # an op has begun on the definition's line
            self._end_definition(offset)
        characters, depth = self.aliases.get(alias, _Extent(0, 0))
        self.added += characters
        self.deepest = max(self.deepest, self.depth + depth)
        if self.depth + depth > MAX_ALIAS_NESTING:
            return f"the aliases nest too deeply: the limit is {MAX_ALIAS_NESTING} levels once they are written out"
        if self.added > self.limit:
            return f"the aliases stand for too much text: the limit for this file is {self.limit} characters"
        return None

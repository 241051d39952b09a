"""Refuses text whose nesting or aliases would take unbounded time or memory to process.

The check runs before any parser reads the text. An alias costs a parser nothing, since its uses
share one object. But hashing, verifying and printing visit every use, so forty aliases that each
hold the one before twice would never finish.
"""

import re
from typing import NamedTuple

from shardir.dialects.text.lexer import BLANK
from shardir.support.errors import ShardirError

MAX_NESTING = 64
MAX_ALIAS_NESTING = 2 * MAX_NESTING
"""The limit with the aliases written out.

A frame of a call stack, `loc(callsite(...))`, takes two levels.
"""
MAX_ALIAS_CHARACTERS = 1 << 22
MAX_ALIAS_GROWTH = 100
"""Writing out the aliases may add `MAX_ALIAS_CHARACTERS` plus this many times the text's size."""

TOO_DEEP = f"the nesting is too deep: the limit is {MAX_NESTING} levels"

_ALIAS = r"[#!][\w$-]++(?!\.)"
_TOKEN = re.compile(
    rf"""[^][(){{}}<>"/:#!\n-]*+ (?:                  # skips what starts none of these
        "(?:[^"\\\n]++|\\.)*+"? | //[^\n]*+ | <=      # brackets in these do not count
      | (?:->|:) {BLANK}                              # nor does a line end after these
      | (?P<open>[(\[{{<]) | (?P<close>[)\]}}>])
      | (?P<definition>{_ALIAS}) {BLANK} = {BLANK} | (?P<use>{_ALIAS})
      | (?P<line_end>\n) {BLANK} (?:(?P<continues>->|:) {BLANK})?
      | . | $
    )""",
    re.VERBOSE,
)


def check_limits(text: str, name: str, first_line: int = 1) -> None:
    """Raises a `ShardirError` if MLIR text, in any dialect, passes one of the limits.

    `name` and `first_line` place the text in its file, for errors.
    """
    scan = _Scan(MAX_ALIAS_CHARACTERS + MAX_ALIAS_GROWTH * len(text))
    for token in _TOKEN.finditer(text):
        if token.lastgroup and (problem := scan.take(token)):
            offset = token.start(token.lastgroup)
            raise ShardirError(problem, position(text, offset, name, first_line))


def position(text: str, offset: int, name: str, first_line: int = 1) -> str:
    """Returns `file:line:column` for an offset into the text."""
    line = first_line + text.count("\n", 0, offset)
    column = offset - text.rfind("\n", 0, offset)
    return f"{name}:{line}:{column}"


class _Extent(NamedTuple):
    """The length and the depth of an alias's value, with the aliases in it written out."""

    characters: int
    depth: int


class _Scan:
    """Follows the brackets and the aliases.

    A definition ends with its line, unless its value goes on.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.aliases: dict[str, _Extent] = {}
        self.depth = 0
        self.added = 0
        """The characters that all uses so far stand for."""
        self.defining = ""
        """The alias whose definition is being read, if any."""
        self.start = 0
        """Where its value begins, in the text with all aliases written out."""
        self.deepest = 0
        """The deepest nesting in its value so far."""

    def take(self, token: re.Match[str]) -> str | None:
        """Takes the next token, and returns the error's message if it passes a limit."""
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
                self.defining = token["definition"]
                self.start = token.end() + self.added
                self.deepest = 0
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
            return (
                "the aliases nest too deeply: "
                f"the limit is {MAX_ALIAS_NESTING} levels once they are written out"
            )
        if self.added > self.limit:
            return (
                "the aliases stand for too much text: "
                f"the limit for this file is {self.limit} characters"
            )
        return None

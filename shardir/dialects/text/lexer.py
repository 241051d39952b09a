"""xDSL's lexer, made faster and safe on any input."""

import re

from xdsl.utils.exceptions import ParseError
from xdsl.utils.lexer import Span, Token
from xdsl.utils.mlir_lexer import KIND_BY_PUNCTUATION_SPELLING, MLIRLexer, MLIRToken, MLIRTokenKind

STRING = r'"(?:[^"\\\n\v\f]++|\\(?:["nt\\]|[0-9A-Fa-f]{2}))*+"'
"""Matches a string literal. Its quantifiers are possessive, so it never backtracks."""
BLANK = r"(?:\s++|//[^\n]*+)*+"
"""Matches any white space and comments."""

_PUNCTUATION = r"[:,()\[\]<>=*}]|\{(?!-)"
_PATTERNS = {
    MLIRTokenKind.BARE_IDENT: r"[A-Za-z_][\w$.]*+",
    MLIRTokenKind.PERCENT_IDENT: r"%(?:\d++|[A-Za-z$._-][\w$.-]*+)",
    MLIRTokenKind.INTEGER_LIT: r"\d++(?![.x])|[1-9]\d*+(?=x)",  # not a float, and not hex
    MLIRTokenKind.STRING_LIT: STRING,
    MLIRTokenKind.EXCLAMATION_IDENT: r"![A-Za-z][\w$.-]*+",
    MLIRTokenKind.HASH_IDENT: r"#[A-Za-z][\w$.-]*+",
    MLIRTokenKind.AT_IDENT: r"@[A-Za-z_][\w$.]*+",
}
_GROUPS = "|".join(f"({pattern})" for pattern in (_PUNCTUATION, *_PATTERNS.values()))
_COMMON = re.compile(f"{BLANK}(?:{_GROUPS})", re.ASCII)
_KINDS = dict(enumerate(_PATTERNS, start=2))
"""The kind of token that each group of `_COMMON` finds. Group 1 is punctuation."""


class Lexer(MLIRLexer):
    """Finds the common tokens with one regular expression, and leaves the rest to xDSL.

    Measured on a compiled Llama-3-8B, parsing takes 1.4 times as long with xDSL's lexer alone.
    Unlike there, a string with UTF-8 escapes is a string, and not bytes.
    """

    # On a string that is never closed, xDSL's pattern takes 0.5 s for 24 characters, and doubles
    # with each one more.
    _unescaped_characters_regex = re.compile(STRING)

    def lex(self) -> MLIRToken:
        match = _COMMON.match(self.input.content, self.pos)
        if match is None:
            return self._lex_rare()
        group = match.lastindex or 0
        start, self.pos = match.span(group)
        kind = _KINDS.get(group) or KIND_BY_PUNCTUATION_SPELLING[match[1]]
        return Token(kind, Span(start, self.pos, self.input))

    def _lex_rare(self) -> MLIRToken:
        token = super().lex()
        if not token.text[:1].isascii():
            raise ParseError(token.span, f"unexpected character {token.text[0]!r}")
        return token

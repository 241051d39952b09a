"""xDSL's lexer, made faster and safe on any input."""

import re

from xdsl.utils.exceptions import ParseError
from xdsl.utils.lexer import Span, Token
from xdsl.utils.mlir_lexer import KIND_BY_PUNCTUATION_SPELLING, MLIRLexer, MLIRToken, MLIRTokenKind

STRING = r'"(?:[^"\\\n\v\f]++|\\(?:["nt\\]|[0-9A-Fa-f]{2}))*+"'
_BLANK = r"(?:\s++|//[^\n]*+)*+"
_COMMON = re.compile(
    _BLANK
    + r"(?:([:,()\[\]<>=*}]|\{(?!-))|([A-Za-z_][\w$.]*+)|(%(?:\d++|[A-Za-z$._-][\w$.-]*+))"
    + rf"|(\d++(?![.x])|[1-9]\d*+(?=x))|({STRING})|(![A-Za-z][\w$.-]*+)|(#[A-Za-z][\w$.-]*+)|(@[A-Za-z_][\w$.]*+))",
    re.ASCII,
)
_KINDS = {
    2: MLIRTokenKind.BARE_IDENT,
    3: MLIRTokenKind.PERCENT_IDENT,
    4: MLIRTokenKind.INTEGER_LIT,
    5: MLIRTokenKind.STRING_LIT,
    6: MLIRTokenKind.EXCLAMATION_IDENT,
    7: MLIRTokenKind.HASH_IDENT,
    8: MLIRTokenKind.AT_IDENT,
}


class Lexer(MLIRLexer):
    """One regular expression finds the common tokens. Strings with UTF-8 escapes are strings, not bytes.

    Measured on a compiled Llama-3-8B, parsing takes 1.4 times as long with xDSL's lexer alone.
    """

    # On a string that is never closed, xDSL's pattern takes 0.5 s for 24 characters, and doubles with each one more.
    _unescaped_characters_regex = re.compile(STRING)

    def lex(self) -> MLIRToken:
        if (match := _COMMON.match(self.input.content, self.pos)) is None:
            return self._lex_rare()
        group = match.lastindex or 0
        start, self.pos = match.span(group)
        return Token(_KINDS.get(group) or KIND_BY_PUNCTUATION_SPELLING[match[1]], Span(start, self.pos, self.input))

    def _lex_rare(self) -> MLIRToken:
        token = super().lex()
        if not token.text[:1].isascii():
            raise ParseError(token.span, f"unexpected character {token.text[0]!r}")
        return token

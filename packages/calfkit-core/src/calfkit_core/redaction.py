"""Hides secrets in text that goes into a fault or a log.

A pattern either takes all that it scans or scans a bounded length, so the cost is linear.
"""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from urllib.parse import quote, unquote, urlsplit

REDACTED = "[redacted]"

# Hiding a value such as "1", "true" or the placeholder key "x" would garble every message.
_SHORTEST_SECRET = 6
_SHORTEST_KEY_IN_A_PATH = 16

_NAME = (
    r"passw(?:or)?d|passphrase|pwd|(?<=_)pass|secret|token|credentials?|signature|(?<![a-z])auth"
    r"|session[_-]?id|(?-i:_KEY)|(?<![a-z])x(?:-[a-z]{1,20}){1,3}-key"
    r"|(?:api|access|secret|private|account|auth|app|subscription|licen[sc]e|signing|encryption"
    r"|master|shared|storage)[ _.-]?key(?:[_-]?(?:id|base))?"
)
_SECRET_NAME = re.compile(
    rf"header|authori[sz]ation|cookie|secret|passw|credential|api.?key|private.?key|(?:{_NAME})$"
    r"|(?-i:^[A-Z\d_]*(?:KEY|TOKEN)[A-Z\d_]*$)",
    re.I,
)
# As in a=b, a: b, "a": "b", \"a\": \"b\", 'a' => 'b' and (b'a', b'b').
_IS = r"""(?:(?:\\{0,3}["'])?\]?[ \t]{0,4}(?:=>|[=:](?![=:]))|\\{0,3}["'],(?= ?b?\\{0,3}["']))"""
_OPENS = r"""[ \t]{0,8}(?:\[(?=b?["']))?(?:b(?=["']))?"""
_QUOTED = (
    r""""(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?|\\+"[^"]*+"?|\\+'[^']*+'?|\{[^{}"']{1,200}\}"""
)
_WORD = r"""[^\s&;,"']++"""
_PARAMETER = r"""[\w.-]{1,64}=(?:"[^"]*+"|[^\s;,"']*+)"""
# A scheme, then a token or the parameters of a digest, a signature or a cookie.
_CREDENTIALS = rf"""(?:[a-z][\w-]{{1,19}} +)?(?:{_PARAMETER}|[^\s;,"']++)(?:[;,] ?{_PARAMETER})*+"""
# In "invalid token: expired", and in a traceback's "if not token:", nothing is secret.
_PLAIN = r"(?-i:[a-z]{1,12}|[^\w\s\"']{1,3}(?!\S))"
_PROSE = rf"(?!(?<= )(?:token|signature|auth|credentials?): {_PLAIN}(?![\w=+/-]|\.\w))"

_AFTER_A_LABEL = [
    re.compile(rf"({label})(?!{re.escape(REDACTED)})(?:{value})", re.I)
    for label, value in [
        (rf"(?:authori[sz]ation|cookie){_IS}{_OPENS}", f"{_QUOTED}|{_CREDENTIALS}"),
        (r"; ?(?:password|pwd) ?= ?", r"""[^;"'{\n]{1,200}(?=;)"""),
        (r"(?:passw(?:or)?d|pwd)=", r"""[^\s"'{&;,][^\s"'&;]*+"""),
        (rf"{_PROSE}(?:{_NAME}){_IS}{_OPENS}", rf"{_QUOTED}|(?:(?:bearer|basic) +)?{_WORD}"),
        (rf"--[a-z-]{{0,20}}(?:{_NAME}) ", rf"{_QUOTED}|(?!-){_WORD}"),
        (rf"<\w{{0,20}}(?:{_NAME})>", r"[^<\s]{1,4096}(?=</)"),
        (r"[?&](?:key|sig|code|jwt|pass|appid|hmac|ticket)=", _WORD),
        (r"[?&][\w.-]{1,64}=", r"(?=[a-z_-]{0,19}\d)[\w%+=-]{20,}+"),
        (r"\bbearer +", r"(?![a-z]{1,14}(?![\w~+/=-]|\.\w))[\w.~+/=-]{6,}+"),
        (r"(?-i:Bearer )", r"[\w.~+/=-]{8,}+"),
        (r"\bbasic +", r"(?-i:(?=[A-Z]?[a-z]{0,8}[A-Z\d][A-Z\d]?[a-z\d]))[a-z\d+/]{12,}+=*"),
        (r"://", r"[^/\s]+(?=@)|[\w.%+-]{0,64}:(?!\d+[/?])[^\s@]{1,200}(?=@)"),
        (r"(?<![\w.-])[\w.-]{1,64}:", r"[^\s@:]{1,200}(?=@(?:tcp|unix)\()"),
        (r"hooks\.slack\.com/\w{1,12}/|/api/webhooks/|telegram\.org/bot", r"[\w:/-]++"),
    ]
]
_BY_ITS_SHAPE = re.compile(
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,6}-----(?:(?!-----)[\s\S])*+"
    r"|(?<![\w-])eyJ[\w-]{8,}+\.[\w-]++\.[\w.-]*+"
    r"|\b(?:sk-[\w*-]{8,}+|(?:AKIA|ASIA)[A-Z\d]{16}|(?:ya29|SG)\.[\w.-]{20,}+"
    r"|(?:AIza|GOCSPX-|glpat-|github_pat_|xox[a-z]-|xapp-|pypi-AgE)[\w-]{16,}+"
    r"|(?:[sr]k_(?:live|test)_|whsec_|gh[pousr]_|gsk_|hf_|npm_|xai-|pplx-)[A-Za-z\d]{16,}+)"
)


def redact(text: str, secrets: Sequence[str] = ()) -> str:
    """Hide the given secrets, and whatever looks like a key, a token or a password."""
    for secret in secrets:
        text = text.replace(secret, REDACTED)
    text = _BY_ITS_SHAPE.sub(REDACTED, text)
    for pattern in _AFTER_A_LABEL:
        text = pattern.sub(rf"\1{REDACTED}", text)
    return text


def names_a_secret(name: str) -> bool:
    """Whether an attribute, a key or a variable of this name is likely to hold a secret."""
    return _SECRET_NAME.search(name) is not None


def secrets_among(values: Iterable[object]) -> list[str]:
    """Turn the values that something was configured with into `secrets` for `redact`."""
    texts = [value for value in values if isinstance(value, str)]
    # Word by word, since a token is quoted without its "Bearer", and a key line by line.
    pieces = {piece for text in texts for piece in (text, *text.split())} - {"Bearer"}
    kept = {piece for piece in pieces if len(piece) >= _SHORTEST_SECRET}
    escaped = {quote(piece, safe="", errors="replace") for piece in kept}
    return sorted(kept | escaped, key=len, reverse=True)


def secrets_in_url(url: str) -> Iterator[str]:
    """Yield the parts of an address that may be its key."""
    parts = urlsplit(url)
    for piece in (
        parts.password or parts.username or "",
        *(segment for segment in parts.path.split("/") if len(segment) >= _SHORTEST_KEY_IN_A_PATH),
        *(pair.split("=", 1)[-1] for pair in parts.query.split("&")),
    ):
        yield from (piece, unquote(piece))


class HideSecrets(logging.Filter):
    """Rewrites a log record, traceback and all, if it holds a secret."""

    def __init__(self, secrets: Sequence[str] = ()) -> None:
        super().__init__()
        self.values = secrets

    def hide(self, text: str) -> str:
        return redact(text, self.values)

    def filter(self, record: logging.LogRecord) -> bool:
        text = logging.Formatter().format(record)
        if (hidden := self.hide(text)) != text:
            record.msg = record.message = hidden
            record.args = record.exc_info = record.exc_text = record.stack_info = None
        return True

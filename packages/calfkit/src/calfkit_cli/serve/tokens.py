"""The bearer token of the one operator."""

import os
import secrets

from calfkit_cli.output.problems import UsageProblem

VARIABLE = "CALFKIT_SERVER_TOKEN"

_SHORTEST = 16
_FEWEST_KINDS = 6


def new_token() -> str:
    return secrets.token_urlsafe(24)


def given_token() -> str | None:
    """Return the variable's token, if it is set. No error repeats it."""
    if (token := os.environ.get(VARIABLE)) is None:
        return None
    if not (token := token.strip()):
        problem = "is blank"
    elif not (token.isascii() and token.isprintable()) or " " in token:
        problem = "has a space, or a character that is not ASCII"
    elif len(token) < _SHORTEST or len(set(token)) < _FEWEST_KINDS:
        problem = f"is too easy to guess: it needs {_SHORTEST} random characters or more"
    else:
        return token
    raise UsageProblem(
        f"{VARIABLE} {problem}. Make one with `openssl rand -hex 24`, or unset it to be given one."
    )

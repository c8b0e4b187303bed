"""Expected errors, each told in one line with the next step."""

import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from calfkit_cli.output.text import one_line

_LIBRARY_FOLDER = re.compile(
    "(site|dist)-packages|calfkit_(cli|client|core|mcp|mesh|providers|server|turns|worker)"
)


class Problem(Exception):
    """Ends the command."""

    status = 1


class UsageProblem(Problem):
    """The command cannot work as it was typed."""

    status = 2


@contextmanager
def checking_input() -> Iterator[None]:
    """Treat a library's `ValueError` as a complaint about what was typed."""
    try:
        yield
    except ValueError as error:
        raise UsageProblem(_in_shell_terms(error)) from error


@contextmanager
def reported() -> Iterator[None]:
    """Turn an expected error into a line on stderr and an exit status."""
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if (message := explain(error)) is None:
            raise
        print(f"ck: {message}", file=sys.stderr)
        sys.exit(error.status if isinstance(error, Problem) else 1)


def explain(error: Exception) -> str | None:
    """Say what went wrong, unless it is a bug."""
    if isinstance(error, Problem):
        message = str(error)
    else:
        from aiokafka.errors import KafkaError

        from calfkit_core.exceptions import CalfkitError

        if isinstance(error, CalfkitError | KafkaError):
            message = _in_shell_terms(error)
        elif isinstance(error, TimeoutError):
            message = "The broker did not answer. Check that it is up, and what this user may read."
        elif isinstance(error, OSError):
            message = str(error)
        else:
            return None
    return one_line(message)


def _in_shell_terms(error: Exception) -> str:
    """The libraries advise a programmer. These are the same steps for someone at a shell."""
    from calfkit_core.exceptions import Remediable, Remedy

    steps = {
        Remedy.REACH_BROKER: (
            "Start one with `ck dev mesh start`, or give its address in CALFKIT_MESH_URL or with "
            "--host. If it needs TLS or a password, set CALFKIT_CLIENT."
        ),
        Remedy.WRITE_ADDRESS: (
            "Write host:port, with commas between several; TLS and passwords go in CALFKIT_CLIENT."
        ),
        Remedy.CHECK_LOGIN: "Check the username, password and mechanism of CALFKIT_CLIENT.",
        Remedy.TRUST_CERTIFICATE: (
            "Give CALFKIT_CLIENT an ssl_context that trusts its issuer, and use the name on it."
        ),
        Remedy.PROVISION: "Create them with `ck topics provision`, or add --provision to `ck run`.",
        Remedy.GRANT_GROUP: "Grant it Read on the group, or choose another with --group-id.",
        Remedy.RENAME_GROUP: "Another program has a consumer group of this name. Set --group-id.",
    }
    if isinstance(error, Remediable) and error.remedy in steps:
        return f"{error.problem} {steps[error.remedy]}"
    return str(error)


def describe_user_error(error: BaseException) -> str:
    """Name an exception from the user's code, with the last line of theirs that it came through."""
    from calfkit_core.redaction import redact

    if isinstance(error, SyntaxError) and error.filename:
        return f"{error.filename}, line {error.lineno}: {type(error).__name__}: {error.msg}"
    own = [f for f in traceback.extract_tb(error.__traceback__) if _is_users(f.filename)]
    where = f"{own[-1].filename}, line {own[-1].lineno}: " if own else ""
    return f"{where}{type(error).__name__}: {redact(str(error))}"


def _is_users(filename: str) -> bool:
    path = Path(filename)
    in_library = any(map(_LIBRARY_FOLDER.fullmatch, path.parent.parts))
    in_python = path.is_relative_to(Path(traceback.__file__).parent)
    return path.is_absolute() and not (in_library or in_python)

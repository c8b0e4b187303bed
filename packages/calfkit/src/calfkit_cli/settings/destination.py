"""The mesh that a command's flags name."""

import os
import shlex
from dataclasses import dataclass
from pathlib import Path

from calfkit_cli.output.problems import checking_input
from calfkit_cli.settings.environment import load_env


@dataclass(frozen=True)
class Destination:
    """Where a flag was not given, `CALFKIT_CLIENT` and the other variables decide."""

    host: str | None = None
    namespace: str | None = None

    def command(self, *words: str) -> str:
        """Spell a command that can be pasted, and that reaches the same mesh."""
        host = ["--host", self.host] if self.host else []
        namespace = [] if self.namespace is None else ["--namespace", self.namespace]
        return shlex.join(["ck", *words, *host, *namespace])


def set_up(host: str | None, namespace: str | None, env_file: Path | None = None) -> Destination:
    """Give this process the variables of its flags and its `.env`."""
    export_namespace(namespace)
    load_env(env_file)
    return Destination(host, namespace)


def export_namespace(namespace: str | None) -> None:
    """A client that the user's own code makes, as in a tool, must be in the same namespace."""
    if namespace is not None:
        from calfkit_core.formats.namespace import VARIABLE, Namespace

        with checking_input():
            os.environ[VARIABLE] = Namespace.parse(namespace, "--namespace").name or ""

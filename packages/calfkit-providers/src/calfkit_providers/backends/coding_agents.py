"""Backends that run a coding agent as a child process, over the Agent Client Protocol (ACP)."""

import copy
import os
import shlex
import shutil
from collections.abc import AsyncGenerator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Self, TypeAlias

from calfkit_core.events import BackendEvent, BackendRequest, TextRequest
from calfkit_core.exceptions import BackendTransportError
from calfkit_core.optional import require
from calfkit_core.permissions import PermissionPolicy, check_policy

if TYPE_CHECKING:
    from calfkit_providers.acp.session import Session

_Folder: TypeAlias = str | os.PathLike[str]
_Command: TypeAlias = _Folder | Sequence[_Folder]

# The agent runs commands that a model wrote, so it is not handed the worker's own secrets.
_INHERITED = frozenset(
    {"HOME", "LANG", "LOGNAME", "PATH", "SHELL", "TERM", "TMPDIR", "TZ", "USER"}
    | {"ALL_PROXY", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"}
    | {"NODE_EXTRA_CA_CERTS", "SSL_CERT_DIR", "SSL_CERT_FILE"}
)
_INHERITED_PREFIXES = ("LC_", "XDG_")
_ON = ("1", "true", "yes", "on")


class AcpBackend:
    """Any program that speaks ACP on its standard streams, working in the folder `cwd`.

    `permission` decides each tool use that the agent asks about. `env` adds to the few variables
    that it inherits. One backend holds one conversation, from `start()` to `close()`.
    """

    _install: ClassVar[str] = "Install it, or give its full path."
    _variable_prefixes: ClassVar[tuple[str, ...]] = ()
    _cloud_prefixes: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """What it also inherits when one of these variables turns a cloud's sign-in on."""
    _asking_mode: ClassVar[str | None] = None

    def __init__(
        self,
        command: _Command,
        *,
        permission: PermissionPolicy,
        cwd: _Folder = ".",
        env: Mapping[str, str] | None = None,
    ) -> None:
        require("acp", type(self).__name__)
        self._command = _words(command)
        self._permission = check_policy(permission)
        self._cwd = Path(cwd).expanduser().absolute()
        self._env = dict(env or {})
        self._session: Session | None = None

    def fork(self) -> Self:
        """Return an unstarted backend with the same settings and no conversation."""
        return copy.copy(self)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_session": None}

    async def start(self) -> None:
        """Start the program and a new conversation, unless they are running."""
        from calfkit_providers.acp.session import Session

        if self._session is None or self._session.closed:
            if not self._cwd.is_dir():
                raise BackendTransportError(f"cwd={str(self._cwd)!r} is not a folder. Create it.")
            env = self._environment()
            command = [self._find_program(env), *self._command[1:]]
            self._session = Session(command, self._cwd, env, self._permission, self._asking_mode)
        await self._session.open()

    async def close(self) -> None:
        """End the program and every process under it."""
        if self._session is not None:
            await self._session.close()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._command[0]!r}, cwd={str(self._cwd)!r})"

    def prompt(self, text: str) -> AsyncGenerator[BackendEvent, None]:
        """Send the conversation's next prompt."""
        return self.invoke(TextRequest(text))

    def invoke(self, request: BackendRequest) -> AsyncGenerator[BackendEvent, None]:
        """Stream one turn. Cancelling it, or closing it before its end, closes the backend."""
        if not (isinstance(request, TextRequest) and isinstance(request.text, str)):
            raise TypeError(
                "A coding agent keeps its own conversation and tools. Send it TextRequest(text)."
            )
        if self._session is None:
            raise BackendTransportError(f"{self!r} is not started. Use `async with`, or start().")
        return self._session.turn(request.text)

    def _environment(self) -> dict[str, str]:
        prefixes = _INHERITED_PREFIXES + self._variable_prefixes
        for switch, more in self._cloud_prefixes.items():
            if (os.environ | self._env).get(switch, "").strip().lower() in _ON:
                prefixes += more
        inherited = {
            name: value
            for name, value in os.environ.items()
            if name.upper() in _INHERITED or name.startswith(prefixes)
        }
        return inherited | self._env

    def _find_program(self, env: Mapping[str, str]) -> str:
        found = shutil.which(os.path.expanduser(self._command[0]), path=env.get("PATH"))
        if found is None:
            raise BackendTransportError(
                f"There is no program {self._command[0]!r}. {self._install}"
            )
        # Found from here, it would otherwise be looked for again from `cwd`.
        return os.path.abspath(found)


class _Preset(AcpBackend):
    _usual_command: ClassVar[str]

    def __init__(
        self,
        command: _Command | None = None,
        *,
        permission: PermissionPolicy,
        cwd: _Folder = ".",
        env: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(command or self._usual_command, permission=permission, cwd=cwd, env=env)


class CodexBackend(_Preset):
    """OpenAI's Codex, in the mode in which it asks before it writes or uses the network."""

    _usual_command = "codex-acp"
    _install = "Install it with `npm install -g @agentclientprotocol/codex-acp`."
    _variable_prefixes = ("CODEX_", "OPENAI_")
    _asking_mode = "read-only"


class ClaudeCodeBackend(_Preset):
    """Anthropic's Claude Code, in the mode in which it asks before it edits or runs commands."""

    _usual_command = "claude-agent-acp"
    _install = "Install it with `npm install -g @agentclientprotocol/claude-agent-acp` (Node 22)."
    # Its own settings may choose a cloud too, so what names a place is always passed on.
    _variable_prefixes = (
        *("ANTHROPIC_", "CLAUDE_"),
        *("AWS_REGION", "AWS_DEFAULT_REGION", "AWS_PROFILE", "CLOUD_ML_REGION", "VERTEX_REGION_"),
    )
    _cloud_prefixes: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "CLAUDE_CODE_USE_BEDROCK": ("AWS_",),
        "CLAUDE_CODE_USE_VERTEX": ("GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_CLOUD_", "GCLOUD_"),
        "CLAUDE_CODE_USE_FOUNDRY": ("AZURE_CLIENT_", "AZURE_TENANT_ID", "AZURE_FEDERATED_"),
    }
    _asking_mode = "default"


class KiroBackend(_Preset):
    """Kiro CLI, which asks about every tool that its own configuration does not trust."""

    _usual_command = "kiro-cli acp"
    _install = "Install it with `curl -fsSL https://cli.kiro.dev/install | bash`."
    _variable_prefixes = ("KIRO_",)


def _words(command: _Command) -> list[str]:
    if isinstance(command, os.PathLike):
        command = [command]
    words = shlex.split(command) if isinstance(command, str) else [os.fspath(w) for w in command]
    if not words:
        raise ValueError("The command is empty. Name a program, such as ['gemini', '--acp'].")
    return words

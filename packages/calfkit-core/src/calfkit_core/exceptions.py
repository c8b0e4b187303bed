"""The exceptions that a program may catch by name."""

from collections.abc import Iterable, Mapping
from enum import Enum
from itertools import islice
from typing import Any

from calfkit_core.events import Usage
from calfkit_core.faults import MAX_ERROR_TYPE_CHARS, RESERVED_PREFIX, ErrorReport, FaultTypes
from calfkit_core.logs import printable
from calfkit_core.values import json_value


class CalfkitError(Exception):
    """The root of Calfkit's exceptions."""


class NodeFaultError(CalfkitError):
    """A typed fault. Raise it in a node to fail on purpose; catch it at the client.

    `error_type` is a dotted code of your choosing, or a whole `ErrorReport` to pass on.
    `retryable` says that trying again may work. A tool with `retry=` then does so.
    """

    usage: Usage = Usage()
    """At the client, what the run had spent when it failed."""

    def __init__(
        self,
        error_type: str | ErrorReport,
        *,
        message: str = "",
        retryable: bool = False,
        details: dict[str, Any] | None = None,
    ) -> None:
        if not isinstance(error_type, ErrorReport):
            error_type = _checked_report(error_type, message, retryable, details or {})
        self.report: ErrorReport = error_type
        super().__init__(self.report)

    def __str__(self) -> str:
        grouped = self.report.error_type == FaultTypes.FAULT_GROUP
        reports = islice([self.report, *(self.report.causes if grouped else [])], 10)
        return "\n  ".join(map(_summary, reports))


def _checked_report(
    error_type: str, message: str, retryable: bool, details: dict[str, Any]
) -> ErrorReport:
    if not isinstance(error_type, str) or not error_type.strip():
        raise ValueError("A fault needs an error_type, such as 'billing.quota_exceeded'.")
    if len(error_type) > MAX_ERROR_TYPE_CHARS:
        raise ValueError(
            f"An error_type has at most {MAX_ERROR_TYPE_CHARS} characters. Put prose in message=."
        )
    if not isinstance(details, Mapping):
        raise ValueError(f"A fault's details are a dict, not {type(details).__name__}.")
    details = json_value(dict(details), "A fault's details")
    for name in (error_type, *details):
        if name.startswith(RESERVED_PREFIX):
            raise ValueError(f"{name!r} has the reserved prefix {RESERVED_PREFIX!r}. Use your own.")
    return ErrorReport(
        error_type=json_value(error_type), message=message, retryable=retryable, details=details
    )


def _summary(report: ErrorReport) -> str:
    origin = f" in {report.origin_node_id!r}" if report.origin_node_id else ""
    words = [f"{report.error_type}{origin}", report.exception and report.exception.type]
    return printable(": ".join(word for word in [*words, report.message] if word))


def fault(error_type: str, message: str, **details: Any) -> NodeFaultError:
    """Make one of the framework's own faults, ready to raise."""
    return NodeFaultError(ErrorReport(error_type=error_type, message=message, details=details))


class DeserializationError(CalfkitError):
    """The run succeeded, but its output does not fit `output_type`."""


class StateElidedError(CalfkitError):
    """The history was too large to send with the result."""


class ClientTimeoutError(CalfkitError):
    """The client stopped waiting. The run goes on."""

    def __init__(self, correlation_id: str, timeout: float, hint: str = "") -> None:
        super().__init__(correlation_id, timeout, hint)
        self.correlation_id = correlation_id
        self.timeout = timeout

    def __str__(self) -> str:
        advice = self.args[2] or "The run goes on; wait again for its result, or cancel it."
        return f"Run {self.correlation_id!r} gave no result in {self.timeout:g} s. {advice}"


class ClientClosedError(CalfkitError):
    """The client was closed. Runs that it started go on."""

    def __init__(self, correlation_id: str | None = None) -> None:
        super().__init__(correlation_id)
        self.correlation_id = correlation_id

    def __str__(self) -> str:
        if self.correlation_id is None:
            return "The client is closed. Make another with Client.connect()."
        return f"The client closed before run {self.correlation_id!r} ended. The run goes on."


class Remedy(Enum):
    """Next steps that name a Python argument, and that a command line would put another way."""

    REACH_BROKER = (
        "Start one with `ck dev mesh start`, or give its address in CALFKIT_MESH_URL or to "
        "Client.connect(). If it needs TLS or a password, check security=."
    )
    WRITE_ADDRESS = (
        "Write host:port, with commas between several; TLS and passwords go in security=."
    )
    CHECK_LOGIN = "Check the username, password and mechanism in security=."
    TRUST_CERTIFICATE = (
        "Give security= an ssl_context that trusts its issuer, and use the name on it."
    )
    PROVISION = "Create them, or connect with provisioning=ProvisioningConfig(enabled=True)."
    GRANT_GROUP = "Grant it Read on the group, or choose another with Worker(group_id=...)."
    RENAME_GROUP = "Another program has a consumer group of this name. Set Worker(group_id=...)."


class Remediable(CalfkitError):
    """An error that keeps what is wrong apart from what to do about it."""

    def __init__(self, problem: str = "", remedy: Remedy | None = None) -> None:
        super().__init__(problem)
        self.problem = problem
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.problem} {self.remedy.value}" if self.remedy else self.problem


class BrokerAddressError(Remediable, ValueError):
    """What was given as a broker's address is not one."""


class MeshUnavailableError(Remediable, ConnectionError):
    """The broker, or the directory kept on it, cannot be reached."""


class MissingTopicsError(Remediable):
    """Topics that are needed do not exist, or may not be used."""

    def __init__(self, topics: Iterable[str], hint: str = "") -> None:
        self.topics = list(topics)
        self.hint = hint
        problem = f"Missing topics: {', '.join(map(repr, self.topics))}. {hint}"
        super().__init__(problem.rstrip(), None if hint else Remedy.PROVISION)
        self.args = self.topics, hint


class ForbiddenTopicError(MissingTopicsError):
    """The broker's ACLs keep this user from a topic, which may well exist."""


class TopicConfigError(CalfkitError):
    """A topic exists, with settings under which runs could be lost."""


class ApprovalNotPendingError(CalfkitError, LookupError):
    """The approval is unknown, or was settled before this decision."""


class RunNotResumableError(CalfkitError):
    """The run is unknown, has not failed, or is no longer kept. `reason` says which."""

    def __init__(self, correlation_id: str, reason: str) -> None:
        super().__init__(correlation_id, reason)
        self.correlation_id = correlation_id
        self.reason = reason

    def __str__(self) -> str:
        return f"Run {self.correlation_id!r} cannot be resumed. {self.reason}"


class InvalidTokenError(CalfkitError, ValueError):
    """No tool of this mesh gave out the completion token. Nothing was written."""


class LifecycleConfigError(CalfkitError):
    """A hook or resource is declared wrongly, or a worker is used out of order."""


class RegistryConfigError(CalfkitError):
    """A node's seams, `@handler` methods or function are declared wrongly."""


class SeamContractError(CalfkitError):
    """A seam returned something that it may not."""


class BackendTransportError(CalfkitError):
    """A backend's process or connection failed."""

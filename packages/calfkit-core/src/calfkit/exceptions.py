"""The exceptions that a program may catch by name."""

from calfkit_core.exceptions import (
    ApprovalNotPendingError,
    BackendTransportError,
    CalfkitError,
    ClientClosedError,
    ClientTimeoutError,
    DeserializationError,
    InvalidTokenError,
    LifecycleConfigError,
    MeshUnavailableError,
    MissingTopicsError,
    NodeFaultError,
    RegistryConfigError,
    RunNotResumableError,
    SeamContractError,
    StateElidedError,
    TopicConfigError,
)

__all__ = [
    "ApprovalNotPendingError",
    "BackendTransportError",
    "CalfkitError",
    "ClientClosedError",
    "ClientTimeoutError",
    "DeserializationError",
    "InvalidTokenError",
    "LifecycleConfigError",
    "MeshUnavailableError",
    "MissingTopicsError",
    "NodeFaultError",
    "RegistryConfigError",
    "RunNotResumableError",
    "SeamContractError",
    "StateElidedError",
    "TopicConfigError",
]

"""Every exception that Calfkit raises on purpose."""

from calfkit_core.exceptions import (
    ApprovalNotPendingError,
    BackendTransportError,
    CalfkitError,
    ClientClosedError,
    ClientTimeoutError,
    DeserializationError,
    LifecycleConfigError,
    MeshUnavailableError,
    MissingTopicsError,
    NodeFaultError,
    RegistryConfigError,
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
    "LifecycleConfigError",
    "MeshUnavailableError",
    "MissingTopicsError",
    "NodeFaultError",
    "RegistryConfigError",
    "SeamContractError",
    "StateElidedError",
    "TopicConfigError",
]

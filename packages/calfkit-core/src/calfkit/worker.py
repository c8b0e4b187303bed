"""Hosting nodes."""

from typing import TYPE_CHECKING

from calfkit_core.optional import lazy_exports

if TYPE_CHECKING:
    from calfkit_client.broker.transport import KTableReaderTuning
    from calfkit_worker.config import ControlPlaneConfig, FanoutConfig
    from calfkit_worker.health import Health
    from calfkit_worker.lifecycle import LifecycleContext, ResourceSetupContext, ServingContext
    from calfkit_worker.worker import Worker
else:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "calfkit_client.broker.transport": "KTableReaderTuning",
            "calfkit_worker.config": "ControlPlaneConfig FanoutConfig",
            "calfkit_worker.health": "Health",
            "calfkit_worker.lifecycle": "LifecycleContext ResourceSetupContext ServingContext",
            "calfkit_worker.worker": "Worker",
        },
    )

__all__ = [
    "ControlPlaneConfig",
    "FanoutConfig",
    "Health",
    "KTableReaderTuning",
    "LifecycleContext",
    "ResourceSetupContext",
    "ServingContext",
    "Worker",
]

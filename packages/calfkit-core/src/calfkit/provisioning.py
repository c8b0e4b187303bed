"""Creating topics."""

from typing import TYPE_CHECKING

from calfkit_core.optional import lazy_exports

if TYPE_CHECKING:
    from calfkit_client.broker.provisioning import ProvisioningConfig
    from calfkit_client.broker.transport import ProvisionReport
    from calfkit_client.provisioner import (
        StartupTopicEnsurer,
        TopicProvisioner,
        provision_topics,
        topics_for_nodes,
    )
    from calfkit_core.exceptions import MissingTopicsError
else:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "calfkit_client.provisioner": (
                "StartupTopicEnsurer TopicProvisioner provision_topics topics_for_nodes"
            ),
            "calfkit_client.broker.provisioning": "ProvisioningConfig",
            "calfkit_client.broker.transport": "ProvisionReport",
            "calfkit_core.exceptions": "MissingTopicsError",
        },
    )

__all__ = [
    "MissingTopicsError",
    "ProvisionReport",
    "ProvisioningConfig",
    "StartupTopicEnsurer",
    "TopicProvisioner",
    "provision_topics",
    "topics_for_nodes",
]

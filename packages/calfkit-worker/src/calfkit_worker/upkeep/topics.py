"""Makes sure of a worker's topics before it serves."""

from collections.abc import Sequence

from calfkit_client.broker.provisioning import Topics
from calfkit_client.broker.transport import TopicInfo, Transport
from calfkit_core.exceptions import TopicConfigError
from calfkit_core.formats import topics as names
from calfkit_core.logs import get_logger
from calfkit_worker.contract.node import Node
from calfkit_worker.tasks import all_of

logger = get_logger("worker")


async def prepare_topics(
    transport: Transport, topics: Topics, nodes: Sequence[Node], shared: Sequence[str]
) -> None:
    wanted = list(dict.fromkeys([*(t for node in nodes for t in node.topic_names()), *shared]))
    await topics.require(filter(names.is_own, wanted))
    await topics.expect([topic for topic in wanted if not names.is_own(topic)])
    found = await transport.describe(wanted)
    for node in nodes:
        _check_sizes(node.topics, found)
    await all_of([_check_compaction(transport, node.topics.journal) for node in nodes])
    if not transport.waits_for_replicas and any(info.replicas > 1 for info in found.values()):
        logger.warning(
            "The topics are replicated, but the producer waits only for the leader, so a broker "
            "that fails can lose runs. Connect with enable_idempotence=True, or acks='all'."
        )


def _check_sizes(own: names.NodeTopics, found: dict[str, TopicInfo]) -> None:
    sizes = {t: found[t].partitions for t in own.names if t in found}
    small, large = min(sizes, key=sizes.__getitem__), max(sizes, key=sizes.__getitem__)
    if sizes[small] != sizes[large]:
        raise TopicConfigError(
            f"Topic {small!r} has {sizes[small]} partitions, but {large!r} has {sizes[large]}. "
            f"Raise it to {sizes[large]}, then restart."
        )


async def _check_compaction(transport: Transport, journal: str) -> None:
    configs = await transport.configs(journal)
    if configs is None:
        logger.warning("Cannot check that %r is compacted. Grant DescribeConfigs on it.", journal)
    elif (policy := configs.get("cleanup.policy") or "delete") != "compact":
        raise TopicConfigError(
            f"Topic {journal!r} has cleanup.policy={policy}, under which retention would delete "
            "runs that are still open. Set cleanup.policy=compact, then restart."
        )

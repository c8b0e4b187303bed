"""Turns aiokafka's errors into Calfkit's."""

import asyncio
import ssl
from collections.abc import Iterator
from contextlib import contextmanager

from aiokafka import errors
from aiokafka.conn import create_conn

from calfkit_client.broker.kafka.noise import hushed
from calfkit_client.broker.kafka.options import KafkaOptions, connection_settings
from calfkit_client.broker.urls import host_and_port
from calfkit_core.exceptions import (
    CalfkitError,
    ForbiddenTopicError,
    MeshUnavailableError,
    Remedy,
    TopicConfigError,
)

_REFUSALS = (
    errors.InvalidTopicError,
    errors.PolicyViolationError,
    errors.RecordListTooLargeError,
    errors.UnsupportedForMessageFormatError,
)
_TOO_FEW_REPLICAS = "Fewer replicas are in sync than the topic's min.insync.replicas."
# These pass once someone has acted, so nothing is given up for them.
_ADVICE = {
    errors.NotEnoughReplicasError: _TOO_FEW_REPLICAS,
    errors.NotEnoughReplicasAfterAppendError: _TOO_FEW_REPLICAS,
    errors.InvalidTimestampError: "This machine's clock is too far from the broker's.",
    # aiokafka has no name for newer codes, such as that of a record which fails validation.
    errors.UnknownError: "Its own log has the reason.",
    errors.InvalidSessionTimeoutError: (
        "Keep session_timeout_ms between its group.min.session.timeout.ms and "
        "group.max.session.timeout.ms."
    ),
}


@contextmanager
def translated(options: KafkaOptions, topic: str | None = None) -> Iterator[None]:
    try:
        with hushed():
            yield
    except CalfkitError:
        raise
    except errors.MessageSizeTooLargeError as error:
        raise errors.MessageSizeTooLargeError(
            f"A message for {topic!r} is too large. Send less, or raise max_message_bytes (now "
            f"{options.max_message_bytes}) and the topic's max.message.bytes. {error}"
        ) from None
    except errors.TopicAuthorizationFailedError as error:
        hint = "This user may not use it. Grant the access in the broker's ACLs."
        raise ForbiddenTopicError([topic or str(error)], hint) from error
    except errors.InconsistentGroupProtocolError as error:
        problem = f"The broker refused ({error!r})."
        raise MeshUnavailableError(problem, Remedy.RENAME_GROUP) from error
    except _REFUSALS as error:
        raise TopicConfigError(f"The broker refused a record for {topic!r}: {error}") from error
    except (errors.KafkaError, OSError) as error:
        if advice := _ADVICE.get(type(error)):
            raise MeshUnavailableError(f"The broker refused ({error!r}). {advice}") from error
        raise MeshUnavailableError(
            f"The broker at {', '.join(options.servers)} did not answer ({error!r}). "
            "Check that it is running, then try again."
        ) from error


async def explain_failure_to_connect(
    options: KafkaOptions, failure: BaseException
) -> MeshUnavailableError:
    """Connect once more to learn the reason, which aiokafka's bootstrap only logs."""
    if isinstance(failure, errors.ClusterAuthorizationFailedError):
        return MeshUnavailableError(
            "The broker gives an idempotent producer only to a user who may write. Grant Write "
            "on a topic, or connect without enable_idempotence."
        )
    settings = connection_settings(options.admin())
    reason = "it accepted a connection, and then did not answer"
    remedy = Remedy.REACH_BROKER
    try:
        async with asyncio.timeout(2):
            (await create_conn(*host_and_port(options.servers[0]), **settings)).close()
    except (errors.SaslAuthenticationFailed, errors.UnsupportedSaslMechanismError) as error:
        reason = f"authentication failed ({error})"
        remedy = Remedy.CHECK_LOGIN
    except ssl.SSLCertVerificationError as error:
        reason = f"its certificate is not trusted ({error.verify_message})"
        remedy = Remedy.TRUST_CERTIFICATE
    except (errors.KafkaError, OSError) as error:
        reason = str(error) or "no answer"
    return MeshUnavailableError(
        f"Cannot reach a broker at {', '.join(options.servers)}: {reason}.", remedy
    )


def table_behind(topic: str, timeout: float) -> MeshUnavailableError:
    return MeshUnavailableError(
        f"Could not read {topic!r} to its end within {timeout:g} s. Check that the broker is up "
        "and that this user may read the topic."
    )

"""Looks inside a model that wraps others."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic_ai.models import Model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel

from calfkit_core.redaction import secrets_among, secrets_in_url

SDK_RETRIES = 2


def members_of(model: Model) -> Iterator[Model]:
    """Yield each model that may be the one to make a request."""
    if isinstance(model, FallbackModel):
        for member in model.models:
            yield from members_of(member)
    elif isinstance(model, WrapperModel):
        yield from members_of(model.wrapped)
    else:
        yield model


def client_of(model: Model) -> object:
    """Return the SDK's client that a model makes its requests with, if it has one."""
    return getattr(model.provider, "client", None)


def secrets_of(model: Model | str, settings: Mapping[str, Any]) -> list[str]:
    """List what a request is signed with, which some servers quote when they refuse it."""
    sent = _headers_in(settings)
    for member in members_of(model) if isinstance(model, Model) else ():
        client = client_of(member)
        sent += [getattr(client, name, None) for name in ("api_key", "auth_token")]
        sent += _headers_in(member.settings or {})
        sent += secrets_in_url(member.base_url or "")
    return secrets_among(sent)


def _headers_in(settings: Mapping[str, Any]) -> list[object]:
    headers = settings.get("extra_headers")
    return list(headers.values()) if isinstance(headers, Mapping) else []


def without_sdk_retries(model: Model, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings for a caller that retries by itself. A number that the user chose is kept."""
    is_default = all(
        "max_retries" not in (member.settings or {})
        and getattr(client_of(member), "max_retries", None) in (0, SDK_RETRIES)
        for member in members_of(model)
    )
    return {"max_retries": 0, **settings} if is_default else dict(settings)

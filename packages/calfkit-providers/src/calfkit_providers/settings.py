"""Checks on what a user passes to a model client or a model backend."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any, cast

from pydantic_ai.settings import ModelSettings


def checked_settings(given: Mapping[str, Any], known: Collection[str], owner: str) -> ModelSettings:
    """Return `given` under pydantic-ai's names, which may have a provider's prefix."""
    short = {name.removeprefix("openai_").removeprefix("anthropic_"): name for name in known}
    names = short | {name: name for name in known}
    settings: dict[str, Any] = {}
    for name, value in given.items():
        if name not in names:
            guesses = get_close_matches(name.lower(), [*names, "api_key", "base_url"], n=1)
            advice = f"Did you mean {guesses[0]!r}?" if guesses else f"Use: {', '.join(short)}."
            raise TypeError(f"{owner} has no setting {name!r}. {advice}")
        if names[name] in settings:
            raise TypeError(f"{owner} was given {names[name]!r} under two names. Pass one.")
        if value is not None:
            settings[names[name]] = value
    # A string is a sequence too, and some endpoints would stop at each of its letters.
    if isinstance(settings.get("stop_sequences"), str):
        settings["stop_sequences"] = [settings["stop_sequences"]]
    return cast(ModelSettings, settings)


def checked_name(model_name: str) -> str:
    if not isinstance(model_name, str) or not model_name.strip():
        raise ValueError(f"{model_name!r} is not a model name. Pass the provider's name for one.")
    return model_name.strip()

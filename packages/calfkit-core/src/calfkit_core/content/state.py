"""What a run remembers."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from calfkit_core.content.history import History
from calfkit_core.values import json_value


class State(BaseModel):
    """A run's conversation, its extra instructions, and any JSON value of yours."""

    model_config = ConfigDict(validate_assignment=True, defer_build=True)

    message_history: History = Field(default_factory=History)
    temp_instructions: str | None = None
    metadata: Any = None


def copy_state(state: State) -> State:
    """Return a state that can be changed without changing `state`. Messages are not copied."""
    return State(
        message_history=state.message_history,
        temp_instructions=state.temp_instructions and json_value(state.temp_instructions),
        metadata=None if state.metadata is None else json_value(state.metadata, "state.metadata"),
    )

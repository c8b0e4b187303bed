"""What each provider's word for the end of a turn means."""

from enum import Enum


class Stop(Enum):
    """How a turn ended. A value is the `stop_reason` that a `TurnEnd` gives for it."""

    ANSWER = "end_turn"
    CALLS = "tool_use"
    PAUSED = "pause_turn"
    REFUSED = "refusal"
    CUT_OFF = "max_tokens"
    OVERFLOWED = "model_context_window_exceeded"
    FAILED = "error"


# The words of OpenAI's two APIs, Anthropic, ACP and pydantic-ai, and then those that other
# providers' models are known to give through a Chat Completions endpoint.
_WORDS = {
    Stop.PAUSED: "pause_turn compaction",
    Stop.REFUSED: """
        refusal content_filter
        content_filtered guardrail_intervened sensitive
        safety recitation blocklist prohibited_content spii""",
    Stop.CUT_OFF: """
        length max_tokens max_output_tokens max_messages reasoning_deadline_exceeded incomplete
        max_turn_requests""",
    Stop.OVERFLOWED: "model_context_window_exceeded model_length",
    Stop.FAILED: """
        error failed cancelled steered server_timeout schema_enforcement_failed
        abort timeout network_error insufficient_system_resource malformed_function_call""",
}
_STOPS = {word: stop for stop, words in _WORDS.items() for word in words.split()}


def early_stop(reason: object) -> Stop | None:
    """Return what `reason` means, or `None` if the model finished.

    Servers have many words of their own for finishing, such as `eos`, so an unknown one is that.
    """
    return _STOPS.get(str(reason).lower())

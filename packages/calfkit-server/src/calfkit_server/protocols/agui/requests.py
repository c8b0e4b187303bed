"""Reads what an AG-UI client asks for, and refuses what a run could not honour."""

from collections.abc import Sequence
from itertools import takewhile

from ag_ui import core

from calfkit_core.content.parts import FilePart
from calfkit_server.errors import Refusal
from calfkit_server.web.requests import file_part

_NOTHING: tuple[object, ...] = (None, {}, [], "")
_FROM_LOGIN = "An agent's deps come from the login. Send facts for the model as `context`."


def check_supported(asked: core.RunAgentInput) -> None:
    for name, given, reason in (
        ("tools", asked.tools, "An agent calls only the tools that it was deployed with."),
        ("state", asked.state, _FROM_LOGIN),
        ("forwardedProps", asked.forwarded_props, _FROM_LOGIN),
        ("parentRunId", asked.parent_run_id, "A thread cannot branch. Begin another."),
    ):
        if given not in _NOTHING:
            raise Refusal(422, "unsupported", f"Leave `{name}` empty. {reason}")


def check_resume_alone(asked: core.RunAgentInput) -> None:
    """The user's message may rightly be last, if the run asked before it had said anything."""
    earlier, new = split(asked)
    answers = [each for each in earlier if isinstance(each, core.AssistantMessage)]
    calls = {call.id for each in answers[-1:] for call in each.tool_calls or ()}
    if new and calls - {e.tool_call_id for e in earlier if isinstance(e, core.ToolMessage)}:
        message = "Send `resume` with no new message. That can follow when the run has ended."
        raise Refusal(422, "unsupported", message)


def split(asked: core.RunAgentInput) -> tuple[Sequence[core.Message], list[core.UserMessage]]:
    """Give what has been said in the thread, and then what the user has said since."""
    said = [each for each in asked.messages if each.role in ("user", "assistant", "tool")]
    latest = takewhile(lambda each: each.role == "user", reversed(said))
    new = [each for each in latest if isinstance(each, core.UserMessage)][::-1]
    return said[: len(said) - len(new)], new


def prompt_of(messages: list[core.UserMessage]) -> list[str | FilePart]:
    prompt: list[str | FilePart] = []
    for message in messages:
        content = message.content
        prompt += [content] if isinstance(content, str) else map(_piece_of, content)
    return prompt


def instructions_of(asked: core.RunAgentInput) -> str | None:
    """They hold for one turn, which suits a client that sends them with each."""
    kinds = core.SystemMessage, core.DeveloperMessage
    texts = [each.content for each in asked.messages if isinstance(each, kinds)]
    texts += [f"{each.description}:\n{each.value}" for each in asked.context or ()]
    return "\n\n".join(texts) or None


def _piece_of(part: core.ContentPart) -> str | FilePart:
    if isinstance(part, core.TextPart):
        return part.text
    if isinstance(part.source, core.DataSource):
        return file_part(part.source.mime_type, part.source.value)
    message = "Send a file's bytes, in a source of the type `data`. An address is not fetched."
    raise Refusal(422, "unsupported", message)

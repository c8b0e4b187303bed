"""What tools and toolboxes share."""

from typing import Any

from pydantic import ValidationError

from calfkit_core.content.parts import ContentPart, TextPart, explain, invalid_call_part
from calfkit_core.exceptions import fault
from calfkit_core.faults import FaultTypes
from calfkit_core.formats.wire import ToolCallRef
from calfkit_worker.contract.node import Node
from calfkit_worker.nodes.tool.returns import output_of


class ToolHost(Node):
    """A node whose calls name a tool and its arguments."""

    is_leaf = True

    def span(self) -> tuple[str, dict[str, str]]:
        attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": self.name}
        return f"execute_tool {self.name}", attributes

    def parts_of(self, output: Any, *, from_seam: bool) -> list[ContentPart]:
        return super().parts_of(output_of(output), from_seam=from_seam)

    def payload(self, body: Any) -> ToolCallRef:
        if isinstance(body, dict) and not {"name", "args"} <= body.keys():
            body = {"name": self.name, "args": body}  # A custom node may send bare arguments.
        try:
            return ToolCallRef.model_validate(body)
        except ValidationError as error:
            message = f"The body of a call to a tool is its arguments: {explain(error)}"
            raise fault(FaultTypes.DELIVERY_REJECTED, message) from None


def hints_allow_repeat(*, idempotent: bool | None, read_only: bool | None) -> bool:
    """A hint that is absent says nothing, since most tools have none."""
    return idempotent is not False or bool(read_only)


def invalid_arguments(error: ValueError) -> TextPart:
    return invalid_call_part(f"The arguments are not valid: {error}")


def not_as_permitted(difference: str) -> TextPart:
    return invalid_call_part(
        f"The call was not run, since the tool reads it differently: {difference}. Call again, "
        "and write each argument as the tool should get it."
    )

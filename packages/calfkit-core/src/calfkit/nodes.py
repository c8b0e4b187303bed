"""Agents, tools, consumers and custom nodes."""

from typing import TYPE_CHECKING

from calfkit_core.optional import lazy_exports

if TYPE_CHECKING:
    from calfkit_core.parts import retry_text_part
    from calfkit_worker.nodes.agent import Agent, StatelessAgent
    from calfkit_worker.nodes.backend_agent import BackendAgent
    from calfkit_worker.nodes.consumer import ConsumerFn, ConsumerNode, consumer
    from calfkit_worker.nodes.custom import NodeDef, handler
    from calfkit_worker.nodes.node import BaseNodeDef
    from calfkit_worker.nodes.selectors import Handoff, Messaging, Toolbox, Toolboxes, Tools
    from calfkit_worker.nodes.tool import ToolNodeDef, agent_tool
    from calfkit_worker.nodes.tool_errors import (
        AgentSeamContext,
        ToolCall,
        ToolErrorHandler,
        render_fault_for_model,
        surface_to_model,
    )
else:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "calfkit_core.parts": "retry_text_part",
            "calfkit_worker.nodes.agent": "Agent StatelessAgent",
            "calfkit_worker.nodes.backend_agent": "BackendAgent",
            "calfkit_worker.nodes.consumer": "ConsumerFn ConsumerNode consumer",
            "calfkit_worker.nodes.custom": "NodeDef handler",
            "calfkit_worker.nodes.node": "BaseNodeDef",
            "calfkit_worker.nodes.selectors": "Handoff Messaging Toolbox Toolboxes Tools",
            "calfkit_worker.nodes.tool": "ToolNodeDef agent_tool",
            "calfkit_worker.nodes.tool_errors": (
                "AgentSeamContext ToolCall ToolErrorHandler render_fault_for_model surface_to_model"
            ),
        },
    )

__all__ = [
    "Agent",
    "AgentSeamContext",
    "BackendAgent",
    "BaseNodeDef",
    "ConsumerFn",
    "ConsumerNode",
    "Handoff",
    "Messaging",
    "NodeDef",
    "StatelessAgent",
    "ToolCall",
    "ToolErrorHandler",
    "ToolNodeDef",
    "Toolbox",
    "Toolboxes",
    "Tools",
    "agent_tool",
    "consumer",
    "handler",
    "render_fault_for_model",
    "retry_text_part",
    "surface_to_model",
]

"""Agents, tools, consumers and custom nodes."""

from typing import TYPE_CHECKING

from calfkit_core.optional import lazy_exports

if TYPE_CHECKING:
    from calfkit_core.content.parts import retry_text_part
    from calfkit_core.faults import render_fault_for_model
    from calfkit_worker.contract.actions import Sleep
    from calfkit_worker.nodes.agent.agent import Agent, StatelessAgent
    from calfkit_worker.nodes.agent.backend_agent import BackendAgent
    from calfkit_worker.nodes.agent.selectors import Handoff, Messaging, Toolbox, Toolboxes, Tools
    from calfkit_worker.nodes.agent.tool_errors import (
        AgentSeamContext,
        ToolCall,
        ToolErrorHandler,
        surface_to_model,
    )
    from calfkit_worker.nodes.consumer import ConsumerFn, ConsumerNode, consumer
    from calfkit_worker.nodes.custom import NodeDef, handler
    from calfkit_worker.nodes.definition import BaseNodeDef
    from calfkit_worker.nodes.schedule import Schedule
    from calfkit_worker.nodes.tool.tool import ToolNodeDef, agent_tool, agent_tools
else:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "calfkit_core.content.parts": "retry_text_part",
            "calfkit_core.faults": "render_fault_for_model",
            "calfkit_worker.contract.actions": "Sleep",
            "calfkit_worker.nodes.agent.agent": "Agent StatelessAgent",
            "calfkit_worker.nodes.agent.backend_agent": "BackendAgent",
            "calfkit_worker.nodes.consumer": "ConsumerFn ConsumerNode consumer",
            "calfkit_worker.nodes.custom": "NodeDef handler",
            "calfkit_worker.nodes.definition": "BaseNodeDef",
            "calfkit_worker.nodes.agent.selectors": "Handoff Messaging Toolbox Toolboxes Tools",
            "calfkit_worker.nodes.schedule": "Schedule",
            "calfkit_worker.nodes.tool.tool": "ToolNodeDef agent_tool agent_tools",
            "calfkit_worker.nodes.agent.tool_errors": (
                "AgentSeamContext ToolCall ToolErrorHandler surface_to_model"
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
    "Schedule",
    "Sleep",
    "StatelessAgent",
    "ToolCall",
    "ToolErrorHandler",
    "ToolNodeDef",
    "Toolbox",
    "Toolboxes",
    "Tools",
    "agent_tool",
    "agent_tools",
    "consumer",
    "handler",
    "render_fault_for_model",
    "retry_text_part",
    "surface_to_model",
]

"""LLM agents and their tools as durable services over Kafka.

Each name loads on first use, so a client pays nothing for the worker or a provider's SDK.
"""

from typing import TYPE_CHECKING

from calfkit_core.optional import lazy_exports

if TYPE_CHECKING:
    from calfkit_client.broker.provisioning import ProvisioningConfig
    from calfkit_client.broker.transport import KTableReaderTuning
    from calfkit_client.client import Client
    from calfkit_client.control.approvals import PendingApproval
    from calfkit_client.control.directory import AgentInfo, ToolboxInfo, ToolNodeInfo
    from calfkit_client.index.run_info import RunInfo
    from calfkit_client.runs.event_stream import EventStream
    from calfkit_client.runs.gateway import AgentGateway, Conversation, Dispatch
    from calfkit_client.runs.handles import InvocationHandle
    from calfkit_client.runs.results import InvocationResult
    from calfkit_core.budget import Budget, Pricing
    from calfkit_core.content.parts import retry_text_part
    from calfkit_core.events import Allow, Deny
    from calfkit_core.exceptions import (
        ClientClosedError,
        ClientTimeoutError,
        DeserializationError,
        LifecycleConfigError,
        MeshUnavailableError,
        NodeFaultError,
        RunNotResumableError,
    )
    from calfkit_core.faults import ErrorReport, ExceptionInfo, FaultTypes, render_fault_for_model
    from calfkit_core.formats.run_events import (
        AgentMessageEvent,
        HandoffEvent,
        ProgressEvent,
        RunCompleted,
        RunEvent,
        RunFailed,
        ToolCallEvent,
        ToolResultEvent,
    )
    from calfkit_core.limits import DEFAULT_FIREHOSE_BUFFER_SIZE, DEFAULT_MAX_MESSAGE_BYTES
    from calfkit_core.permissions import AllowAll, DenyAll, Interactive, ToolAllowlist
    from calfkit_core.retry import Retry
    from calfkit_core.version import __version__
    from calfkit_providers.model_clients import (
        AnthropicModelClient,
        OpenAIModelClient,
        OpenAIResponsesModelClient,
    )
    from calfkit_worker.config import ControlPlaneConfig, FanoutConfig
    from calfkit_worker.contract.actions import Sleep
    from calfkit_worker.contract.triggers import Start
    from calfkit_worker.health import Health
    from calfkit_worker.lifecycle import LifecycleContext, ResourceSetupContext, ServingContext
    from calfkit_worker.nodes.agent.agent import Agent, StatelessAgent
    from calfkit_worker.nodes.agent.backend_agent import BackendAgent
    from calfkit_worker.nodes.agent.output.gates import GateResult, QualityGate
    from calfkit_worker.nodes.agent.selectors import (
        Handoff,
        MCPToolbox,
        Messaging,
        Toolbox,
        Toolboxes,
        Tools,
    )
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
    from calfkit_worker.nodes.tool.context import ToolContext
    from calfkit_worker.nodes.tool.tool import ToolNodeDef, agent_tool, agent_tools
    from calfkit_worker.worker import Worker
else:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "calfkit_client.control.approvals": "PendingApproval",
            "calfkit_client.client": "Client",
            "calfkit_client.control.directory": "AgentInfo ToolNodeInfo ToolboxInfo",
            "calfkit_client.runs.event_stream": "EventStream",
            "calfkit_client.runs.gateway": "AgentGateway Conversation Dispatch",
            "calfkit_client.runs.handles": "InvocationHandle",
            "calfkit_client.broker.provisioning": "ProvisioningConfig",
            "calfkit_client.index.run_info": "RunInfo",
            "calfkit_client.runs.results": "InvocationResult",
            "calfkit_client.broker.transport": "KTableReaderTuning",
            "calfkit_core.budget": "Budget Pricing",
            "calfkit_core.retry": "Retry",
            "calfkit_core.events": "Allow Deny",
            "calfkit_core.exceptions": (
                "ClientClosedError ClientTimeoutError DeserializationError LifecycleConfigError "
                "MeshUnavailableError NodeFaultError RunNotResumableError"
            ),
            "calfkit_core.faults": "ErrorReport ExceptionInfo FaultTypes render_fault_for_model",
            "calfkit_core.limits": "DEFAULT_FIREHOSE_BUFFER_SIZE DEFAULT_MAX_MESSAGE_BYTES",
            "calfkit_core.content.parts": "retry_text_part",
            "calfkit_core.permissions": "AllowAll DenyAll Interactive ToolAllowlist",
            "calfkit_core.formats.run_events": (
                "AgentMessageEvent HandoffEvent ProgressEvent RunCompleted RunEvent RunFailed "
                "ToolCallEvent ToolResultEvent"
            ),
            "calfkit_core.version": "__version__",
            "calfkit_providers.model_clients": (
                "AnthropicModelClient OpenAIModelClient OpenAIResponsesModelClient"
            ),
            "calfkit_worker.config": "ControlPlaneConfig FanoutConfig",
            "calfkit_worker.health": "Health",
            "calfkit_worker.lifecycle": "LifecycleContext ResourceSetupContext ServingContext",
            "calfkit_worker.contract.actions": "Sleep",
            "calfkit_worker.contract.triggers": "Start",
            "calfkit_worker.nodes.agent.agent": "Agent StatelessAgent",
            "calfkit_worker.nodes.agent.backend_agent": "BackendAgent",
            "calfkit_worker.nodes.consumer": "ConsumerFn ConsumerNode consumer",
            "calfkit_worker.nodes.custom": "NodeDef handler",
            "calfkit_worker.nodes.agent.output.gates": "GateResult QualityGate",
            "calfkit_worker.nodes.definition": "BaseNodeDef",
            "calfkit_worker.nodes.agent.selectors": (
                "Handoff MCPToolbox Messaging Toolbox Toolboxes Tools"
            ),
            "calfkit_worker.nodes.tool.context": "ToolContext",
            "calfkit_worker.nodes.schedule": "Schedule",
            "calfkit_worker.nodes.tool.tool": "ToolNodeDef agent_tool agent_tools",
            "calfkit_worker.nodes.agent.tool_errors": (
                "AgentSeamContext ToolCall ToolErrorHandler surface_to_model"
            ),
            "calfkit_worker.worker": "Worker",
        },
    )

__all__ = [
    "DEFAULT_FIREHOSE_BUFFER_SIZE",
    "DEFAULT_MAX_MESSAGE_BYTES",
    "Agent",
    "AgentGateway",
    "AgentInfo",
    "AgentMessageEvent",
    "AgentSeamContext",
    "Allow",
    "AllowAll",
    "AnthropicModelClient",
    "BackendAgent",
    "BaseNodeDef",
    "Budget",
    "Client",
    "ClientClosedError",
    "ClientTimeoutError",
    "ConsumerFn",
    "ConsumerNode",
    "ControlPlaneConfig",
    "Conversation",
    "Deny",
    "DenyAll",
    "DeserializationError",
    "Dispatch",
    "ErrorReport",
    "EventStream",
    "ExceptionInfo",
    "FanoutConfig",
    "FaultTypes",
    "GateResult",
    "Handoff",
    "HandoffEvent",
    "Health",
    "Interactive",
    "InvocationHandle",
    "InvocationResult",
    "KTableReaderTuning",
    "LifecycleConfigError",
    "LifecycleContext",
    "MCPToolbox",
    "MeshUnavailableError",
    "Messaging",
    "NodeDef",
    "NodeFaultError",
    "OpenAIModelClient",
    "OpenAIResponsesModelClient",
    "PendingApproval",
    "Pricing",
    "ProgressEvent",
    "ProvisioningConfig",
    "QualityGate",
    "ResourceSetupContext",
    "Retry",
    "RunCompleted",
    "RunEvent",
    "RunFailed",
    "RunInfo",
    "RunNotResumableError",
    "Schedule",
    "ServingContext",
    "Sleep",
    "Start",
    "StatelessAgent",
    "ToolAllowlist",
    "ToolCall",
    "ToolCallEvent",
    "ToolContext",
    "ToolErrorHandler",
    "ToolNodeDef",
    "ToolNodeInfo",
    "ToolResultEvent",
    "Toolbox",
    "ToolboxInfo",
    "Toolboxes",
    "Tools",
    "Worker",
    "__version__",
    "agent_tool",
    "agent_tools",
    "consumer",
    "handler",
    "render_fault_for_model",
    "retry_text_part",
    "surface_to_model",
]

"""An agent's card, which clients of 1.0 and of 0.3 can both read."""

from urllib.parse import quote

from a2a import types
from a2a.server.request_handlers.response_helpers import agent_card_to_dict
from starlette.requests import Request
from starlette.responses import JSONResponse

from calfkit_client.control.directory import AgentInfo
from calfkit_core.version import __version__
from calfkit_server.protocols.a2a.parts import OUTPUT_TYPES

_INPUT_TYPES = [*OUTPUT_TYPES, "application/pdf", "image/*", "audio/*", "video/*"]


def card_reply(agent: AgentInfo, request: Request) -> JSONResponse:
    # The root has both a proxy's prefix and the path that this app is mounted at.
    root = request.scope.get("root_path", "").rstrip("/")
    url = str(request.url.replace(path=quote(f"{root}/a2a/{agent.name}"), query=""))
    about = agent.description or f"The agent {agent.name}."
    bearer = types.HTTPAuthSecurityScheme(scheme="Bearer")
    card = types.AgentCard(
        name=agent.name,
        description=about,
        version=__version__,
        supported_interfaces=[
            types.AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version=version)
            for version in ("1.0", "0.3")
        ],
        capabilities=types.AgentCapabilities(streaming=True, push_notifications=False),
        security_schemes={"bearer": types.SecurityScheme(http_auth_security_scheme=bearer)},
        security_requirements=[types.SecurityRequirement(schemes={"bearer": types.StringList()})],
        default_input_modes=_INPUT_TYPES,
        default_output_modes=OUTPUT_TYPES,
        skills=[
            types.AgentSkill(id=agent.name, name=agent.name, description=about, tags=["agent"])
        ],
    )
    return JSONResponse(agent_card_to_dict(card))

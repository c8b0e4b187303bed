"""Reading and erasing a conversation."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from calfkit_server.service.transcripts import ChatMessage
from calfkit_server.service.views import View
from calfkit_server.web.guard import AccessDep
from calfkit_server.web.paths import IdRoute

router = APIRouter(tags=["conversations"], route_class=IdRoute)

_InMesh = Annotated[
    bool, Query(description="For an operator: the id is anyone's, as the mesh knows it.")
]


class Transcript(View):
    messages: list[ChatMessage]


@router.get("/agents/{name}/conversations/{id:path}")
async def get_conversation(
    access: AccessDep, name: str, id: str, in_mesh: _InMesh = False
) -> Transcript:
    """The turns that have ended. An id that has not been used has none."""
    return Transcript(messages=await access.history(name, id, in_mesh=in_mesh))


@router.delete(
    "/agents/{name}/conversations/{id:path}",
    status_code=204,
    responses={202: {"description": "It will be erased once its open turns have ended."}},
)
async def erase_conversation(
    access: AccessDep, name: str, id: str, in_mesh: _InMesh = False
) -> Response:
    return Response(status_code=204 if await access.erase(name, id, in_mesh=in_mesh) else 202)

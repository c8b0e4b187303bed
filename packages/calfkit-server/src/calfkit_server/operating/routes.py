"""All the operating routes."""

from fastapi import APIRouter

from calfkit_server.operating import deadletters, mesh, runs, stats, timeline

router = APIRouter()
for _part in mesh, runs, stats, timeline, deadletters:
    router.include_router(_part.router)

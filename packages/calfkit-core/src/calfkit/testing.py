"""Testing agents with no broker and no key."""

from typing import TYPE_CHECKING

from calfkit_core.optional import lazy_exports

if TYPE_CHECKING:
    from calfkit_worker.testing.mesh import MemoryMesh
    from calfkit_worker.testing.model import ScriptedModel, tool_call
else:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "calfkit_worker.testing.mesh": "MemoryMesh",
            "calfkit_worker.testing.model": "ScriptedModel tool_call",
        },
    )

__all__ = ["MemoryMesh", "ScriptedModel", "tool_call"]

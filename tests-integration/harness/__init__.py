"""What tests share: brokers, worker processes, a scripted model server and a clean environment."""

from harness.names import unique
from harness.waiting import eventually

__all__ = ["eventually", "unique"]

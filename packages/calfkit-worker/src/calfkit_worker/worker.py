"""The process-side host of nodes."""

import asyncio
import signal
import threading
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, Self

from calfkit_client.client import Client, pattern_of
from calfkit_client.connection import Connection
from calfkit_core.exceptions import LifecycleConfigError
from calfkit_core.ids import new_id
from calfkit_core.limits import check_count
from calfkit_core.logs import current_run, get_logger
from calfkit_worker.assembly import Plan, running
from calfkit_worker.collector import seldom_collecting
from calfkit_worker.config import ControlPlaneConfig, FanoutConfig
from calfkit_worker.contract.node import node_of
from calfkit_worker.health import Health, Problems, cause_of, names_of
from calfkit_worker.lifecycle import Lifecycle
from calfkit_worker.nodes.agent.selectors import Toolbox, Toolboxes, Tools
from calfkit_worker.nodes.definition import BaseNodeDef

logger = get_logger("worker")

_host: ContextVar["Worker | None"] = ContextVar("calfkit_worker", default=None)


class Worker(Lifecycle):
    """Serves nodes. Run as many as you like with the same nodes: they share the work.

    Args:
        client: Gives the connection's settings. The worker opens a connection of its own.
        max_workers: How many steps of each node run at once. One run's steps stay in order.
        group_id: The consumer group. Default: one for each node, named after it.
        extra_subscribe_kwargs: aiokafka's consumer options. `auto_offset_reset="earliest"` makes
            a new node read its public topics from their start.
        extra_publish_kwargs: aiokafka's producer options.
        id: Identifies the process in the directory, as `name` does if given.
    """

    def __init__(
        self,
        client: Client,
        nodes: Iterable[BaseNodeDef] | None = None,
        max_workers: int = 1,
        group_id: str | None = None,
        *,
        extra_subscribe_kwargs: Mapping[str, Any] | None = None,
        extra_publish_kwargs: Mapping[str, Any] | None = None,
        id: str | None = None,
        name: str | None = None,
        control_plane: ControlPlaneConfig | None = None,
        fanout: FanoutConfig | None = None,
    ) -> None:
        super().__init__()
        self.id: str = id or new_id()
        self.name: str = name or self.id
        control_plane = control_plane or ControlPlaneConfig()
        consumer = dict(extra_subscribe_kwargs or {})
        start_at = str(consumer.pop("auto_offset_reset", "latest")).strip().lower()
        if start_at not in ("earliest", "latest"):
            raise ValueError(f"auto_offset_reset is 'earliest' or 'latest', not {start_at!r}.")
        model = pattern_of(client)
        settings = replace(
            model.settings,
            directory_tuning=control_plane.reader_tuning,
            stale_after=control_plane.stale_after,
            catchup_timeout=control_plane.catchup_timeout,
        )
        broker = model.broker.fork(producer=extra_publish_kwargs, consumer=consumer)
        connection = elsewhere = Connection(broker, settings)
        if servers := control_plane.bootstrap_servers:
            elsewhere = Connection(model.broker.fork(servers=servers), settings)
        self._plan = Plan(
            name=self.name,
            connection=connection,
            directory_connection=elsewhere,
            control_plane=control_plane,
            fanout=fanout or FanoutConfig(),
            max_workers=check_count("max_workers", max_workers),
            group_id=group_id,
            public_from_start=start_at == "earliest",
        )
        self._nodes: list[BaseNodeDef] = []
        self._task: asyncio.Task[None] | None = None
        self._serving = asyncio.Event()
        self._stopping = asyncio.Event()
        self._problems = Problems()
        self.add_nodes(*nodes or ())

    def add_nodes(self, *nodes: BaseNodeDef) -> None:
        """Add nodes, before the worker starts."""
        if self._task:
            raise LifecycleConfigError("The worker has started. Add nodes before that.")
        for node in nodes:
            if isinstance(node, Tools | Toolboxes | Toolbox):
                raise TypeError(f"{node!r} only names a node. Deploy the node itself.")
            if not isinstance(node, BaseNodeDef):
                raise TypeError(f"{node!r:.80} is not a node. For a function, use @agent_tool.")
            topics = node_of(node).topics
            twin = next((other for other in self._nodes if node_of(other).topics == topics), None)
            if twin is None:
                self._nodes.append(node)
            elif twin is not node:
                raise ValueError(f"Two nodes are named {node.node_id!r}. Rename one.")

    async def start(self) -> None:
        """Return once the nodes are serving and can be discovered. A worker starts only once."""
        if self._task:
            raise LifecycleConfigError("A worker starts only once. Make a new one.")
        # One task opens and closes everything, as resources that hold cancel scopes require.
        self._task = asyncio.create_task(self._serve())
        serving = asyncio.create_task(self.wait_until_serving())
        try:
            await asyncio.wait([self._task, serving], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            await self.stop()
            raise
        finally:
            serving.cancel()
        if self._task.done() and not self._task.cancelled():
            self._task.result()

    async def wait_until_serving(self) -> None:
        """Return once a `start()` or `run()` in another task has succeeded."""
        await self._serving.wait()

    def health(self) -> Health:
        """Say how the worker is doing. This does no I/O, so ask as often as you like."""
        its = f"The worker of {names_of(map(node_of, self._nodes))}"
        if self._task and self._task.done():
            error = None if self._task.cancelled() else self._task.exception()
            ending = f"has failed. {cause_of(error)}" if error else "has stopped."
            return Health(live=False, ready=False, problems=[f"{its} {ending}"])
        found = self._problems.health()
        if self._serving.is_set() and not self._stopping.is_set():
            return found
        phase = (
            "stopping" if self._stopping.is_set() else "starting" if self._task else "not started"
        )
        return Health(found.live, ready=False, problems=[*found.problems, f"{its} is {phase}."])

    async def stop(self) -> None:
        """Let running steps finish, for up to 25 s, and close. Other replicas take what is left.

        Even with the broker down this returns within 35 s, plus the time that your hooks take.
        """
        if self._task:
            self._ask_to_stop()
            # The stop waits for this worker's own steps and hooks, so they cannot wait for it.
            in_step = _host.get() is self and current_run.get() is not None
            if not in_step and asyncio.current_task() is not self._task:
                await asyncio.wait([self._task])

    async def run(self) -> None:
        """Serve until `stop()`, SIGINT or SIGTERM. A second signal skips the wait for steps."""
        loop = asyncio.get_running_loop()
        with ExitStack() as handlers:
            on_main_thread = threading.current_thread() is threading.main_thread()
            for number in (signal.SIGINT, signal.SIGTERM) if on_main_thread else ():
                handlers.callback(signal.signal, number, signal.getsignal(number))
                handlers.callback(loop.remove_signal_handler, number)
                loop.add_signal_handler(number, self._on_signal)
            await self.start()
            try:
                with seldom_collecting():
                    await asyncio.wait([self._task] if self._task else [])
            finally:
                await self.stop()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.stop()

    async def _serve(self) -> None:
        _host.set(self)
        current_run.set(None)  # A step of another worker may have started this one.
        async with running(self._plan, self, self._nodes, self._problems):
            logger.info("Serving %s.", ", ".join(node.node_id for node in self._nodes))
            self._serving.set()
            await self._stopping.wait()

    def _ask_to_stop(self) -> None:
        starting = not (self._serving.is_set() or self._stopping.is_set())
        if self._task and starting and asyncio.current_task() is not self._task:
            self._task.cancel()
        self._stopping.set()

    def _on_signal(self) -> None:
        if self._task and self._stopping.is_set():
            self._task.cancel()
        self._ask_to_stop()

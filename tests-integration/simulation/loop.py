"""An event loop with virtual time, on which a process can be killed or paused at any await."""

import asyncio
import heapq
from collections import deque
from contextvars import Context, ContextVar, copy_context
from itertools import count

current_process = ContextVar("current_process", default=None)


class Process:
    """The callbacks that descend from one task. Those of a dead process are never run."""

    def __init__(self, name):
        self.name = name
        self.dead = False
        self.paused = False
        self.fuse = 0
        """How many more callbacks it runs before `on_fuse`."""
        self.on_fuse = None

    def spawn(self, work):
        context = Context()
        context.run(current_process.set, self)
        return asyncio.get_running_loop().create_task(work, context=context)


class Callback:
    __slots__ = ("args", "context", "function")

    def __init__(self, function, args, context):
        self.function, self.args = function, args
        self.context = copy_context() if context is None else context

    def cancel(self):
        self.function, self.args, self.context = None, None, Context()


class VirtualLoop(asyncio.AbstractEventLoop):
    """Time moves only when nothing is ready. There are no threads, sockets or signals."""

    def __init__(self, on_error):
        self.tasks = {}
        """Holds every unfinished task: collecting a dead one would run its `finally` blocks."""
        self._on_error = on_error
        self._now = 0.0
        self._ready = deque()
        self._timers = []
        self._serial = count()
        self._held = []

    def run(self, work):
        """Run `work` to its end, and then unwind whatever is left of every process."""
        asyncio._set_running_loop(self)
        try:
            main = self.create_task(work, context=Context())
            self._run_until(main.done, alive_only=True)
            return main.result()
        finally:
            self._on_error = lambda context: None
            self._ready += self._held
            while self.tasks:
                for task in list(self.tasks):
                    task.cancel()
                self._run_until(lambda: not self._ready, alive_only=False)
            asyncio._set_running_loop(None)

    def wake(self, process):
        process.paused = False
        waiting = [each for each in self._held if each.context.get(current_process) is process]
        self._held = [each for each in self._held if each not in waiting]
        self._ready += waiting

    def _run_until(self, is_done, *, alive_only):
        ready, timers = self._ready, self._timers
        while not is_done():
            if not ready:
                when, _, callback = heapq.heappop(timers)
                self._now = max(self._now, when)
            else:
                callback = ready.popleft()
            if callback.function is None:
                continue
            if alive_only and (process := callback.context.get(current_process)):
                if process.fuse:
                    process.fuse -= 1
                    if not process.fuse:
                        process.on_fuse()
                if process.dead or process.paused:
                    self._held.append(callback)
                    continue
            try:
                callback.context.run(callback.function, *callback.args)
            except Exception as error:
                self._on_error({"message": "A callback raised", "exception": error})

    def time(self):
        return self._now

    def call_soon(self, function, *args, context=None):
        self._ready.append(callback := Callback(function, args, context))
        return callback

    call_soon_threadsafe = call_soon

    def call_at(self, when, function, *args, context=None):
        callback = Callback(function, args, context)
        heapq.heappush(self._timers, (when, next(self._serial), callback))
        return callback

    def call_later(self, delay, function, *args, context=None):
        return self.call_at(self._now + delay, function, *args, context=context)

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, work, **options):
        task = asyncio.Task(work, loop=self, **options)
        self.tasks[task] = None
        task.add_done_callback(self.tasks.pop, context=Context())
        return task

    def call_exception_handler(self, context):
        self._on_error(context)

    def get_debug(self):
        return False

    def is_running(self):
        return True

    def is_closed(self):
        return False

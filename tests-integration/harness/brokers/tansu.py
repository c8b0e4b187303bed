"""The bundled Tansu, with the same controls as a Kafka broker."""

import asyncio
import os
import signal
import time

import psutil

from calfkit_cli.dev.broker import start_broker
from harness.names import free_port


class TansuBroker:
    """Its records are in memory, so it comes back from a restart with no topics."""

    name = "tansu"

    def __init__(self, folder):
        self._port = free_port()
        self._log = folder / "tansu.log"
        self.address = f"127.0.0.1:{self._port}"

    @property
    def pid(self):
        return self._running.process.pid

    async def start(self):
        await asyncio.to_thread(self.__enter__)

    async def stop(self):
        await asyncio.to_thread(self._running.stop)

    async def restart(self):
        self.kill()
        await self.start()

    def kill(self):
        self._running.process.stop(grace=0)
        self._running.stop()

    def pause(self):
        os.kill(self.pid, signal.SIGSTOP)
        # Its threads may still answer a request before the signal reaches them.
        while psutil.Process(self.pid).status() != psutil.STATUS_STOPPED:
            time.sleep(0.01)
        time.sleep(0.05)

    def resume(self):
        os.kill(self.pid, signal.SIGCONT)

    def __enter__(self):
        self._running = start_broker(self._port, log=self._log)
        return self

    def __exit__(self, *exc_info):
        self.kill()

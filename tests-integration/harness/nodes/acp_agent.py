"""A scripted coding agent on the ACP SDK. `acp_command(*turns)` gives the command that runs it.

A turn is a list of steps, and the last turn repeats. A step is a string to say, or a list of a
`step_*` method's name and its arguments. Text may hold `{prompt}`, `{heard}` (every prompt so
far), `{cwd}`, `{mode}`, `{answer}` (to the last question) and `{env[NAME]}`.
"""

import asyncio
import json
import os
import signal
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import acp
import psutil
from acp import schema

OPTION_KINDS = ("allow_always", "allow_once", "reject_always", "reject_once")


def acp_command(*turns, at_start=()):
    return [sys.executable, "-P", __file__, json.dumps(turns), json.dumps(at_start)]


def has_ended(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class ScriptedAgent:
    def __init__(self, turns, at_start):
        self.turns, self.at_start = turns, at_start
        self.heard = []
        self.facts = {"mode": "unasking", "env": defaultdict(str, os.environ)}
        self.response = {}

    def on_connect(self, client):
        self.client = client

    async def initialize(self, protocol_version, **_):
        return schema.InitializeResponse(protocol_version=protocol_version)

    async def new_session(self, cwd, **_):
        self.facts["cwd"] = cwd
        await self.play(self.at_start)
        return schema.NewSessionResponse(session_id="only")

    async def set_session_mode(self, mode_id, **_):
        self.facts["mode"] = mode_id
        return schema.SetSessionModeResponse()

    async def prompt(self, prompt, **_):
        steps = self.turns[min(len(self.heard), len(self.turns) - 1)]
        self.heard.append("\n".join(block.text for block in prompt))
        self.facts |= {"prompt": self.heard[-1], "heard": " | ".join(self.heard)}
        self.response = {"stopReason": "end_turn"}
        await self.play(steps)
        return schema.PromptResponse.model_validate(self.response)

    async def cancel(self, **_):
        if self.facts.get("interruptible"):
            self.response["stopReason"] = "cancelled"

    async def play(self, steps):
        for step in steps:
            name, *args = ["say", step] if isinstance(step, str) else step
            await getattr(self, f"step_{name}")(*args)

    async def step_update(self, kind, fields):
        notification = {"sessionId": "only", "update": {"sessionUpdate": kind, **fields}}
        update = schema.SessionNotification.model_validate(notification).update
        await self.client.session_update("only", update)

    async def step_say(self, text, repeat=1):
        content = {"type": "text", "text": text.format_map(self.facts) * repeat}
        await self.step_update("agent_message_chunk", {"content": content})

    async def step_ask(self, call, kinds=OPTION_KINDS, meta=None):
        """Each option's id is its kind."""
        options = [schema.PermissionOption(option_id=k, name=k, kind=k) for k in kinds]
        response = await self.client.request_permission(
            "only", schema.ToolCallUpdate.model_validate(call), options, **(meta or {})
        )
        self.facts["answer"] = getattr(response.outcome, "option_id", "cancelled")

    async def step_write(self, path):
        """Ask, and write the file if allowed."""
        call = {"toolCallId": f"write-{path}", "title": f"Write {path}", "kind": "edit"}
        await self.step_update("tool_call", {**call, "rawInput": {"path": path}})
        await self.step_ask({"toolCallId": call["toolCallId"]})
        if allowed := self.facts["answer"].startswith("allow"):
            await asyncio.to_thread(Path(path).write_text, "written")
        status = "completed" if allowed else "failed"
        content = [{"type": "content", "content": {"type": "text", "text": status}}]
        await self.step_update("tool_call_update", {**call, "status": status, "content": content})

    async def step_interruptible(self):
        """From now on a cancelled turn ends as cancelled, once its steps are done."""
        self.facts["interruptible"] = True

    async def step_together(self, *steps):
        await asyncio.gather(*(self.play([step]) for step in steps))

    async def step_respond(self, fields):
        self.response |= fields

    async def step_refuse(self, code, message):
        raise acp.RequestError(code, message.format_map(self.facts))

    async def step_stderr(self, text, repeat=1):
        print(text.format_map(self.facts) * repeat, file=sys.stderr, flush=True)

    async def step_spawn(self, own_session=True):
        """Start a child that shares our pipes, make both deaf to SIGTERM, and say both pids."""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        child = await asyncio.to_thread(
            subprocess.Popen, ["sleep", "120"], start_new_session=own_session
        )
        await self.step_say(f"{os.getpid()} {child.pid}")

    async def step_hang(self):
        await asyncio.Event().wait()

    async def step_exit(self, status):
        os._exit(status)


if __name__ == "__main__":
    asyncio.run(acp.run_agent(ScriptedAgent(*map(json.loads, sys.argv[1:]))))

"""The tutorial's own files, with no key, give the output that it shows."""

import re
import sys
from pathlib import Path

from harness.ck import Shell
from harness.tansu import TansuBroker

PAGE = (Path(__file__).parents[2] / "docs/tutorial.md").read_text()


async def test_tutorial_needs_no_key(tmp_path, processes):
    with TansuBroker(tmp_path) as broker:
        shell = Shell(tmp_path, broker.address)
        for name, source in re.findall(r"```python\n# (\S+)\n(.*?)```", PAGE, re.DOTALL):
            shell.write(name, source)
        worker = shell.spawn(processes, "run", "desk.py:nodes", "refunds.py:nodes")
        await worker.wait_for("Serving")

        chats = re.findall(r"^you> (.*)\n((?:[^`].*\n)+)", PAGE, re.MULTILINE)
        assert len(chats) == 2
        done = shell.run("chat", "support", stdin="\n".join(typed for typed, _ in chats))
        assert done.stdout == "".join(shown for _, shown in chats)

        answers = shell.run("ask.py", program=[sys.executable]).stdout
        assert f"python ask.py\n```\n\n```text\n{answers}```" in PAGE

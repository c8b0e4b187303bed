"""The packages of package.json, installed once for each state of its lock."""

import fcntl
import subprocess
from pathlib import Path

from harness.isolation import AMBIENT, CACHE
from harness.programs import require

ROOT = Path(__file__).parents[3]


def node_modules():
    """Give the folder, which lies where any script in the checkout can import from it."""
    npm = require("npm", "What runs on Node", "Install Node.js 20 or later.")
    folder, wanted = ROOT / "node_modules", (ROOT / "package-lock.json").read_bytes()
    installed = folder / ".installed-lock"
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "npm.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not installed.exists() or installed.read_bytes() != wanted:
            command = [npm, "ci", "--prefer-offline", "--loglevel=error"]
            subprocess.run(command, cwd=ROOT, env=AMBIENT, check=True)
            installed.write_bytes(wanted)
    return folder


if __name__ == "__main__":
    node_modules()

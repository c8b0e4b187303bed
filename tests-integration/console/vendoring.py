"""Copies the console's libraries, unchanged, from the npm packages that package.json pins."""

import json
import shutil

from harness.web.npm import ROOT, node_modules

VENDOR = ROOT / "packages/calfkit-server/src/calfkit_server/console/static/vendor"
LIBRARIES = {
    "htm": ("htm", ["dist/htm.mjs"]),
    "inter": ("@fontsource-variable/inter", ["files/inter-latin-wght-normal.woff2"]),
    "marked": ("marked", ["lib/marked.esm.js"]),
    "preact": ("preact", ["dist/preact.mjs", "hooks/dist/hooks.mjs"]),
}


def wanted_files():
    """Give the bytes of each file, by its path."""
    files = {}
    for folder, (package, names) in LIBRARIES.items():
        source = node_modules() / package
        version = json.loads((source / "package.json").read_bytes())["version"]
        files[VENDOR / folder / "VERSION"] = f"{package} {version}\n".encode()
        for path in (source / name for name in [*names, "LICENSE"]):
            files[VENDOR / folder / path.name] = path.read_bytes()
    return files


if __name__ == "__main__":
    wanted = wanted_files()
    shutil.rmtree(VENDOR)
    for path, content in wanted.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)

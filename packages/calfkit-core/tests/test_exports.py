"""The public names. After a deliberate change, write this program's output to public_api.txt."""

import ast
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import calfkit


def public(names):
    return {name for name in names if not name.startswith("_")}


def public_modules():
    below = [found.name for found in pkgutil.walk_packages(calfkit.__path__, "calfkit.")]
    return [importlib.import_module(name) for name in ["calfkit", *sorted(below)]]


def members_of(kind):
    """What Calfkit's own classes define, declare or set on `self`, and users can reach."""
    names = set()
    for parent in kind.__mro__:
        if parent.__module__.startswith("calfkit"):
            names |= {*vars(parent), *inspect.get_annotations(parent)}
            names |= {*re.findall(r"\bself\.(\w+)(?::[^=\n]+)? = ", source_of(parent))}
    return public(names) - {"model_config"}


def source_of(kind):
    functions = [member for member in vars(kind).values() if inspect.isfunction(member)]
    written = [f for f in functions if f.__code__.co_filename == inspect.getfile(kind)]
    return "".join(map(inspect.getsource, written))


def listing():
    """Each module's names. The first time that a class appears, its members follow it."""
    seen = []
    for module in public_modules():
        for name in sorted(module.__all__):
            value, members = getattr(module, name), ()
            if inspect.isclass(value) and value not in seen:
                seen.append(value)
                members = sorted(members_of(value))
            yield " ".join([f"{module.__name__}.{name}", *members])


def test_the_public_names_are_exactly_those_listed():
    pinned = Path(__file__).with_name("public_api.txt").read_text().splitlines()
    assert list(listing()) == pinned

    one_object = {}
    for module in public_modules():
        exported = set(module.__all__)
        assert public(dir(module)) == public(exported), module.__name__

        # What a type checker sees is written apart from what is loaded on first use.
        tree = ast.parse(inspect.getsource(module))
        imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
        typed = {alias.name: node.module for node in imports for alias in node.names}
        for name in exported:
            value = getattr(module, name)
            assert getattr(importlib.import_module(typed[name]), name) is value
            if (module.__name__, name) != ("calfkit.events", "ToolCall"):
                assert one_object.setdefault(name, value) is value


if __name__ == "__main__":
    print(*listing(), sep="\n")

"""Finds the objects that `module:attr` and `path.py:attr` name."""

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from calfkit_cli.output.problems import UsageProblem, describe_user_error

if TYPE_CHECKING:
    from calfkit_worker.nodes.definition import BaseNodeDef


def load_nodes(targets: Sequence[str], app_dir: Path) -> "list[BaseNodeDef]":
    """Return the nodes that the targets name, each once."""
    from calfkit_worker.nodes.definition import BaseNodeDef

    nodes: dict[BaseNodeDef, None] = {}
    for target in targets:
        found = load(target, app_dir, BaseNodeDef)
        listed = list(found) if isinstance(found, list | tuple) else [found]
        if not listed:
            raise UsageProblem(f"{target} is an empty list. Put a node in it.")
        for item in listed:
            if not isinstance(item, BaseNodeDef):
                raise UsageProblem(
                    f"{target} {'is' if item is found else 'holds'} a {type(item).__name__}, not "
                    "a node. Name an agent, an @agent_tool, a @consumer or a list of them."
                )
            nodes[item] = None
    return list(nodes)


def load(target: str, app_dir: Path, wanted: type) -> object:
    """Return what the target names. A hint suggests the module's objects of the `wanted` type."""
    source, attribute = split(target)
    if not source or (source.startswith(".") and not is_path(source)):
        raise UsageProblem(f"{target!r} is not a target. Write module:attr, or path.py:attr.")
    module = _import(source, app_dir.resolve())
    try:
        return reduce(getattr, attribute.split("."), module)
    except AttributeError:
        problem = f"has no {attribute!r}" if attribute else "needs a colon and a name after it"
        offers = [f"{source}:{n}" for n, value in vars(module).items() if _holds(value, wanted)]
        advice = f"Try {', '.join(offers)}." if offers else "Name something that it defines."
        raise UsageProblem(f"{source} {problem}. {advice}") from None


def split(target: str) -> tuple[str, str]:
    source, colon, attribute = target.rpartition(":")
    return (source.strip(), attribute.strip()) if colon else (target.strip(), "")


def is_path(source: str) -> bool:
    return source.endswith(".py") or "/" in source


def file_of(source: str, app_dir: Path) -> Path:
    return (app_dir / Path(source.removesuffix(".py") + ".py").expanduser()).resolve()


def _holds(value: object, wanted: type) -> bool:
    items = value if isinstance(value, list | tuple) and value else [value]
    return all(isinstance(item, wanted) for item in items)


def _import(source: str, app_dir: Path) -> ModuleType:
    if not app_dir.is_dir():
        raise UsageProblem(f"There is no folder {app_dir}. Check --app-dir.")
    if is_path(source) and not file_of(source, app_dir).is_file():
        raise UsageProblem(f"There is no file {file_of(source, app_dir)}. Check the path.")
    _search_first(app_dir)
    try:
        if is_path(source):
            return _import_file(file_of(source, app_dir), app_dir)
        return importlib.import_module(source)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
            raise UsageProblem(
                f"There is no module {source!r} in {app_dir}. Check its name, or give its folder "
                "with --app-dir."
            ) from None
        raise UsageProblem(f"Cannot import {source}. {describe_user_error(error)}") from error


def _import_file(path: Path, app_dir: Path) -> ModuleType:
    """Import it under the name that its neighbours would use, so that it runs only once."""
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    if root != app_dir:
        _search_first(root)
    parts = path.relative_to(root).with_suffix("").parts
    if "." not in path.stem:
        module = importlib.import_module(".".join(parts))
        if Path(getattr(module, "__file__", None) or "").resolve() == path:
            return module
    # Its name is another module's, or is one that `import` cannot spell.
    name = f"_target_{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _search_first(folder: Path) -> None:
    if sys.path[:1] != [str(folder)]:
        sys.path.insert(0, str(folder))

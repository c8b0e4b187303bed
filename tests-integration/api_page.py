"""Writes docs/api.md from the signatures and docstrings in the source."""

import ast
import copy
import re
import textwrap
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "api.md"
WIDTH = 100

HEAD = """\
# API reference

Every public name. Whatever is not here is private, and so is every `calfkit_*` module. This page is
written from the docstrings by `python tests-integration/api_page.py`.
"""

# A title, its guides, and the modules (or single names) that it covers.
SECTIONS = [
    (
        "Calling agents",
        "client run-control",
        "client gateway starts handles results event_stream DEFAULT_FIREHOSE_BUFFER_SIZE "
        "DEFAULT_MAX_MESSAGE_BYTES __version__",
    ),
    ("Listing and resuming runs", "runs", "catalog run_info"),
    ("A run's events", "streaming", "run_events"),
    ("Agents", "agents budgets triggers", "agent triggers budget gates"),
    ("Tools and peers", "tools peers", "tool ToolContext selectors directory"),
    ("MCP", "mcp", "toolbox parameters"),
    ("Nodes", "nodes", "definition custom actions consumer"),
    ("Seams", "seams", "context tool_errors retry_text_part"),
    ("State and messages", "nodes formats", "state history parts wire ToolBinding"),
    ("Faults and exceptions", "faults", "faults exceptions"),
    ("Retries", "retries", "retry"),
    ("Time", "time", "Sleep schedule"),
    ("Permissions", "approvals", "permissions Allow Deny approvals"),
    ("Workers", "workers", "worker health lifecycle config KTableReaderTuning"),
    ("Provisioning", "topics", "provisioning provisioner ProvisionReport"),
    ("Model clients", "models", "model_clients"),
    ("Backends", "backends", "backend_agent models coding_agents"),
    ("Backend events", "backends", "events"),
    ("Serving over HTTP", "server", "app callers"),
    ("Testing", "testing", "mesh model"),
]
# Types that a user is handed, or whose shape a user supplies, but has no need to import.
UNEXPORTED = {
    "calfkit_client.control.approvals": "Approvals",
    "calfkit_client.control.directory": "Mesh",
    "calfkit_client.runs.catalog": "Runs",
    "calfkit_client.runs.gateway": "Starter",
    "calfkit_client.runs.starts": "RunOptions",
    "calfkit_core.events": "Backend StatefulBackend",
    "calfkit_core.permissions": "PermissionPolicy",
    "calfkit_worker.lifecycle": "Lifecycle",
    "calfkit_worker.contract.context": "SeamContext",
    "calfkit_worker.contract.triggers": "TriggerRecord",
    "calfkit_worker.testing.model": "ScriptedRequest",
}
MADE_BY_CALFKIT = {
    *("AgentGateway", "Approvals", "BaseNodeDef", "Client", "EventStream", "InvocationHandle"),
    *("Conversation", "Starter", "InvocationResult", "Lifecycle", "Mesh", "Runs"),
}
SHOWN_DUNDERS = {"__init__", "__call__", "__aenter__", "__aiter__", "__add__"}
FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef


@cache
def tree_of(module):
    path = module.replace(".", "/")
    found = [*ROOT.glob(f"packages/*/src/{path}.py"), *ROOT.glob(f"packages/*/src/{path}/__*.py")]
    return ast.parse(found[0].read_text() if found else "")


def name_of(node):
    match node:
        case ast.Assign(targets=[target]) | ast.AnnAssign(target=target):
            return name_of(target)
        case ast.Name(id=name) | ast.Attribute(value=ast.Name(id="self"), attr=name):
            return name
    return getattr(node, "name", None)


def find(module, name):
    """Follow imports to the module and statement that define a name, if Calfkit does."""
    for node in reversed(tree_of(module).body):
        if name_of(node) == name:
            return module, node
    for node in ast.walk(tree_of(module)):
        if isinstance(node, ast.ImportFrom) and name in (alias.name for alias in node.names):
            return find(node.module, name)
    return None


def entries():
    """Map each definition on the page to the modules that export it."""
    facade = ROOT / "packages" / "calfkit-core" / "src"
    parts = (
        path.relative_to(facade).with_suffix("").parts for path in facade.glob("calfkit/**/*.py")
    )
    found = {}
    for module in sorted(".".join(words).removesuffix(".__init__") for words in parts):
        for name in ast.literal_eval(find(module, "__all__")[1].value):
            found.setdefault(find(module, name), []).append(module)
    for module, names in UNEXPORTED.items():
        found |= {find(module, name): [] for name in names.split()}
    return found


def doc_of(node, body):
    if isinstance(node, ast.ClassDef | FUNCTIONS):
        return ast.get_docstring(node) or ""
    match body[body.index(node) + 1 :] if node in body else None:
        case [ast.Expr(value=ast.Constant(value=str(text))), *_]:
            return text
    return ""


def prose(doc, first="", indent=""):
    """Reflow a docstring, with its `Args:` as a list."""
    text, _, args = doc.partition("\nArgs:\n")
    fill = textwrap.TextWrapper(WIDTH, break_on_hyphens=False, break_long_words=False)
    blocks = []
    for paragraph in text.strip().split("\n\n"):
        fill.initial_indent, fill.subsequent_indent = indent if blocks else first, indent
        blocks.append(fill.fill(paragraph))
    fill.initial_indent, fill.subsequent_indent = f"{indent}- ", f"{indent}  "
    described = re.findall(r"^ {4}(\S+): (.*(?:\n {8}.*)*)", args, re.MULTILINE)
    items = [fill.fill(f"`{name}`: {' '.join(what.split())}") for name, what in described]
    return "\n\n".join(filter(None, [*blocks, "\n".join(items)]))


def default_of(module, value):
    """Write a default as its value, rather than as the constant or `field()` that holds it."""
    match value:
        case ast.Call(func=ast.Name(id="field" | "Field"), keywords=keywords):
            given = {keyword.arg: ast.unparse(keyword.value) for keyword in keywords}
            made = given.get("default_factory")
            return given.get(
                "default", made and {"list": "[]", "dict": "{}"}.get(made, f"{made}()")
            )
        case ast.Name(id=name) if name.isupper():
            return ast.unparse(find(module, name)[1].value)
    return value and ast.unparse(value).removeprefix("limits.")


def signature(module, node, indent=""):
    arguments = copy.deepcopy(node.args)
    pieces, positional = [], [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults

    def add(argument, default=None, stars=""):
        text = stars + ast.unparse(argument)
        pieces.append(f"{text} = {default_of(module, default)}" if default else text)

    for argument, default in zip(positional, defaults, strict=True):
        if argument.arg not in ("self", "cls"):
            add(argument, default)
        if argument in arguments.posonlyargs[-1:]:
            pieces.append("/")
    if arguments.vararg:
        add(arguments.vararg, stars="*")
    elif arguments.kwonlyargs:
        pieces.append("*")
    for argument, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        add(argument, default)
    if arguments.kwarg:
        add(arguments.kwarg, stars="**")
    keyword = "async def" if isinstance(node, ast.AsyncFunctionDef) else "def"
    start = f"{indent}{keyword} {node.name}("
    end = ")" if node.name == "__init__" else f") -> {ast.unparse(node.returns)}"
    if len(line := start + ", ".join(pieces) + end) <= WIDTH:
        return line
    return "\n".join([start, *(f"{indent}    {piece}," for piece in pieces), indent + end])


def decorators_of(node):
    return " ".join(map(ast.unparse, node.decorator_list))


def stub(module, node, body, indent=""):
    """Write a statement as a stub file would. A function with overloads is written as those."""
    if isinstance(node, FUNCTIONS):
        if "property" in decorators_of(node):
            return f"{indent}{node.name}: {ast.unparse(node.returns)}"
        forms = [other for other in body if name_of(other) == node.name]
        mark = f"{indent}@classmethod\n" * ("classmethod" in decorators_of(node))
        return "\n".join(mark + signature(module, form, indent) for form in forms[:-1] or forms)
    annotation = ast.unparse(node.annotation) if isinstance(node, ast.AnnAssign) else ""
    line = name_of(node) + (f": {annotation}" * (annotation not in ("", "Final", "TypeAlias")))
    if node in body and (default := default_of(module, node.value)):
        line += f" = {default}"
    return textwrap.fill(line, WIDTH, initial_indent=indent, subsequent_indent=indent + "    ")


def lineage(module, node, listed):
    """Return the bases that a class is shown with, and the unlisted ones that it is merged with."""
    shown, merged = [], []
    for base in node.bases:
        found = isinstance(base, ast.Name) and find(module, base.id)
        if found and found not in listed:
            above, hidden = lineage(*found, listed)
            shown, merged = shown + above, merged + hidden
        else:
            shown.append(ast.unparse(base))
    return shown, [*merged, (module, node)]


def members_of(node):
    for member in node.body:
        yield member
        if name_of(member) == "__init__":
            yield from (line for line in member.body if "self." in ast.unparse(line).split("=")[0])


def class_entry(module, node, listed):
    bases, merged = lineage(module, node, listed)
    members = {}
    for home, kind in merged:
        for member in members_of(kind):
            name = name_of(member) or "_"
            if (name in SHOWN_DUNDERS or not name.startswith("_")) and name != "model_config":
                members[name] = home, member, kind.body
    if node.name in MADE_BY_CALFKIT:
        members.pop("__init__", None)
    lines = [stub(*member, "    ") for member in members.values()]
    lines.sort(
        key=lambda line: ("def __init__" not in line) + ("def " in line and "__init__" not in line)
    )
    if "kw_only=True" in decorators_of(node):
        lines.insert(0, "    _: KW_ONLY")
    head = f"class {node.name}" + (f"({', '.join(bases)})" if bases else "") + ":" * bool(lines)
    docs = {name: doc_of(member, body) for name, (_, member, body) in members.items()}
    notes = [prose(f"`{name}`: {doc}", "- ", "  ") for name, doc in docs.items() if doc]
    return "\n".join([head, *lines]), "\n".join(notes)


def entry(module, node, listed):
    body = tree_of(module).body
    if isinstance(node, ast.ClassDef):
        code, notes = class_entry(module, node, listed)
    else:
        code, notes = stub(module, node, body), ""
    if not (doc := doc_of(node, body)):
        raise ValueError(f"{module}.{name_of(node)} is public, so it needs a docstring.")
    homes = ", ".join(f"`{home}`" for home in listed[module, node])
    where = f"In {homes}." if homes else "Not exported."
    blocks = [f"### `{name_of(node)}`", where, f"```text\n{code}\n```", prose(doc), notes]
    return "\n\n".join(filter(None, blocks))


def render():
    listed = entries()
    places = {
        word: (section, place)
        for section, (_, _, words) in enumerate(SECTIONS)
        for place, word in enumerate(words.split())
    }

    def place_of(found):
        module, node = found
        return *(places.get(name_of(node)) or places[module.rpartition(".")[2]]), node.lineno

    contents, body = ["| Section | Guides |", "|---|---|"], []
    for number, (title, pages, _) in enumerate(SECTIONS):
        guides = ", ".join(f"[{page}]({page}.md)" for page in pages.split())
        anchor = title.lower().replace("'", "").replace(" ", "-")
        contents.append(f"| [{title}](#{anchor}) | {guides} |")
        found = sorted((each for each in listed if place_of(each)[0] == number), key=place_of)
        body += [f"## {title}", f"See {guides}.", *(entry(*each, listed) for each in found)]
    return "\n\n".join([HEAD.strip(), "\n".join(contents), *body]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())

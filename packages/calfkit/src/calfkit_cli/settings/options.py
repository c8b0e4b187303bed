"""What several commands declare alike."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup


def _or_given_first(ctx: typer.Context, param: typer.CallbackParam, value: str | None) -> Any:
    """Take a flag from before the command's name too, as in `ck --namespace staging ls`."""
    first = ctx.find_root().params.get(param.name or "")
    if None not in (first, value) and first != value:
        raise typer.BadParameter(f"It is given twice, as {first!r} and {value!r}. Keep one.")
    return first if value is None else value


Host = Annotated[
    str | None,
    typer.Option(
        "--host",
        "-H",
        metavar="HOST:PORT",
        callback=_or_given_first,
        help="The broker. Default: CALFKIT_MESH_URL, then localhost:9092.",
    ),
]
NamespaceName = Annotated[
    str | None,
    typer.Option(
        "--namespace",
        metavar="NAME",
        callback=_or_given_first,
        help="One of the meshes on the broker. Default: CALFKIT_NAMESPACE, then none.",
    ),
]
ConversationId = Annotated[
    str | None,
    typer.Option("--conversation", metavar="ID", help="Go on with this one. Default: a new one."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Targets = Annotated[
    list[str],
    typer.Argument(
        metavar="TARGET...", help="A node or a list of nodes, as module:attr or path.py:attr."
    ),
]
AppDir = Annotated[Path, typer.Option(metavar="FOLDER", help="Where to look for the targets.")]
EnvFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Read this file in place of ./.env.")
]
MaxWorkers = Annotated[
    int, typer.Option(min=1, metavar="COUNT", help="How many steps of each node run at once.")
]
AgentName = Annotated[
    str | None, typer.Argument(metavar="[NAME]", help="The agent. Default: choose among the live.")
]
RunId = Annotated[str, typer.Argument(metavar="ID", help="The run's correlation id.")]


class _ListsByDefault(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if not args or args[0] not in (*self.commands, *ctx.help_option_names):
            args = ["list", *args]
        return super().parse_args(ctx, args)


def group(summary: str, *, lists_by_default: bool = False) -> typer.Typer:
    return typer.Typer(
        cls=_ListsByDefault if lists_by_default else TyperGroup,
        help=summary,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )

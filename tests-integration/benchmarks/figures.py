"""Prints figures as the tables of docs/performance.md."""

import statistics


def show(title, rows):
    """`rows` maps each row's name to its one cell, or to its cells by column."""
    rows = {name: row if isinstance(row, dict) else {"": row} for name, row in rows.items()}
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    lines = [[name, *(row.get(column, "") for column in columns)] for name, row in rows.items()]
    header, *body = (
        "| " + " | ".join(map(str, line)) + " |" for line in [[title, *columns], *lines]
    )
    print(header, "|---" * (1 + len(columns)) + "|", *body, "", sep="\n", flush=True)


def show_columns(title, columns):
    names = dict.fromkeys(name for cells in columns.values() for name in cells)
    show(title, {n: {c: cells.get(n, "") for c, cells in columns.items()} for n in names})


def spread(values):
    """The median and the range."""
    values = list(values)
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def percentiles(seconds):
    p99 = statistics.quantiles(seconds, n=100, method="inclusive")[98]
    return {"Median": f"{1000 * statistics.median(seconds):.1f} ms", "p99": f"{1000 * p99:.1f} ms"}

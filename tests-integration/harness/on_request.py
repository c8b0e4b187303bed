"""Keeps tests that download a great deal out of a plain `pytest` run."""

from pathlib import Path


def unless_named(conftest):
    """A `pytest_ignore_collect` hook that leaves out the conftest's folder unless it is named."""

    def ignore(config):
        named = (Path(argument.partition("::")[0]).resolve() for argument in config.args)
        return None if any(path.is_relative_to(Path(conftest).parent) for path in named) else True

    return ignore

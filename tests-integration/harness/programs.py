"""Programs that a test needs from the machine."""

import shutil

import pytest

from harness.isolation import AMBIENT


def require(program, subject, remedy):
    """Give the program's path. Without it, skip the test, or with CI=true fail it."""
    if path := shutil.which(program):
        return path
    in_ci = AMBIENT.get("CI", "").strip().lower() in ("true", "1")
    return (pytest.fail if in_ci else pytest.skip)(
        f"{subject} is NOT TESTED: there is no `{program}`. {remedy}"
    )

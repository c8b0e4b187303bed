"""The installed version, which all of Calfkit's packages share."""

from importlib.metadata import version

__version__ = version("calfkit-core")
"""The installed version, such as `"1.0.0"`."""

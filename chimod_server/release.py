"""Which release this is."""

from functools import cache
lazy from importlib.metadata import PackageNotFoundError, version


@cache
def release() -> str:
    try:
        return version("clio-ml")
    except PackageNotFoundError:
        return "source"

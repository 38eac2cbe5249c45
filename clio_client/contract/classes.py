"""Finding a class by the name that was sent or stored. Only one that is already imported can be chosen."""

from collections.abc import Iterator

from clio_client.contract.results import KMeansResult
from clio_client.errors import ClioError


def error_class(reason: object) -> type[ClioError] | None:
    return next((kind for kind in _family(ClioError) if kind.reason == reason), None)


def result_class(name: object) -> type[KMeansResult] | None:
    return next((kind for kind in _family(KMeansResult) if kind.__name__ == name), None)


def _family[T](base: type[T]) -> Iterator[type[T]]:
    yield base
    for child in base.__subclasses__():
        yield from _family(child)

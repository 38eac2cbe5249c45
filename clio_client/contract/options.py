"""An option is one dataclass field: its default, range and help text live there and nowhere else."""

import difflib
import math
import numbers
from dataclasses import Field, dataclass, field, fields
from functools import cache
from typing import Any, ClassVar, Self

import numpy as np

from clio_client.errors import ParamsError


@dataclass(frozen=True, slots=True)
class Option:
    kind: type  # bool, int, float, str or np.ndarray
    help: str
    low: float = 0
    high: float = 2**31 - 1
    choices: tuple[str, ...] = ()

    @property
    def explained(self) -> str:
        return f"{self.help} ({', '.join(self.choices)})" if self.choices else self.help

    def accept(self, name: str, value: Any) -> Any:
        """The value as a plain Python one, or an error that says what would do."""
        if self.kind is np.ndarray:
            return value  # each params class knows the shape of its own arrays
        number: Any = value
        if self.kind in (int, float) and type(value) is self.kind and self.low <= number <= self.high:
            return value  # the usual case, for which abstract classes are too slow
        if self.kind is str:
            if isinstance(value, str) and (value in self.choices or not self.choices):
                return value
            wanted = f"one of {', '.join(self.choices)}" if self.choices else "text"
        elif self.kind is bool:
            if isinstance(value, bool | np.bool_):
                return bool(value)
            wanted = "True or False"
        else:
            family = numbers.Integral if self.kind is int else numbers.Real
            if isinstance(value, family) and type(number) is not bool and self.low <= number <= self.high:
                return self.kind(value)
            wanted = "a whole number" if self.kind is int else "a number"
            top = f"to {self.high}" if math.isfinite(self.high) else "up"
            wanted += f" from {self.low} {top}"
        raise ParamsError(f"{name} must be {wanted}, not {value!r:.80}")


def option(default: Any, kind: type, help: str, *, kw_only: bool = True, **limits: Any) -> Any:
    return field(default=default, kw_only=kw_only, metadata={"option": Option(kind, help, **limits)})


class _RunOptions:
    """What the runtime reads of any params. A module that lets callers set one declares it as an option.

    They are not fields of `Params`, since fields are inherited, in the parent's order.
    """

    seed: int | None = None  # None: the runtime draws one
    threads: int = 256


@dataclass(frozen=True, eq=False)
class Params(_RunOptions):
    """The options of one module. An option whose default is None may be left unset."""

    module: ClassVar[str]
    # False if a fit's labels need not be the nearest centroid's, so that `predict` cannot stand in for them.
    labels_by_predict: ClassVar[bool] = True

    @classmethod
    @cache
    def options(cls) -> dict[str, Option]:
        return {f.name: f.metadata["option"] for f in fields(cls)}

    @classmethod
    @cache
    def _defaults(cls) -> tuple[tuple[str, Any], ...]:
        return tuple((each.name, each.default) for each in fields(cls))

    def __init_subclass__(cls) -> None:
        """Explain each option in the class's `help`."""
        declared = {name: each for name, each in vars(cls).items() if isinstance(each, Field)}
        lines = [
            f"{name}: {each.metadata['option'].explained}" for name, each in declared.items() if each.metadata
        ]
        if lines:
            cls.__doc__ = "\n".join([cls.__doc__ or f"The options of {cls.__name__}.", "", *lines])

    def __new__(cls, *_: Any, **given: Any) -> Self:
        if not given.keys() <= cls.options().keys():
            name = min(given.keys() - cls.options().keys())
            close = difflib.get_close_matches(name, cls.options(), n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"the options are {', '.join(cls.options())}"
            raise ParamsError(f"unknown option {name!r}; {hint}")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        rules = self.options()
        for name, value in self.given_options().items():
            if (accepted := rules[name].accept(name, value)) is not value:
                object.__setattr__(self, name, accepted)

    def given_options(self) -> dict[str, Any]:
        """The options that are not at their defaults."""
        return {
            name: value for name, default in self._defaults() if (value := getattr(self, name)) is not default
        }

    def for_array(self) -> Self:
        """The same options, with the defaults that apply to an array but not to a dataset."""
        return self

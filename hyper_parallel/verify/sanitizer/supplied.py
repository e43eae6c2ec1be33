"""The user's own stand-ins for what is not emulated, and the names that still lack one."""

from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, NoReturn, TypeVar

from ..results.errors import UsageError

T = TypeVar("T")

_supplied: dict[str, Any] = {}
_imported: set[str] = set()
_LIST = ". Not emulated: "


def stand_in(name: str) -> Callable[[T], T]:
    """A decorator for what runs in place of ``name`` on emulated ranks. On a card it changes nothing.

    ``name`` is a ``@triton.jit`` function, or a name that an emulated package lacks. Its module may come before it.
    """
    if not isinstance(name, str) or not name:
        raise UsageError(f'stand_in takes a name, as in @stand_in("send_signal"), not {name!r}')

    def supply(replacement: T) -> T:
        _supplied[name] = replacement
        return replacement

    return supply


def supplied(name: str) -> Any:
    """For a full dotted name; None if there is none."""
    return next((own for given, own in _supplied.items() if f".{name}".endswith(f".{given}")), None)


class Absent(UsageError, AttributeError):
    """An AttributeError too, so that ``hasattr`` is False."""


def absent(what: str) -> Absent:
    return Absent(f"{what} is not supported on emulated ranks")


def with_all_missing(error: Exception, names: Iterable[str]) -> UsageError:
    first, listed = str(error).partition(_LIST)[0], ", ".join(sorted(set(names)))
    how = 'Supply your own with @hyper_parallel.verify.stand_in("NAME")'
    return UsageError(f"{first}{_LIST}{listed}. {how}") if listed else UsageError(first)


def imported_and_missing() -> list[str]:
    return [
        name for name in _imported if not any(each.startswith(f"{name}.") for each in _imported) and not supplied(name)
    ]


class Missing(ModuleType):
    """Importing a name that is not emulated is no fault, since the code that needs it may never run."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.__path__: list[str] = []

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name.endswith("__"):
            raise AttributeError(name)
        if own := supplied(self.__name__):
            return getattr(own, name)
        return supplied(f"{self.__name__}.{name}") or noted(f"{self.__name__}.{name}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (supplied(self.__name__) or self._refuse())(*args, **kwargs)

    def __getitem__(self, grid: Any) -> Any:
        return (supplied(self.__name__) or self._refuse())[grid]

    def _refuse(self, *others: Any) -> NoReturn:
        raise with_all_missing(absent(self.__name__), imported_and_missing())

    __bool__ = __index__ = __int__ = __float__ = __iter__ = __mro_entries__ = _refuse


def noted(name: str) -> Missing:
    _imported.add(name)
    return Missing(name)

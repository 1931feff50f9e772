"""Named implementations that other packages can add to."""

import importlib
import pkgutil
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Generic, TypeVar

from graftlm.core.errors import ResourceError, SettingError, choices, reworded

T = TypeVar("T")


class Registry(Generic[T]):
    """Maps names to implementations.

    An unknown name is looked for in the modules of the package `on_demand`, and then in the entry point `group`.
    """

    def __init__(self, what: str, group: str | None = None, advice: str = "", on_demand: str | None = None) -> None:
        self.what, self.group, self.advice, self.on_demand = what, group, advice, on_demand
        self.items: dict[str, T] = {}

    def register(self, name: str) -> Callable[[T], T]:
        def add(item: T) -> T:
            self.items[name] = item
            return item

        return add

    def all(self) -> dict[str, T]:
        if self.on_demand:
            import_submodules(self.on_demand)
        return self.items

    def __getitem__(self, name: str) -> T:
        if name in self.items or name in self.all():
            return self.items[name]
        points = {point.name: point for point in entry_points(group=self.group)} if self.group else {}
        if name not in points:
            raise SettingError(f"Unknown {self.what} {name!r}.", choices(name, self.items | points) + self.advice)
        fault = f"The {self.what} {name!r} could not be imported from {points[name].value}"
        with reworded(ResourceError, fault, "Reinstall the package that provides it.", ImportError, AttributeError):
            return self.register(name)(points[name].load())


def import_submodules(package: str) -> None:
    """Imports every module below a package, so that a new file there registers itself."""
    for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        importlib.import_module(module.name)

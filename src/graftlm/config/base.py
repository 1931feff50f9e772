"""The base of all settings classes."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from graftlm.core.errors import GraftError, choices


class Settings(BaseModel):
    """Immutable, with unknown keys refused."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, coerce_numbers_to_str=True
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any], prefix: str = "") -> Self:
        """Validates `values`. Errors spell a key with `prefix` before it."""
        try:
            return cls.model_validate(dict(values))
        except ValidationError as error:
            problem = error.errors()[0]
            key = str(problem["loc"][0]) if problem["loc"] else ""
            reason = problem["msg"].removeprefix("Value error, ")
            if problem["type"] == "extra_forbidden":
                message = f"Unknown setting {prefix + key!r}. {choices(key, cls.model_fields)}"
            elif problem["type"] == "missing":
                message = f"The setting {prefix + key!r} is required."
            elif key:
                message = f"The setting {prefix + key!r} cannot be {values.get(key)!r}. {reason}."
            else:
                message = reason
            raise GraftError(message) from None

    def only_with(self, present: bool, what: str, *names: str) -> Self:
        """For a validator: refuses changes to settings that would have no effect."""
        for name in () if present else names:
            if getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"{name} has no effect without {what}. Add that, or drop it.")
        return self

    def given(self) -> dict[str, Any]:
        """The values that were set, as opposed to left at their defaults."""
        return self.model_dump(exclude_unset=True)

    def replace(self, **changes: Any) -> Self:
        return self.parse(self.given() | changes)

"""Pydantic validation, with errors in the words of the config."""

from typing import Any, TypeVar, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails

from rlkit.core.errors import ConfigError, suggest


class Strict(BaseModel):
    """A frozen record that refuses unknown keys, NaN, and true or false in place of a number."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        arbitrary_types_allowed=True,
        coerce_numbers_to_str=True,
        validate_default=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _no_flag_for_a_number(cls, data: Any) -> Any:
        for name, field in cls.model_fields.items() if isinstance(data, dict) else ():
            key = field.alias or name
            if isinstance(data.get(key), bool) and field.annotation in (int, float, int | None, float | None):
                raise ValueError(f"'{key}' takes a number, not {str(data[key]).lower()}")
        return data


M = TypeVar("M", bound=BaseModel)


def validate(model: type[M], data: Any, where: str = "") -> M:
    """`data` as a `model`; `where` is its key in the config."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise ConfigError("\n".join(_explain(model, problem, where) for problem in error.errors())) from None


def _explain(model: type[BaseModel], problem: ErrorDetails, where: str) -> str:
    *parents, last = problem["loc"] or ("",)
    key = ".".join(str(part) for part in (where, *parents, last) if part != "")
    if problem["type"] == "extra_forbidden":
        return f"{key}: unknown key. {suggest(str(last), _keys(model, parents))}"
    if problem["type"] == "missing":
        return f"{key}: has no value. Set it with {key}=VALUE."
    if problem["type"] == "model_type":
        return f"{key}: must be a mapping from key to value, not {problem['input']!r}."
    message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    given = "" if isinstance(problem["input"], dict) else f" (given: {problem['input']!r})"
    return f"{key}: {message}{given}" if key else message


def _keys(model: Any, path: list[int | str]) -> list[str]:
    if get_origin(model) is dict and path:
        return _keys(get_args(model)[1], path[1:])
    if not (isinstance(model, type) and issubclass(model, BaseModel)):
        return []
    fields = {field.alias or name: field.annotation for name, field in model.model_fields.items()}
    return _keys(fields.get(str(path[0])), path[1:]) if path else list(fields)

"""Declares, validates and compares the options of frozen config dataclasses."""

import dataclasses
import inspect
import json
from collections.abc import Callable, Collection, Mapping
from functools import wraps
from typing import Any, Concatenate, get_type_hints


def declare_option(default: Any, validate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Declare a `Config` field that `validate(name, value, *args, **kwargs)` normalizes."""
    return dataclasses.field(default=default, metadata={"validator": (validate, args, kwargs)})


@dataclasses.dataclass(frozen=True)
class Config:
    """Base class of frozen dataclasses whose fields are validated on construction."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if "validator" in field.metadata and not (value is None and field.default is None):
                validate, args, kwargs = field.metadata["validator"]
                object.__setattr__(self, field.name, validate(field.name, value, *args, **kwargs))


def accept_options_of[**Options, ConfigType, Self](
    config_class: Callable[Options, ConfigType],
) -> Callable[[Callable[[Self, ConfigType], None]], Callable[Concatenate[Self, Options], None]]:
    """Give `__init__(self, config)` the signature and the docstring of `config_class`.

    Type checkers, `help` and jsonargparse then see every option, although only the config class
    declares it.
    """
    signature, hints = inspect.signature(config_class), get_type_hints(config_class)
    parameters = [
        inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD),
        *(option.replace(annotation=hints[name]) for name, option in signature.parameters.items()),
    ]

    def decorate(initialize: Callable[[Self, ConfigType], None]) -> Any:
        @wraps(initialize, assigned=("__module__", "__name__", "__qualname__"))
        def wrapper(self: Self, /, *args: Options.args, **kwargs: Options.kwargs) -> None:
            initialize(self, config_class(*args, **kwargs))

        wrapper.__doc__ = initialize.__doc__ or config_class.__doc__
        vars(wrapper)["__signature__"] = signature.replace(parameters=parameters)
        return wrapper

    return decorate


def diff_configs(
    current: Mapping[str, Any], saved: Mapping[str, Any], ignore: Collection[str] = ()
) -> dict[str, tuple[Any, Any]]:
    """Return the (current, saved) JSON values that differ, by name. A missing option is None."""
    current, saved = json.loads(json.dumps([dict(current), dict(saved)], default=repr))
    return {
        name: (current.get(name), saved.get(name))
        for name in sorted((current.keys() | saved.keys()) - set(ignore))
        if current.get(name) != saved.get(name)
    }


def require_same_config(
    current: Mapping[str, Any], saved: Mapping[str, Any], ignore: Collection[str] = ()
) -> None:
    """Raise if `current` differs from the options that a checkpoint was trained with."""
    for name, (current_value, saved_value) in diff_configs(current, saved, ignore).items():
        raise ValueError(
            f"`{name}` is {current_value!r}, but the checkpoint was trained with "
            f"{saved_value!r}; restore that value, or start a new fit"
        )

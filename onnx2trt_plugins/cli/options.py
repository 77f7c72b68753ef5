"""Turns the options that `api/options.py` declares into click's."""

from collections.abc import Callable
from typing import Any

import click

from onnx2trt_plugins.api.keywords import options_of
from onnx2trt_plugins.api.option_kinds import File, Option, Switch

Decorator = Callable[[Any], Any]


class _Declared(click.Option):
    """Its value is that of its keyword. One that was not typed is not passed on."""

    def __init__(self, keyword: str, option: Option, required: bool) -> None:
        names, settings = [*option.flags, keyword], dict[str, Any](help=option.help)
        if isinstance(option, Switch):
            names[0] += f"/{option.negation}" if option.default else ""
            settings |= {"is_flag": True, "default": option.default}
        else:
            settings |= {"multiple": True, "metavar": option.form, "required": required}
        super().__init__(names, expose_value=False, callback=self._keep, **settings)
        self._keyword, self._option = keyword, option

    def _keep(self, ctx: click.Context, _: click.Parameter, given: Any) -> None:
        if ctx.get_parameter_source(self._keyword) is click.core.ParameterSource.COMMANDLINE:
            ctx.params[self._keyword] = given if self.is_flag else self._option.from_texts(given)


def declared(*groups: type) -> Decorator:
    """Gives a command the options of these classes of keywords. It goes above `click.command`."""

    def add(command: click.Command) -> click.Command:
        for group in groups:
            required = group.__required_keys__  # type: ignore[attr-defined]
            options = options_of(group).items()
            command.params += [_Declared(key, option, key in required) for key, option in options]
        return command

    return add


def file_argument(name: str, **settings: Any) -> Decorator:
    return click.argument(name, type=lambda text: File(name).from_texts([text]), **settings)

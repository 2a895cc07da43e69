"""What users write against: signatures, errors, flags and keys. As a script, it prints them as JSON."""

import dataclasses
import inspect
import json

import typer

import disagg_transfer
from disagg_transfer import config, http, oracle, testing
from disagg_transfer.cli import app

MADE_BY_THE_PACKAGE = {"Job", "Runner", "Request", "AsyncRequest"}


def parameters(function):
    return [
        {
            "name": each.name,
            "kind": each.kind.name,
            "default": None if each.default is each.empty else repr(each.default),
        }
        for each in inspect.signature(function).parameters.values()
    ]


def names():
    """Each with its parameters, if it can be called."""
    found = {name: getattr(disagg_transfer, name) for name in disagg_transfer.__all__}
    found |= {f"testing.{name}": getattr(testing, name) for name in ("run", "job", "Pipeline")}
    found |= {"config.load_config": config.load_config, "http.serve_routes": http.serve_routes}
    found["oracle.Plan"] = oracle.Plan
    described = {}
    for name, value in found.items():
        is_error = inspect.isclass(value) and issubclass(value, Exception)
        described[name] = None if is_error or name in MADE_BY_THE_PACKAGE else parameters(value)
        for member in dir(value) if inspect.isclass(value) and not is_error else ():
            if not member.startswith("_"):
                attribute = getattr(value, member)
                described[f"{name}.{member}"] = parameters(attribute) if callable(attribute) else None
    return described


def flags():
    """Each with its variable and default."""
    command = typer.main.get_command(app)
    return {
        f"{name} {flag}": [each.envvar, repr(each.default)]
        for name, subcommand in {"": command, **command.commands}.items()
        for each in subcommand.params
        for flag in (*each.opts, *each.secondary_opts)
        if not getattr(each, "hidden", False)
    }


def keys():
    """Each with its default."""
    defaults = config.parse_config({"roles": [{"name": "a"}]})
    sections = {"": defaults, "roles": defaults.roles[0]}
    sections |= {name: value for name, value in vars(defaults).items() if dataclasses.is_dataclass(value)}
    return {
        f"{section}.{key}": repr(value)
        for section, settings in sections.items()
        for key, value in vars(settings).items()
        if key not in sections
    }


def surface():
    return {"package": disagg_transfer.__file__, "names": names(), "flags": flags(), "keys": keys()}


if __name__ == "__main__":
    print(json.dumps(surface()))

"""What a release promised stays. To add to it: python -m tests.test_public_surface"""

import contextlib
import importlib
import inspect
import io
import re

from megatron.cli.main import COMMANDS, main
from megatron.config.command import SECTIONS, training_parser
from megatron.config.flags import REQUIRED, flags_of
from megatron.core.paths import PATHS
from tests.shared_data import ROOT

FROZEN = ROOT / "tests" / "public_surface.txt"


def help_of(*command):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([*command, "--help"])
    return text.getvalue()


def command_flags(command):
    """Those that a subcommand's --help lists, and those of its own subcommands."""
    actions = [[action] for action in ("status", "build", "clean", "bench")]
    text = "".join(help_of(command, *a) for a in (actions if command == "kernels" else [[]]))
    entries = re.findall(r"^  (-\S.*?)(?:  |$)", text, re.MULTILINE)
    return {name for entry in entries for name in re.findall(r"--[\w-]+", entry)}


def training_flags():
    return {name for action in training_parser()._actions for name in action.option_strings}


def python_names():
    table = (ROOT / "docs" / "api.md").read_text()
    for module, names in re.findall(r"^\| `(megatron[\w.]*)` \| (.*?) \|", table, re.MULTILINE):
        for name in re.findall(r"`(\w+)`", names):
            thing = getattr(importlib.import_module(module), name)
            yield f"{module}.{name}"
            if not (inspect.isclass(thing) and issubclass(thing, Exception)):
                yield from arguments(f"{module}.{name}", thing)
            if inspect.isclass(thing) and "forward" in vars(thing):
                yield from arguments(f"{module}.{name}.forward", thing.forward)


def arguments(name, function):
    for place, argument in enumerate(inspect.signature(function).parameters.values()):
        where = "keyword" if argument.kind == argument.KEYWORD_ONLY else place
        yield f"{name} {where} {argument.name}" + " optional" * (
            argument.default is not argument.empty
        )


def surface():
    yield from python_names()
    yield from (f"import {path}" for path in PATHS)
    for section in SECTIONS.values():
        for one in flags_of(section):
            default = "required" if one.default is REQUIRED else repr(one.default)
            yield from (f"{name} sets {one.field}, default {default}" for name in one.names)
            yield from (f"{one.name} takes {choice}" for choice in one.choices or ())
    for command in COMMANDS:
        yield f"megatron {command}"
        flags = command_flags(command)
        own = flags - training_flags() if "--num-layers" in flags else flags - {"--help"}
        yield from (f"megatron {command} {name}" for name in own)


def test_nothing_that_was_promised_is_gone():
    assert not set(FROZEN.read_text().splitlines()) - set(surface())


def test_every_addition_is_deliberate():
    assert not set(surface()) - set(FROZEN.read_text().splitlines()), __doc__


if __name__ == "__main__":
    known = FROZEN.read_text().splitlines() if FROZEN.exists() else []
    FROZEN.write_text("".join(f"{line}\n" for line in sorted({*known, *surface()})))

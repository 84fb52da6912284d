"""Arguments and options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from enum import StrEnum
from typing import Annotated, Any

import typer

from hubtool.pipeline.options import Options
from hubtool.release.formats import DEFAULT_FORMAT, FORMATS


def _recipe_names(incomplete: str) -> list[str]:
    from hubtool.recipes.catalog import recipe_files

    return [name for name in recipe_files() if name.startswith(incomplete)]


class Level(StrEnum):
    forward = "forward"
    load = "load"
    none = "none"


What = Annotated[
    str,
    typer.Argument(
        metavar="WHAT",
        help="A recipe's name or file, or a checkpoint: a folder, file, archive or Hub id. With --source, a GGUF file.",
        autocompletion=_recipe_names,
    ),
]
Whats = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="WHAT...",
        help="A checkpoint (a folder, file, archive or Hub id), a finished release, or one or more recipes. "
        "With --source, a GGUF file.",
        autocompletion=_recipe_names,
    ),
]
ReleaseName = Annotated[
    str, typer.Argument(metavar="RELEASE", help="A folder, or on the Hub USER/NAME or USER/NAME@REVISION.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document on stdout.")]
Force = Annotated[
    bool,
    typer.Option(
        "--force",
        help="Overwrite edited files, files that hubtool did not write, another run's release, or earlier settings.",
    ),
]
Offline = Annotated[bool, typer.Option("--offline", help="Use no network.")]
Endpoint = Annotated[
    str | None,
    typer.Option(metavar="URL", help="Another Hub for the release. It gets HF_TOKEN, never your stored login."),
]


def _flag(kind: Any, default: object, help: str, *names: str, metavar: str | None = None) -> tuple[Any, object]:
    option = typer.Option(*names, help=help, metavar=metavar, case_sensitive=False, rich_help_panel="Source and build")
    return Annotated[kind, option], default


_BUILD_FLAGS = {
    "source": _flag(
        str | None, None, "Where the checkpoint is on this machine: a folder, file or archive.", metavar="PATH"
    ),
    "base": _flag(
        list[str] | None,
        None,
        "The model or adapter that training started from: a folder or a Hub id. Repeat it for an adapter's own base.",
        metavar="PATH_OR_ID",
    ),
    "base_quantization": _flag(
        str | None,
        None,
        "How training loaded a full-precision base: nf4, nf4-double, fp4, fp4-double, int8 or none.",
        metavar="KIND",
    ),
    "merge_into": _flag(
        str | None,
        None,
        "For QLoRA, what to merge into: trained (the dequantized weights, the default) or original.",
        metavar="WEIGHTS",
    ),
    "set": _flag(
        list[str] | None, None, "Override a recipe key, such as license=mit. Repeatable.", metavar="KEY=VALUE"
    ),
    "dtype": _flag(str | None, None, "float32, float16 or bfloat16. The default is the source's.", metavar="TYPE"),
    "max_shard_size": _flag(
        str | None, None, "The largest weights file, such as 500MB. The default is 4GB.", metavar="SIZE"
    ),
    "verify": _flag(
        Level,
        Level.forward,
        "forward compares outputs, load checks only tensor names and shapes, and none checks nothing.",
    ),
    "offline": _flag(bool, False, "Use no network.", "--offline"),
    "locked": _flag(bool, False, "Fail unless every source is pinned, and matches its pin.", "--locked"),
    "trust_remote_code": _flag(bool, False, "Let code from a checkpoint or a release run.", "--trust-remote-code"),
}
# These go only to the commands that name them.
_OTHER_FLAGS = {
    "format": _flag(
        list[str] | None,
        None,
        f"{', '.join(FORMATS)}. The default is {DEFAULT_FORMAT}. A list with commas makes a release of each.",
        metavar="FORMAT",
    ),
    "quantize": _flag(
        list[str] | None,
        None,
        " ".join(f"For {name}: {spec.quantize_help}." for name, spec in FORMATS.items() if spec.quantize_help)
        + " Repeatable, or a list with commas.",
        metavar="TYPE",
    ),
    "samples": _flag(
        str | None,
        None,
        "Your own held-out samples, to score each file on: JSON Lines, CSV, Parquet, a folder, or a data set's Hub id.",
        metavar="DATA",
    ),
    "max_samples": _flag(int | None, None, "How many of the samples to score. The default is 100.", metavar="N"),
    "max_disk": _flag(
        str | None, None, "The most disk to use at once, such as 10GB. The default is what is free.", metavar="SIZE"
    ),
}
BUILDING = tuple(_BUILD_FLAGS)
SCORING = ("samples", "max_samples")
BASE = ("base", "base_quantization", "merge_into")

Command = Callable[..., None]


def with_options(*names: str) -> Callable[[Command], Command]:
    """Turns a command's `options` parameter into the named shared flags."""
    flags = {name: (_BUILD_FLAGS | _OTHER_FLAGS)[name] for name in names}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_flags(**values: Any) -> None:
            given = {name: values.pop(name) for name in flags}
            given |= {
                "set": dict(map(_key_and_value, given.get("set") or ())),
                "verify": str(given.get("verify", "forward")),
            }
            command(**values, options=Options(**given))

        own = [parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != "options"]
        shared = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
            for name, (annotation, default) in flags.items()
        ]
        with_flags.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
        with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *shared)}
        return with_flags

    return decorate


def _key_and_value(setting: str) -> tuple[str, str]:
    key, equals, value = setting.partition("=")
    if not equals:
        raise typer.BadParameter(f"'{setting}' has no value. Write KEY=VALUE, such as license=mit.", param_hint="--set")
    return key.strip(), value


def examples(*lines: str) -> str:
    return "\n\n".join(["Examples:", *(f"hubtool {line}" for line in lines)])

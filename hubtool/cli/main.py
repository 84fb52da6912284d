"""The `hubtool` command."""

import gc
import os
import signal
import sys
import threading
from functools import cache
from typing import Annotated, Any

import typer

from hubtool.cli import building, checking, recipes
from hubtool.cli.output import INTERRUPTED, fail
from hubtool.common.errors import InputError
from hubtool.common.version import __version__

_HELP_FLAGS = ["-h", "--help"]

app = typer.Typer(
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": _HELP_FLAGS},
)
for group in (building, checking, recipes):
    app.add_typer(group.app)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"hubtool {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """Turn checkpoints into verified, reproducible Hugging Face Hub releases.

    It takes LoRA, QLoRA and other PEFT adapters;
    full fine-tunes from Trainer, FSDP, DeepSpeed or Lightning; embedding models;
    timm and torchvision classifiers; and TensorFlow's T5 and BERT.

    \b
      hubtool publish output/checkpoint-500 --to me/my-model
      hubtool publish output --format gguf --quantize q4_k_m,q8_0
      hubtool publish resnet50-a1 --to ./release

    Exit codes: 0 done; 1 a check failed or a difference was found; 2 bad usage or input; 3 network, Hub or permission.
    """


@cache
def _command() -> Any:
    """Returns the root command, without the `<bool>` that typer's help shows beside a switch."""
    root: Any = typer.main.get_command(app)
    for command in (root, *root.commands.values()):
        for parameter in command.get_params(typer.Context(command, help_option_names=_HELP_FLAGS)):
            if getattr(parameter, "is_flag", False):
                parameter.metavar = ""
    return root


def invoke(arguments: list[str]) -> int:
    try:
        return int(_command().main(arguments or ["--help"], prog_name="hubtool", standalone_mode=False) or 0)
    except typer.TyperException as error:
        context = getattr(error, "ctx", None)
        problem = " ".join(error.format_message().replace("Value error, ", "").split())
        if not problem.endswith((".", "?")):
            problem += "."
        message = f"{problem} See `{context.command_path if context else 'hubtool'} --help`."
        return fail(message, InputError.exit_code, "--json" in arguments).exit_code


def _repeat_lost_interrupt(unraisable: Any) -> None:
    """Python drops a Ctrl-C that arrives while it runs a finalizer, so this sends it again once that has ended."""
    if isinstance(unraisable.exc_value, KeyboardInterrupt):
        threading.Timer(0.005, signal.raise_signal, [signal.SIGTERM]).start()
    else:
        sys.__unraisablehook__(unraisable)


def main() -> None:
    # The merge multiplies small blocks beside the threads that hash and write, so BLAS's threads only slow it down.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(200_000)  # imports make most of the objects, and few are garbage
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a cancelled CI job cleans up as Ctrl-C does
    sys.unraisablehook = _repeat_lost_interrupt
    exit_code = invoke(sys.argv[1:])
    if exit_code == INTERRUPTED:  # the command has cleaned up, and Python would now wait for the jobs in its threads
        sys.stdout.flush()
        os._exit(exit_code)
    gc.freeze()  # spares the interpreter's last collection
    sys.exit(exit_code)

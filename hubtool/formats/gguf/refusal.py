"""The error for a model that cannot be written as GGUF."""

from hubtool.common.errors import InputError


class Unsupported(InputError):
    """The first argument is the reason, as a clause."""

    def __init__(self, reason: str, is_too_old: bool = False) -> None:
        super().__init__(reason, is_too_old)

    def __str__(self) -> str:
        reason, is_too_old = self.args
        advice = "Upgrade llama.cpp, or remove" if is_too_old else "Remove"
        return f"This model cannot be written as GGUF: {reason}. {advice} gguf from --format."


class UnknownToHubtool(Unsupported):
    """hubtool's own writer does not know it, and llama.cpp's converter may."""

"""How much disk one command may fill."""

from dataclasses import dataclass

from hubtool.runtime.errors import InputError
from hubtool.runtime.text import format_size

# For what is not counted file by file: Xet's record of what it has sent, locks, and the file system's rounding.
_SPARE = 0.02


@dataclass
class DiskBudget:
    limit: int
    is_stated: bool
    """False if the limit is what the disk has free."""
    spent: int = 0
    """On files that stay until the command ends, or longer."""

    @property
    def left(self) -> int:
        return int(self.limit * (1 - _SPARE)) - self.spent

    def spend(self, size: int, purpose: str) -> None:
        self.require(size, purpose)
        self.spent += size

    def require(self, size: int, purpose: str, way_out: str = "") -> None:
        if size > self.left:
            needed = _rounded_up((self.spent + size) / (1 - _SPARE))
            has = "--max-disk allows" if self.is_stated else "the disk has free"
            more = f"Allow that with --max-disk {needed}" if self.is_stated else "Free some space"
            raise InputError(
                f"{purpose} needs {needed} of disk, and {has} {format_size(self.limit)}. {more}"
                + (f", or {way_out}." if way_out else ".")
            )


def _rounded_up(size: float) -> str:
    return as_flag(size * 1.01 + 1000)


def as_flag(size: float) -> str:
    """As one would type it, rounded down to three digits."""
    digits = str(int(size))
    rounded = int(digits[:3].ljust(len(digits), "0"))
    power = min(3, (len(digits) - 1) // 3)
    return f"{rounded / 1000**power:g}{('B', 'KB', 'MB', 'GB')[power]}"

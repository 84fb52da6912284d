"""Byte counts and numbered names, as people read and type them."""

import re


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([KMGT])(I?))?B?", text.strip().upper())
    if match:
        number, unit, binary = match.groups()
        if size := int(float(number) * ((1024 if binary else 1000) ** ("KMGT".index(unit) + 1) if unit else 1)):
            return size
    raise ValueError(f"'{text}' is not a size. Write it like 500MB, 4GB or 2GiB")


def format_size(size: float) -> str:
    if size < 1000:
        return f"{size:.0f} B"
    for unit in ("kB", "MB", "GB"):
        size /= 1000
        if size < 1000:
            return f"{size:.1f} {unit}"
    return f"{size / 1000:.1f} TB"


def natural_order(name: str) -> tuple[str, str]:
    """Returns a sort key that puts layer 2 before layer 10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name), name


def as_flag(size: float) -> str:
    """Returns a size as one would type it, rounded down to three digits."""
    digits = str(int(size))
    rounded = int(digits[:3].ljust(len(digits), "0"))
    power = min(3, (len(digits) - 1) // 3)
    return f"{rounded / 1000**power:g}{('B', 'KB', 'MB', 'GB')[power]}"

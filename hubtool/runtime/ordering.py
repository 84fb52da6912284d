"""The order in which people expect numbered names."""

import re


def natural_order(name: str) -> tuple[str, str]:
    """A sort key that puts layer 2 before layer 10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name), name

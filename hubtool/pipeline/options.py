"""The options that every building command shares."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from hubtool.common.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Options:
    """One field for each shared flag of the command line."""

    source: str | Path | None = None
    base: str | Path | Sequence[str | Path] | None = None
    set: Mapping[str, object] = field(default_factory=dict)
    dtype: str | None = None
    max_shard_size: str | int | None = None
    verify: Literal["forward", "load", "none"] = "forward"
    offline: bool = False
    locked: bool = False
    trust_remote_code: bool = False
    format: str | Sequence[str] | None = None
    quantize: str | Sequence[str] | None = None
    max_disk: str | int | None = None
    base_quantization: str | None = None
    merge_into: str | None = None
    samples: str | Path | None = None
    max_samples: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "verify", str(self.verify).lower())
        if self.verify not in ("forward", "load", "none"):
            raise InputError(f"verify is {self.verify!r}. Use forward, load or none.")

    @property
    def bases(self) -> tuple[str, ...]:
        given = [self.base] if isinstance(self.base, str | Path) else self.base or ()
        return tuple(str(base) for base in given if base)


DEFAULTS = Options()


def overrides_in(options: Options) -> dict[str, object]:
    flags: dict[str, object] = {"dtype": options.dtype, "max_shard_size": options.max_shard_size}
    flags |= {"format": options.format, "quantize": options.quantize}
    flags |= {"base_quantization": options.base_quantization, "merge_into": options.merge_into}
    flags |= {"samples": options.samples, "max_samples": options.max_samples}
    return {**options.set, **{key: value for key, value in flags.items() if value is not None}}

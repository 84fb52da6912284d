"""`publish` with several recipes: skips those that are up to date, and goes on after one that fails."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from hubtool.cli.display import printable, say
from hubtool.cli.output import columns, explained
from hubtool.common.errors import InputError, did_you_mean, shortened
from hubtool.common.resources import memory_for
from hubtool.pipeline.options import Options

if TYPE_CHECKING:
    from hubtool.pipeline.publish import Published

_LONGEST_ERROR_IN_TABLE = 100


@dataclass(frozen=True)
class Outcome:
    recipe: str
    outcome: Literal["published", "proposed", "would change", "up to date", "failed"]
    destinations: list[str]
    result: "Published | None" = None
    """None for a recipe that failed or was skipped."""
    error: str | None = None
    exit_code: int = 0


@dataclass(frozen=True)
class Outcomes:
    recipes: list[Outcome]

    @property
    def exit_code(self) -> int:
        return next((each.exit_code for each in self.recipes if each.exit_code), 0)


def recipes_to_publish(names: Sequence[str], to: str | None, options: Options) -> list[str]:
    """Returns the named recipes, or all. Refuses what describes a single release, before any is published."""
    from hubtool.pipeline.job import recipe_file
    from hubtool.pipeline.status import all_recipes
    from hubtool.recipes.catalog import recipe_files

    of_one: dict[str, object] = {
        "--to": to,
        "--source": options.source,
        "--base": options.base,
        "--samples": options.samples,
    }
    of_one |= {f"--set {key}": key in options.set for key in ("repo", "name")}
    for flag in filter(of_one.get, of_one):
        raise InputError(f"{flag} describes one recipe. Put it in each recipe, or publish them one at a time.")
    for name in names:
        if not recipe_file(name):
            raise InputError(
                f"There is no recipe '{name}'.{did_you_mean(name, recipe_files())} Only recipes can be published "
                "together, and `hubtool init` writes one for a checkpoint. A destination goes after --to."
            )
    return list(dict.fromkeys(names)) or all_recipes()


def publish_each(
    names: Sequence[str], publish: Callable[[str], "Published"], *, may_skip: bool, endpoint: str | None
) -> Outcomes:
    outcomes = []
    for number, name in enumerate(names, 1):
        say(f"[{number}/{len(names)}] {name}")
        try:
            with memory_for(f"hubtool was publishing {name}"):
                skipped = _skipped(name, endpoint) if may_skip else None
                outcomes.append(skipped or _outcome(name, publish(name)))
        except Exception as error:
            message, exit_code = explained(error)
            say(f"{name}: {message}", "error")
            outcomes.append(Outcome(name, "failed", [], error=printable(message), exit_code=exit_code))
    return Outcomes(outcomes)


def _skipped(name: str, endpoint: str | None) -> Outcome | None:
    """`publish` would find the same, but only after it has downloaded the sources."""
    from hubtool.destinations.base import DIST
    from hubtool.pipeline.status import status

    if any(path.name.startswith(name) for path in DIST.glob("*")):  # its card may have edits to send
        return None
    found = status([name], endpoint=endpoint)
    return None if found.is_stale else Outcome(name, "up to date", [str(each.destination) for each in found.releases])


def _outcome(name: str, result: "Published") -> Outcome:
    releases = [result, *result.others]
    places = [release.pull_request or release.destination for release in releases]
    if any(release.pull_request for release in releases):
        return Outcome(name, "proposed", places, result)
    if any(release.changed for release in releases):
        return Outcome(name, "published", places, result)
    return Outcome(name, "would change" if any(each.changes for each in releases) else "up to date", places, result)


def describe_outcomes(result: Outcomes, describe: Callable[["Published"], list[str]]) -> list[str]:
    details = [line for each in result.recipes if each.result for line in describe(each.result)]
    rows = [
        (
            each.recipe,
            each.outcome,
            ", ".join(each.destinations) or shortened(str(each.error).partition("\n")[0], _LONGEST_ERROR_IN_TABLE),
        )
        for each in result.recipes
    ]
    return [*details, *([""] if details else []), *columns([("RECIPE", "OUTCOME", "DESTINATION OR ERROR"), *rows])]

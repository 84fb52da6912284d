"""The table of routes, and picking one."""

from hubtool.checkpoints.tree import Tree
from hubtool.common.errors import InputError, did_you_mean, first_few
from hubtool.recipes.schema import Recipe
from hubtool.routes.adapter.checkpoint_route import LoraInCheckpointRoute
from hubtool.routes.adapter.route import AdapterRoute
from hubtool.routes.base import Route
from hubtool.routes.full.route import FullRoute
from hubtool.routes.image.route import ImageRoute
from hubtool.routes.other_libraries import refuse_other_libraries
from hubtool.routes.tensorflow.route import TensorFlowRoute

ROUTES: tuple[type[Route], ...] = (LoraInCheckpointRoute, AdapterRoute, TensorFlowRoute, ImageRoute, FullRoute)
ADAPTER_ROUTES = (AdapterRoute, LoraInCheckpointRoute)
ADAPTER_FAMILIES = tuple(family for route in ADAPTER_ROUTES for family in route.families)


def stated_route(recipe: Recipe) -> type[Route] | None:
    """Returns the route that the recipe names or that its keys imply, or None."""
    by_family = {family: route for route in ROUTES for family in route.families}
    if recipe.family is None:
        return ImageRoute if recipe.weights and not recipe.source.place else None
    if recipe.family not in by_family:
        hint = did_you_mean(recipe.family, by_family)
        raise InputError(f"There is no family '{recipe.family}'.{hint} The families are {', '.join(by_family)}.")
    return by_family[recipe.family]


def recognised_route(tree: Tree, *, has_base: bool) -> type[Route]:
    refuse_other_libraries(tree, has_base=has_base)
    for route in ROUTES:
        if route.recognises(tree):
            return route
    holds = "" if tree.chosen else f" It holds {first_few(tree.names) or 'no files'}."
    kinds = "; ".join(route.description for route in ROUTES)
    raise InputError(f"{tree.label} is not a checkpoint that hubtool converts.{holds} Pass one of these: {kinds}.")


def refuse_keys_of_other_routes(recipe: Recipe, route: type[Route]) -> None:
    """Refuses recipe keys that only other routes read, which would silently do nothing."""
    others = frozenset().union(*(other.recipe_keys for other in ROUTES)) - route.recipe_keys
    stated = set(recipe.stated())
    if recipe.base.place:
        stated.add("base")
    if idle := sorted(stated & others):
        raise InputError(f"{first_few(idle)} does not apply to {route.description}. Remove it.")

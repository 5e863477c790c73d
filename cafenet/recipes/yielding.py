"""Values of a bundled or stored recipe that give way to the user's, which they would ignore."""

from cafenet.recipes.reading import Flat

_OF_DRAWN_WIDTHS = {
    "space.offset",
    "supernet.budget_share",
    "supernet.pattern",
    "supernet.sandwich",
}
_OF_SCORES = {
    "search.finalists",
    "search.flops_exponent",
    "search.generations",
    "search.metric",
    "search.population",
    "search.scorer",
    "search.strategy",
    "search.trained_finalists",
    "search.width_prior",
}


def overridden(recipe: Flat, given: Flat) -> Flat:
    recipe = dict(recipe)
    if recipe.get("supernet.whole") and _OF_DRAWN_WIDTHS & given.keys():
        recipe["supernet.whole"] = False
    is_drawn = not (recipe | given).get("supernet.whole")
    has_own_strategy = recipe.get("search.strategy", "evolution") != "evolution"
    is_scored = has_own_strategy or _OF_SCORES & given.keys()
    if recipe.get("search.rank_by") == "importance" and (is_drawn or is_scored):
        recipe["search.rank_by"] = "score"
    return recipe | given

"""Write the tables of docs/recipes.md from the schema, the bundled recipes and the presets."""

import json
from collections.abc import Collection, Iterator
from itertools import chain
from typing import Annotated, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from cafenet.methods.presets import read_preset
from cafenet.recipes.reading import BUNDLED, read_recipe
from cafenet.recipes.schema import SECTIONS, SHRINK_DEFAULTS, Recipe, TrainingSettings
from experiments.harness import DOCS, generated_page

PAGE = DOCS / "recipes.md"
_BOUNDS = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}


def reference() -> str:
    return generated_page(PAGE, "experiments.recipe_reference", "\n".join(_lines()))


def _lines() -> Iterator[str]:
    yield from ("## Bundled recipes", "", "| name | model | budget |", "| --- | --- | --- |")
    for name in BUNDLED:
        recipe = read_recipe(name)
        yield f"| `{name}` | `{recipe['model']}` | {recipe.get('budget', '')} |"
    shared = {
        name: field for name, field in TrainingSettings.model_fields.items() if name != "epochs"
    }
    yield from _table(
        "Top level",
        {name: field for name, field in Recipe.model_fields.items() if name not in SECTIONS},
    )
    for section, schema in (each for each in SECTIONS.items() if each[0] != "shrink"):
        left_out = shared if issubclass(schema, TrainingSettings) else {}
        yield from _table(
            f"`[{section}]`",
            {name: field for name, field in schema.model_fields.items() if name not in left_out},
        )
    yield from _table("Also in `[supernet]`, `[retrain]` and `[trial]`", shared)
    own = {f"shrink.{name}": field for name, field in SECTIONS["shrink"].model_fields.items()}
    names = [name for name in get_args(own["shrink.preset"].annotation) if name != "auto"]
    presets = {name: read_preset(name) for name in names}
    untrained = [read_preset(name, trains=False) for name in names]
    of_presets = [key for key in own if any(key in each for each in untrained)]
    of_presets.remove("shrink.preset")
    yield from _table("Settings of `shrink`", own, of_presets)
    defaults = (
        f"`{key} = {json.dumps(each)}`" for key, each in SHRINK_DEFAULTS.items() if "." in key
    )
    yield from (
        "",
        "`shrink` also takes the top level, `latency`, and `space` without `offset` and `widen`; "
        f"on images, also `images` and `augment`. There it has {', '.join(defaults)}.",
        *("", "## Presets", "", f"| key | {' | '.join(f'`{name}`' for name in names)} |"),
        "| --- " * (1 + len(names)) + "|",
    )
    for key in of_presets:
        values, without = (
            [each.get(key, own[key].default) for each in case]
            for case in (presets.values(), untrained)
        )
        yield f"| `{key}` | {' | '.join(map(_shown, values))} |"
        if without != values:
            yield f"| the same with `epochs=0` | {' | '.join(map(_shown, without))} |"


def _shown(value: object) -> str:
    return "" if value is None else f"`{json.dumps(value)}`"


def _table(
    title: str, fields: dict[str, FieldInfo], of_presets: Collection[str] = ()
) -> Iterator[str]:
    yield from (
        "",
        f"## {title}",
        "",
        "| key | default | values | meaning |",
        "| --- | --- | --- | --- |",
    )
    for name, field in fields.items():
        default = "[by preset](#presets)" if name in of_presets else _shown(field.default)
        options = (field.annotation, *get_args(field.annotation))
        inner = (get_args(each)[1] for each in options if get_origin(each) is Annotated)
        values = [
            f"{word} {getattr(rule, bound):,}"
            for rule in chain(field.metadata, *(getattr(each, "metadata", ()) for each in inner))
            for bound, word in _BOUNDS.items()
            if hasattr(rule, bound)
        ]
        values += [str(x) for own in options if get_origin(own) is Literal for x in get_args(own)]
        meaning = " ".join((field.description or "").split())
        yield f"| `{name}` | {default} | {', '.join(values)} | {meaning} |"


if __name__ == "__main__":
    PAGE.write_text(reference())

"""Which widths a retraining is about: the run's winner, a further search's, or a file's."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from cafenet.errors import InputError, as_input_error, did_you_mean
from cafenet.hashing import digest
from cafenet.runs.folder import PROFILE, RunFolder, search_home
from cafenet.runs.widths_file import read_widths
from supernet.dimensions import Widths
from supernet.space import SearchSpace


@dataclass(frozen=True)
class Subnet:
    name: str
    widths: dict[str, int]
    """In the order of the groups."""
    origin: Literal["stages", "budget", "front", "file"]
    limits: dict[str, float] | None = None
    """Of a further search. The others have the run's."""
    profile: Path | None = None


def searched_subnets(folder: RunFolder, space: SearchSpace) -> list[Subnet]:
    """Everything that a search of this run has found, its own winner first."""
    stages, subnets = folder.stages(), []
    if len(stages) == folder.manifest()["recipe"]["search"]["stages"]:
        subnets.append(Subnet("winner", space.checked(stages[-1]["widths"]), "stages"))
    for search, record in folder.searches().items():
        profile = (
            folder.path / search_home(search) / PROFILE if "latency" in record["budget"] else None
        )
        origin: Literal["front", "budget"] = "front" if record["identity"]["front"] else "budget"
        subnets += [
            Subnet(name, space.checked(found["widths"]), origin, found["budget"], profile)
            for name, found in record["networks"].items()
        ]
    return subnets


def chosen_subnets(
    folder: RunFolder, space: SearchSpace, network: str | None, widths: Widths | Path | None
) -> list[Subnet]:
    """With neither given: the winner of each budget that was searched."""
    searched, path = searched_subnets(folder, space), folder.path
    if network and widths is not None:
        raise InputError("Give either --network or --widths, not both.")
    if widths is not None:
        with as_input_error(f"In {widths if isinstance(widths, Path) else 'widths='}"):
            whole = {group.name: group.whole for group in space.groups}
            widths = space.checked(
                read_widths(widths, whole) if isinstance(widths, Path) else widths
            )
        edited = Subnet(f"edited-{digest(widths)[:8]}", widths, "file")
        return [next((each for each in searched if each.widths == widths), edited)]
    if network == "searched":
        network = (folder.result() or {}).get("name", "winner")
    names = [each.name for each in searched]
    if network and network not in names:
        raise InputError(
            f"No search of {path} has found {network!r}. {did_you_mean(network, names)}"
        )
    chosen = [
        each for each in searched if (each.name == network if network else each.origin != "front")
    ]
    if not chosen:
        point = f" Or pick a point of the front: --network {names[0]}" if names else ""
        raise InputError(f"{path} has no winner yet. First run `cafenet search {path}`.{point}")
    return chosen

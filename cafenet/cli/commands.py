"""The commands and their options. The work is in `actions`, so that --help imports no torch."""

import sys
import warnings
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from cafenet.errors import InputError, TrainingDiverged, is_out_of_memory

_INTERRUPTED = 130
_KEPT = "Finished work is kept, and the same command continues it."

app = typer.Typer(
    help="Make a PyTorch network cheaper: `shrink` a trained one, or `run` a search from scratch. "
    "One FLOP is one multiply-add.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _option(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, show_default=False)


RecipeName = Annotated[
    str | None, typer.Argument(help="A bundled recipe or a TOML file. Options override it.")
]
Run = Annotated[Path, typer.Argument(help="A run folder.")]
_MODELS = "torchvision:NAME, timm:NAME, a Hugging Face name or folder, or file.py:factory."
Model = Annotated[str | None, _option(f"A zoo name, {_MODELS}")]
Weights = Annotated[str | None, _option("A state dict file, or 'pretrained' for the hub's.")]
_IMAGES = "digits, cifar10, cifar100, or a CIFAR folder, image folder or .npz."
Data = Annotated[str | None, _option(_IMAGES)]
OwnData = Annotated[
    str | None, _option(f"{_IMAGES} Or file.py:function, which returns your loaders.")
]
Dimensions = Annotated[str | None, _option("What may be cut: any of width,heads,depth,resolution.")]
_BUDGETS = (
    "Multiply-adds per example (30M), a share of the model's (50%), or limits by name "
    "(flops=50%,params=200k,latency=2ms)."
)
Budget = Annotated[str | None, _option(_BUDGETS)]
Profile = Annotated[str | None, _option("For a latency budget: a file from `cafenet profile`.")]
Source = Annotated[str | None, typer.Argument(help="A recipe, a run, or a Hugging Face name.")]
Out = Annotated[Path | None, _option("The run folder. The same command continues it.")]
Seed = Annotated[int | None, _option("Decides all splits, weights and draws.")]
Set = Annotated[list[str] | None, _option("KEY=VALUE of any recipe key. May repeat.", "--set")]
Quantize = Annotated[str | None, _option("int8, for an ONNX file. It is calibrated and measured.")]
Network = Annotated[
    str, typer.Option(help="searched, uniform, a size such as 25%, or a name such as front-3.")
]


def _actions() -> Any:
    from cafenet.cli import actions, process

    process.tune_process()
    return actions


@app.command()
def shrink(
    model: Annotated[str | None, _option(f"A finished run; or a zoo name, {_MODELS}")] = None,
    weights: Annotated[
        str | None, _option("A state dict file, a finished run, or 'pretrained' for the hub's.")
    ] = None,
    data: OwnData = None,
    budget: Annotated[list[str] | None, _option(f"{_BUDGETS} Repeat it for several sizes.")] = None,
    max_drop: Annotated[
        float | None, _option("The most that the metric may fall, in its own units.")
    ] = None,
    time_limit: Annotated[str | None, _option("Seconds, or a time such as 10m.")] = None,
    epochs: Annotated[int | None, _option("Passes over the data; 5 by default, or 0.")] = None,
    dimensions: Dimensions = None,
    baseline: Annotated[bool, _option("Also train the uniform network.", "--baseline")] = False,
    export: Annotated[
        list[Path] | None, _option("Also write this .onnx, .pt2 or .safetensors file. May repeat.")
    ] = None,
    quantize: Quantize = None,
    profile: Profile = None,
    out: Out = None,
    seed: Seed = None,
    assignments: Set = None,
) -> None:
    """Make a trained model cheaper, and measure it before and after."""
    actions = _actions()
    settings = {
        "shrink.max_drop": max_drop,
        "shrink.time_limit": time_limit,
        "shrink.epochs": epochs,
        "space.dimensions": dimensions,
        "latency.profile": profile,
    }
    given = actions.overrides(
        assignments,
        model=model,
        weights=weights,
        data=data,
        budget=budget or None,
        seed=seed,
        **settings,
    )
    actions.shrink(given, out, baseline, export or [], quantize)


def _searching_command(name: str, text: str) -> None:
    @app.command(name, help=text)
    def command(
        recipe: RecipeName = None,
        model: Model = None,
        weights: Weights = None,
        data: OwnData = None,
        budget: Budget = None,
        dimensions: Dimensions = None,
        baseline: Annotated[
            bool | None,
            _option("Whether to train the uniform network too.", "--baseline/--no-baseline"),
        ] = None,
        profile: Profile = None,
        out: Out = None,
        seed: Seed = None,
        assignments: Set = None,
    ) -> None:
        actions = _actions()
        given = actions.overrides(
            assignments, model=model, weights=weights, data=data, budget=budget, seed=seed
        )
        settings = {"space.dimensions": dimensions, "retrain.uniform": baseline}
        given |= actions.overrides(None, **settings) | actions.latency_overrides(profile=profile)
        getattr(actions, name)(recipe, given, out)


_searching_command("run", "Train a supernet, search its widths, and retrain the winner.")
_searching_command("train", "Train the first supernet, and stop.")


@app.command()
def search(
    run: Run,
    budget: Budget = None,
    front: Annotated[
        bool, _option("Find the Pareto front of score against cost.", "--front")
    ] = False,
    profile: Profile = None,
    model: Model = None,
    data: OwnData = None,
    assignments: Set = None,
) -> None:
    """Search all stages of a run; or, with --budget or --front, its first supernet once more."""
    actions = _actions()
    given = actions.overrides(assignments, model=model, data=data, budget=budget)
    actions.search(run, given | actions.latency_overrides(profile=profile), front)


@app.command()
def retrain(
    run: Run,
    network: Annotated[
        str | None, _option("Only this network of a search, such as front-3.")
    ] = None,
    widths: Annotated[Path | None, _option("A widths file to train instead.")] = None,
    model: Model = None,
    data: OwnData = None,
    assignments: Set = None,
) -> None:
    """Retrain the winner of each searched budget, and the uniform network of the same cost."""
    actions = _actions()
    actions.retrain(run, network, widths, actions.overrides(assignments, model=model, data=data))


@app.command()
def inspect(
    recipe: Source = None,
    model: Model = None,
    data: Data = None,
    dimensions: Dimensions = None,
    assignments: Set = None,
) -> None:
    """Show a model's width groups, bins, frozen layers and reachable FLOPs."""
    actions = _actions()
    settings = {"model": model, "data": data, "space.dimensions": dimensions}
    actions.inspect(recipe, actions.overrides(assignments, **settings))


@app.command()
def profile(
    recipe: Source = None,
    model: Model = None,
    data: Data = None,
    runtime: Annotated[str | None, _option("pytorch (the default) or onnxruntime.")] = None,
    batch_size: Annotated[int | None, _option("Examples in a pass; 1 by default.")] = None,
    threads: Annotated[int | None, _option("CPU threads; by default the runtime's.")] = None,
    out: Annotated[Path, typer.Option(help="The file to write.")] = Path("latency.json"),
    assignments: Set = None,
) -> None:
    """Time a model's widths on this machine, for latency budgets on any machine."""
    actions = _actions()
    given = actions.overrides(assignments, model=model, data=data)
    given |= actions.latency_overrides(runtime=runtime, batch_size=batch_size, threads=threads)
    actions.profile(recipe, given, out)


@app.command()
def evaluate(
    target: Annotated[Path, typer.Argument(help="A run folder, or an exported file.")],
    data: OwnData = None,
    model: Model = None,
    network: Network = "searched",
) -> None:
    """Measure a run or an export."""
    _actions().evaluate(target, data, model, network)


@app.command()
def export(
    run: Run,
    file_format: Annotated[
        str | None, _option("onnx (the default), pt2 or safetensors.", "--format")
    ] = None,
    out: Annotated[Path | None, _option("The file. By default, in the run folder.")] = None,
    model: Model = None,
    network: Network = "searched",
    quantize: Quantize = None,
    data: Annotated[
        str | None, _option("For --quantize, where the run does not know it: as for `shrink`.")
    ] = None,
) -> None:
    """Write a finished network to a file, and check that file against PyTorch."""
    _actions().export(run, file_format, out, model, network, quantize, data)


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(help="One run folder, or several to compare.")],
    out: Annotated[
        Path | None, _option("By default, report.html in the run, or comparison.html.")
    ] = None,
    model: Annotated[str | None, _option("Accepted like everywhere; a report needs none.")] = None,
) -> None:
    """Draw a run's report again, or compare runs."""
    _actions().report(runs, out)


@app.command()
def scale(
    recipe: RecipeName = None,
    model: Annotated[str | None, _option("A zoo name, or a finished run of a zoo model.")] = None,
    data: Data = None,
    bases: Annotated[str | None, _option("alpha,beta,gamma, in place of the grid search.")] = None,
    phi: Annotated[str | None, _option("The members to list, such as 0,1,2.5.")] = None,
    budget: Annotated[
        str | None, _option("Find the largest member within flops and params.")
    ] = None,
    memory: Annotated[str | None, _option("Or within this training memory, such as 8GB.")] = None,
    out: Out = None,
    seed: Seed = None,
    assignments: Set = None,
) -> None:
    """Find how to scale depth, width and resolution together, and name the scaled models."""
    given = _actions().overrides(assignments, model=model, data=data, seed=seed)
    from cafenet.cli import design_actions

    design_actions.scale(recipe, given, out, bases, phi, budget, memory)


@app.command()
def cells(
    recipe: RecipeName = None,
    model: Annotated[str | None, _option("The children's stack, such as nasnet@n=2,p=192.")] = None,
    data: Data = None,
    out: Out = None,
    seed: Seed = None,
    assignments: Set = None,
) -> None:
    """Search NASNet's normal and reduction cell, by training child networks."""
    given = _actions().overrides(assignments, model=model, data=data, seed=seed)
    from cafenet.cli import design_actions

    design_actions.cells(recipe, given, out)


def run_command_line(arguments: list[str] | None = None) -> None:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            app(arguments, prog_name="cafenet")
    except InputError as error:
        _fail(str(error), 2)
    except TrainingDiverged as error:
        _fail(str(error), 1)
    except SystemExit as stop:
        if stop.code == _INTERRUPTED:
            print(f"Interrupted. {_KEPT}", file=sys.stderr)
        raise
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        _fail(
            "There is not enough memory. Lower the batch_size of the phase that stopped, "
            "images.size or images.memory_gb.",
            1,
        )
    except OSError as error:
        _fail(f"{error}. {_KEPT}", 1)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"Warning: {message}", file=sys.stderr)


def _fail(message: str, status: int) -> NoReturn:
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(status)

"""Try a training step, so that what fails does so before any training."""


from cafenet.engine.hardware import Hardware
from cafenet.engine.steps import PlainStep
from cafenet.errors import InputError, as_input_error
from cafenet.methods.distillation import Teacher
from cafenet.recipes.schema import ShrinkRecipe
from cafenet.seeding import seeded
from cafenet.tasks.batch import bytes_in, upcast
from cafenet.tasks.dry_run import working_copy
from cafenet.tasks.task import Task
from supernet.network import Supernet


def tried_hardware(recipe: ShrinkRecipe, net: Supernet, task: Task) -> Hardware:
    """Also tries a step in train mode, where the smallest batch may be too small for batch norm."""
    settings, model = recipe.shrink, net.model
    batch = min(
        [*task.calibration, *upcast(task.train.odd_batches())],
        key=lambda each: (task.inputs(model, each).batch_size(), bytes_in(each)),
    )
    example = task.inputs(model, task.calibration[0])
    # Detectors hold boxes in their features' type, and bf16 rounds pixel 600 to a multiple of 4.
    precision = "fp32" if recipe.precision == "auto" and example.is_listed() else recipe.precision
    hardware = Hardware.choose(recipe.device, precision).suited_to(
        model, example, lambda placed: task.forward(placed, task.calibration[0]).loss
    )
    if settings.epochs:
        student = working_copy(model, hardware.device)
        task.eval_mode(model)
        with hardware.training(student), hardware.bf16_matmul(), seeded(0):
            problem = (
                "The model or its loss fails in train mode on a batch of `train`. If the last "
                "one is too small, set drop_last=True. The cause"
            )
            with as_input_error(problem, Exception):
                if not PlainStep(student, task)(batch).requires_grad:
                    raise InputError("The loss depends on no parameter that has requires_grad.")
            with as_input_error(
                "The outputs cannot be distilled, so set shrink.distill=0", Exception
            ):
                if settings.distill and task.outputs.class_dim is not None:
                    teacher = Teacher(net, task, settings.model_copy(update={"distill_on": "all"}))
                    teacher.step(student, net.width.layout, [])(batch)
    return hardware

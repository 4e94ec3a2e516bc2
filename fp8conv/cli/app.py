"""The commands. Each imports what it needs, so that --help is quick."""

import atexit
import gc
import os
import sys
from typing import Any, NoReturn

import click

from fp8conv.cli import options
from fp8conv.cli.driver import wake_driver
from fp8conv.cli.session import INTERRUPTED, MACHINE_FAILED, finish, session, show


def _help(context: click.Context, option: click.Parameter, wanted: bool) -> None:
    if wanted and not context.resilient_parsing:
        show(context.get_help())
        context.exit()


class _Command(click.Command):
    def get_help_option(self, ctx: click.Context) -> click.Option | None:
        """click's own would exit with 1, that a check failed, if the help cannot be written."""
        if option := super().get_help_option(ctx):
            option.callback = _help
        return option


class _Commands(_Command, click.Group):
    command_class = _Command

    def list_commands(self, ctx: click.Context) -> list[str]:
        """Help lists them as they are defined here, and not by the alphabet."""
        return list(self.commands)


def _recipe_names(context: click.Context, option: click.Parameter, typed: str) -> list[str]:
    from fp8conv.recipes.recipe import built_in_recipes

    return [name for name in built_in_recipes() if name.startswith(typed)]


def _version(context: click.Context, option: click.Parameter, wanted: bool) -> None:
    if wanted:
        from fp8conv.cli.text import version_text

        show(version_text())
        context.exit()


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_version,
    help="Show the version, CPU and GPUs.",
)
def app() -> None:
    """Convert safetensors checkpoints to FP8, INT8 or FP4, and verify the result.

    \b
    Examples:
      fp8conv quantize Qwen/Qwen3-8B qwen-fp8
      fp8conv verify qwen-fp8 --source Qwen/Qwen3-8B

    Exit status: 0 done; 1 a check failed; 2 bad arguments, recipe or input; 3 the disk, GPU or
    network failed; 130 interrupted.
    """


@app.command(
    params=[
        options.SOURCE,
        options.DESTINATION,
        click.Option(
            ["--recipe", "-r"],
            metavar="RECIPE",
            shell_complete=_recipe_names,
            help="A built-in name or a YAML file. The default is fp8-channel, or diffusers-fp8 "
            "for a diffusers model.",
        ),
        click.Option(
            ["--target"],
            metavar="NAME",
            help="Write this dialect instead of the recipe's, such as modelopt or raw.",
        ),
        options.ADAPTER,
        click.Option(
            ["--fit"],
            is_flag=True,
            help="Run the model, and choose the codes that keep its outputs.",
        ),
        click.Option(
            ["--card"],
            is_flag=True,
            help="Add the base model, recipe and figures to the model card.",
        ),
        options.DRY_RUN,
        options.MIN_SQNR,
        options.TEXT,
        options.TOKENS,
        options.SEED,
        *options.WRITING,
        options.REPORT,
        options.JSON,
        options.QUIET,
    ]
)
def quantize(json: bool, quiet: bool, **given: Any) -> None:
    """Quantize a checkpoint, or requantize one that is quantized.

    Run the same command again to resume after an interruption.

    \b
    Examples:
      fp8conv quantize Qwen/Qwen3-8B qwen-fp8
      fp8conv quantize Qwen/Qwen3-8B qwen-fp4 -r nvfp4 --fit
      fp8conv quantize Qwen/Qwen3-8B release --adapter ./lora --card
      fp8conv quantize ./model out -r fp8-block --min-sqnr 30 --json
      fp8conv quantize flux.safetensors flux-fp8.safetensors -r comfyui-fp8
    """
    with session(json, quiet) as progress:
        wake_driver(given["device"], given["ray"])
        from fp8conv.commands.convert import quantize

        summary = quantize(**given, progress=progress)
    finish(summary, json, quiet)


@app.command(
    params=[
        options.PATH,
        click.Option(["--source"], metavar="SRC", help="Compare each tensor with this original."),
        options.ADAPTER,
        options.MIN_SQNR,
        click.Option(
            ["--logits"],
            is_flag=True,
            help="Also run both models, compare their outputs and rank the layers.",
        ),
        options.TEXT,
        options.TOKENS,
        click.Option(
            ["--max-kl"],
            type=float,
            metavar="X",
            help="Fail above this KL divergence; default 0.1.",
        ),
        click.Option(
            ["--min-top1"], type=float, metavar="X", help="Fail below this agreement; default 0.5."
        ),
        click.Option(
            ["--max-perplexity-ratio"],
            type=float,
            metavar="X",
            help="Fail above this times the source's; default 1.15.",
        ),
        options.DEVICE,
        options.WORKERS,
        options.REVISION,
        options.RAY,
        options.REPORT,
        options.JSON,
        options.QUIET,
    ]
)
def verify(json: bool, quiet: bool, **given: Any) -> None:
    """Check a quantized checkpoint, ours or not.

    \b
    Examples:
      fp8conv verify qwen-fp8
      fp8conv verify qwen-fp8 --source Qwen/Qwen3-8B --min-sqnr 30 --logits
    """
    with session(json, quiet) as progress:
        wake_driver(given["device"], given["ray"])
        from fp8conv.commands.verify import verify

        verdict = verify(**given, progress=progress)
    finish(verdict, json, quiet and verdict.ok)
    sys.exit(0 if verdict.ok else 1)


@app.command(
    params=[
        options.SOURCE,
        options.DESTINATION,
        click.Option(
            ["--dtype"], default="bf16", show_default=True, metavar="TYPE", help="bf16, f16 or f32."
        ),
        options.DRY_RUN,
        *options.WRITING,
        options.JSON,
        options.QUIET,
    ]
)
def dequantize(json: bool, quiet: bool, **given: Any) -> None:
    """Turn a quantized checkpoint back into a plain one.

    \b
    Example:
      fp8conv dequantize deepseek-ai/DeepSeek-V3 deepseek-bf16
    """
    with session(json, quiet) as progress:
        wake_driver(given["device"], given["ray"])
        from fp8conv.commands.convert import dequantize

        summary = dequantize(**given, progress=progress)
    finish(summary, json, quiet)


@app.command(params=[options.PATH, options.REVISION, options.JSON])
def inspect(json: bool, **given: Any) -> None:
    """Show what a checkpoint holds, from its headers.

    \b
    Example:
      fp8conv inspect Qwen/Qwen3-8B-FP8
    """
    with session(json, quiet=True):
        from fp8conv.commands.inspect import inspect

        inspection = inspect(**given)
    finish(inspection, json, quiet=False)


@app.command(
    short_help="Measure the scales for static activations.",
    params=[
        options.SOURCE,
        click.Argument(["output"], metavar="OUT", help="The .safetensors file to write."),
        options.ADAPTER,
        options.TEXT,
        options.TOKENS,
        options.SEED,
        click.Option(
            ["--dtype"],
            default="e4m3",
            show_default=True,
            metavar="TYPE",
            help="What activations become: e4m3 or int8.",
        ),
        options.DEVICE,
        options.OVERWRITE,
        options.REVISION,
        options.JSON,
        options.QUIET,
    ],
)
def calibrate(json: bool, quiet: bool, **given: Any) -> None:
    """Measure activation scales, for a recipe's `activations: {static: OUT}`.

    \b
    Example:
      fp8conv calibrate ./model scales.safetensors --text sample.txt
    """
    with session(json, quiet) as progress:
        from fp8conv.commands.calibrate import calibrate

        calibration = calibrate(**given, progress=progress)
    finish(calibration, json, quiet)


@app.command(
    short_help="List the built-in recipes, or print one.",
    params=[
        click.Argument(
            ["name"], required=False, shell_complete=_recipe_names, help="Print this one as YAML."
        ),
        options.JSON,
    ],
)
def recipes(name: str | None, json: bool) -> None:
    """List the built-in recipes, or print one to start your own from.

    \b
    Example:
      fp8conv recipes fp8-block > mine.yaml
    """
    with session(json, quiet=True):
        from fp8conv.cli.text import recipes_text

        text = recipes_text(name, json)
    show(text)


@app.command(params=[click.Argument(["of"], metavar="recipe|manifest")])
def schema(of: str) -> None:
    """Print the JSON Schema of recipes or of manifests.

    \b
    Example:
      fp8conv schema recipe > recipe.schema.json
    """
    with session(json=False, quiet=True):
        from fp8conv.cli.text import schema_text

        text = schema_text(of)
    show(text)


def main() -> None:
    """It exits without Python's clean-up, as workers may be stuck or hold gigabytes to free."""
    gc.set_threshold(500_000)  # Plans have many small objects, and make almost no garbage.
    status = MACHINE_FAILED  # Unless the command gives one.
    atexit.register(lambda: _exit_now(status))  # It runs after any that libraries register later.
    # For an interrupt or a fault, click and Python would exit with 1: that a check failed.
    try:
        app(prog_name="fp8conv", standalone_mode=False)
        status = 0
    except SystemExit as leaving:
        status = leaving.code if isinstance(leaving.code, int) else 0
    except click.UsageError as error:
        status = error.exit_code
        error.show()
    except (click.Abort, KeyboardInterrupt):
        status = INTERRUPTED
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
    if not {"transformers", "ray"} & sys.modules.keys():  # They have processes and files to tidy.
        _exit_now(status)


def _exit_now(status: int) -> NoReturn:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            status = status or MACHINE_FAILED
    os._exit(status)

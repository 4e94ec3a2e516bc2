"""The commands and their options. Each imports what it needs, so that --help is quick."""

import atexit
import gc
import os
import sys
import traceback
from typing import Annotated, NoReturn

import typer

from fp8conv.cli.session import INTERRUPTED, MACHINE_FAILED, finish, session, show

app = typer.Typer(
    help="""Convert safetensors checkpoints to FP8, INT8 or FP4, and verify the result.

    \b
    Examples:
      fp8conv quantize Qwen/Qwen3-8B qwen-fp8
      fp8conv verify qwen-fp8 --source Qwen/Qwen3-8B

    Exit status: 0 done; 1 a check failed; 2 bad arguments, recipe or input; 3 the disk, GPU or
    network failed; 130 interrupted.""",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _recipe_names() -> list[str]:
    from fp8conv.recipes.recipe import built_in_recipes

    return list(built_in_recipes())


_CHECKPOINT = (
    "A folder, a .safetensors or torch file, a Hub model (owner/name) or a URL such as s3://..."
)
Source = Annotated[str, typer.Argument(metavar="SRC", help=_CHECKPOINT)]
Checkpoint = Annotated[str, typer.Argument(metavar="PATH", help=_CHECKPOINT)]
Destination = Annotated[
    str, typer.Argument(metavar="DST", help="A new or empty folder, a .safetensors file or a URL.")
]
Adapter = Annotated[
    str | None,
    typer.Option(
        metavar="PATH", help="Merge this PEFT LoRA into the source: a folder, a Hub id or a URL."
    ),
]
Device = Annotated[
    str, typer.Option("--device", metavar="DEVICE", help="auto, cpu, cuda or cuda:0,1.")
]
Workers = Annotated[
    int | None, typer.Option(metavar="N", help="Threads; by default one per core, up to 16.")
]
ShardSize = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE",
        help="Such as 2GB; by default a sixteenth of the output, within 512MB to 5GB.",
    ),
]
NoSync = Annotated[
    bool, typer.Option("--no-sync", help="Do not wait for the output to reach the disk.")
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace an output that fp8conv wrote there.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print the plan and write nothing.")]
Revision = Annotated[
    str | None, typer.Option(metavar="REV", help="A Hub model's branch, tag or commit.")
]
Ray = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Run on this Ray cluster; 'local' starts one.")
]
MinSqnr = Annotated[
    float | None, typer.Option(metavar="DB", help="Fail if any tensor's SQNR is lower.")
]
Report = Annotated[
    str | None,
    typer.Option(metavar="FILE.html", help="Also write a page with a heat map of the error."),
]
Include = Annotated[
    list[str] | None,
    typer.Option(metavar="GLOB", help="Also copy these files of the source. May be repeated."),
]
Exclude = Annotated[
    list[str] | None,
    typer.Option(metavar="GLOB", help="Do not copy these files of the source. May be repeated."),
]
Text = Annotated[
    list[str] | None,
    typer.Option(
        metavar="FILE",
        help="Text to run the model on: UTF-8, or JSON Lines with text, messages or input_ids. "
        "May be repeated.",
    ),
]
Tokens = Annotated[int | None, typer.Option(metavar="N", help="Run the model on so many tokens.")]
Seed = Annotated[
    int, typer.Option(metavar="N", help="For the text that the model writes if there is no --text.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Print nothing but problems.")]


def _version(wanted: bool) -> None:
    if wanted:
        from fp8conv.cli.text import version_text

        show(version_text())
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_version, is_eager=True, help="Show the version, CPU and GPUs."
        ),
    ] = False,
) -> None:
    pass


@app.command()
def quantize(
    source: Source,
    destination: Destination,
    recipe: Annotated[
        str | None,
        typer.Option(
            "--recipe",
            "-r",
            metavar="RECIPE",
            autocompletion=_recipe_names,
            help="A built-in name or a YAML file. The default is fp8-channel, or diffusers-fp8 "
            "for a diffusers model.",
        ),
    ] = None,
    target: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Write this dialect instead of the recipe's, such as modelopt or raw.",
        ),
    ] = None,
    adapter: Adapter = None,
    fit: Annotated[
        bool,
        typer.Option("--fit", help="Run the model, and choose the codes that keep its outputs."),
    ] = False,
    card: Annotated[
        bool,
        typer.Option("--card", help="Add the base model, recipe and figures to the model card."),
    ] = False,
    dry_run: DryRun = False,
    min_sqnr: MinSqnr = None,
    text: Text = None,
    tokens: Tokens = None,
    seed: Seed = 0,
    device: Device = "auto",
    workers: Workers = None,
    max_shard_size: ShardSize = None,
    include: Include = None,
    exclude: Exclude = None,
    no_sync: NoSync = False,
    overwrite: Overwrite = False,
    revision: Revision = None,
    ray: Ray = None,
    report: Report = None,
    json: Json = False,
    quiet: Quiet = False,
) -> None:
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
        from fp8conv.commands.convert import quantize

        summary = quantize(
            source,
            destination,
            recipe,
            target=target,
            adapter=adapter,
            fit=fit,
            card=card,
            report=report,
            min_sqnr=min_sqnr,
            text=text,
            tokens=tokens,
            seed=seed,
            dry_run=dry_run,
            device=device,
            workers=workers,
            max_shard_size=max_shard_size,
            include=include or (),
            exclude=exclude or (),
            sync=not no_sync,
            overwrite=overwrite,
            revision=revision,
            ray=ray,
            progress=progress,
        )
    finish(summary, json, quiet)


@app.command()
def verify(
    path: Checkpoint,
    source: Annotated[
        str | None, typer.Option(metavar="SRC", help="Compare each tensor with this original.")
    ] = None,
    adapter: Adapter = None,
    min_sqnr: MinSqnr = None,
    logits: Annotated[
        bool,
        typer.Option(
            "--logits", help="Also run both models, compare their outputs and rank the layers."
        ),
    ] = False,
    text: Text = None,
    tokens: Tokens = None,
    max_kl: Annotated[
        float | None, typer.Option(metavar="X", help="Fail above this KL divergence; default 0.1.")
    ] = None,
    min_top1: Annotated[
        float | None, typer.Option(metavar="X", help="Fail below this agreement; default 0.5.")
    ] = None,
    max_perplexity_ratio: Annotated[
        float | None,
        typer.Option(metavar="X", help="Fail above this times the source's; default 1.15."),
    ] = None,
    device: Device = "auto",
    workers: Workers = None,
    revision: Revision = None,
    ray: Ray = None,
    report: Report = None,
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Check a quantized checkpoint, ours or not.

    \b
    Examples:
      fp8conv verify qwen-fp8
      fp8conv verify qwen-fp8 --source Qwen/Qwen3-8B --min-sqnr 30 --logits
    """
    with session(json, quiet) as progress:
        from fp8conv.commands.verify import verify

        verdict = verify(
            path,
            source,
            min_sqnr=min_sqnr,
            adapter=adapter,
            report=report,
            logits=logits,
            text=text,
            tokens=tokens,
            max_kl=max_kl,
            min_top1=min_top1,
            max_perplexity_ratio=max_perplexity_ratio,
            device=device,
            workers=workers,
            revision=revision,
            ray=ray,
            progress=progress,
        )
    finish(verdict, json, quiet and verdict.ok)
    raise typer.Exit(0 if verdict.ok else 1)


@app.command()
def dequantize(
    source: Source,
    destination: Destination,
    dtype: Annotated[str, typer.Option(metavar="TYPE", help="bf16, f16 or f32.")] = "bf16",
    dry_run: DryRun = False,
    device: Device = "auto",
    workers: Workers = None,
    max_shard_size: ShardSize = None,
    include: Include = None,
    exclude: Exclude = None,
    no_sync: NoSync = False,
    overwrite: Overwrite = False,
    revision: Revision = None,
    ray: Ray = None,
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Turn a quantized checkpoint back into a plain one.

    \b
    Example:
      fp8conv dequantize deepseek-ai/DeepSeek-V3 deepseek-bf16
    """
    with session(json, quiet) as progress:
        from fp8conv.commands.convert import dequantize

        summary = dequantize(
            source,
            destination,
            dtype,
            dry_run=dry_run,
            device=device,
            workers=workers,
            max_shard_size=max_shard_size,
            include=include or (),
            exclude=exclude or (),
            sync=not no_sync,
            overwrite=overwrite,
            revision=revision,
            ray=ray,
            progress=progress,
        )
    finish(summary, json, quiet)


@app.command()
def inspect(path: Checkpoint, revision: Revision = None, json: Json = False) -> None:
    """Show what a checkpoint holds, from its headers.

    \b
    Example:
      fp8conv inspect Qwen/Qwen3-8B-FP8
    """
    with session(json, quiet=True):
        from fp8conv.commands.inspect import inspect

        inspection = inspect(path, revision=revision)
    finish(inspection, json, quiet=False)


@app.command()
def calibrate(
    source: Source,
    output: Annotated[str, typer.Argument(metavar="OUT", help="The .safetensors file to write.")],
    adapter: Adapter = None,
    text: Text = None,
    tokens: Tokens = None,
    seed: Seed = 0,
    dtype: Annotated[
        str, typer.Option(metavar="TYPE", help="What activations become: e4m3 or int8.")
    ] = "e4m3",
    device: Device = "auto",
    overwrite: Overwrite = False,
    revision: Revision = None,
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Measure activation scales, for a recipe's `activations: {static: OUT}`.

    \b
    Example:
      fp8conv calibrate ./model scales.safetensors --text sample.txt
    """
    with session(json, quiet) as progress:
        from fp8conv.commands.calibrate import calibrate

        calibration = calibrate(
            source,
            output,
            text,
            tokens=tokens,
            seed=seed,
            adapter=adapter,
            dtype=dtype,
            device=device,
            overwrite=overwrite,
            revision=revision,
            progress=progress,
        )
    finish(calibration, json, quiet)


@app.command()
def recipes(
    name: Annotated[
        str | None,
        typer.Argument(
            metavar="[NAME]", autocompletion=_recipe_names, help="Print this one as YAML."
        ),
    ] = None,
    json: Json = False,
) -> None:
    """List the built-in recipes, or print one to start your own from.

    \b
    Example:
      fp8conv recipes fp8-block > mine.yaml
    """
    with session(json, quiet=True):
        from fp8conv.cli.text import recipes_text

        text = recipes_text(name, json)
    show(text)


@app.command()
def schema(of: Annotated[str, typer.Argument(metavar="recipe|manifest")]) -> None:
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
    try:
        app(prog_name="fp8conv")  # It always raises.
    except SystemExit as leaving:
        status = leaving.code if isinstance(leaving.code, int) else 0
    except Exception:  # Python would exit with 1, which means that a check failed.
        traceback.print_exc()
    except KeyboardInterrupt:
        status = INTERRUPTED
    if not {"transformers", "ray"} & sys.modules.keys():  # They have processes and files to tidy.
        _exit_now(status)


def _exit_now(status: int) -> NoReturn:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            status = status or MACHINE_FAILED
    os._exit(status)

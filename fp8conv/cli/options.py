"""The arguments and options that several commands share.

Each has the name of the Python functions' parameter, so that a command can pass them all on.
"""

import click

_CHECKPOINT = (
    "A folder, a .safetensors or torch file, a Hub model (owner/name) or a URL such as s3://..."
)
SOURCE = click.Argument(["source"], metavar="SRC", help=_CHECKPOINT)
PATH = click.Argument(["path"], help=_CHECKPOINT)
DESTINATION = click.Argument(
    ["destination"], metavar="DST", help="A new or empty folder, a .safetensors file or a URL."
)

ADAPTER = click.Option(
    ["--adapter"],
    metavar="PATH",
    help="Merge this PEFT LoRA into the source: a folder, a Hub id or a URL.",
)
DRY_RUN = click.Option(["--dry-run"], is_flag=True, help="Print the plan and write nothing.")
MIN_SQNR = click.Option(
    ["--min-sqnr"], type=float, metavar="DB", help="Fail if any tensor's SQNR is lower."
)
TEXT = click.Option(
    ["--text"],
    multiple=True,
    metavar="FILE",
    help="Text to run the model on: UTF-8, or JSON Lines with text, messages or input_ids. "
    "May be repeated.",
)
TOKENS = click.Option(["--tokens"], type=int, metavar="N", help="Run the model on so many tokens.")
SEED = click.Option(
    ["--seed"],
    default=0,
    show_default=True,
    metavar="N",
    help="For the text that the model writes without --text.",
)
DEVICE = click.Option(
    ["--device"],
    default="auto",
    show_default=True,
    metavar="DEVICE",
    help="auto, cpu, cuda or cuda:0,1.",
)
WORKERS = click.Option(
    ["--workers"], type=int, metavar="N", help="Threads; by default one per core, up to 16."
)
MAX_SHARD_SIZE = click.Option(
    ["--max-shard-size"],
    metavar="SIZE",
    help="Such as 2GB; by default a sixteenth of the output, within 512MB to 5GB.",
)
INCLUDE = click.Option(
    ["--include"],
    multiple=True,
    metavar="GLOB",
    help="Also copy these files of the source. May be repeated.",
)
EXCLUDE = click.Option(
    ["--exclude"],
    multiple=True,
    metavar="GLOB",
    help="Do not copy these files of the source. May be repeated.",
)
SYNC = click.Option(
    ["--sync/--no-sync"],
    default=True,
    help="Whether to wait for the output to reach the disk, which is the default.",
)
OVERWRITE = click.Option(
    ["--overwrite"], is_flag=True, help="Replace an output that fp8conv wrote there."
)
REVISION = click.Option(["--revision"], metavar="REV", help="A Hub model's branch, tag or commit.")
RAY = click.Option(
    ["--ray"], metavar="ADDRESS", help="Run on this Ray cluster; 'local' starts one."
)
REPORT = click.Option(
    ["--report"], metavar="FILE.html", help="Also write a page with a heat map of the error."
)
JSON = click.Option(["--json"], is_flag=True, help="Print one JSON document.")
QUIET = click.Option(["--quiet", "-q"], is_flag=True, help="Print nothing but problems.")

# What every conversion takes.
WRITING = [DEVICE, WORKERS, MAX_SHARD_SIZE, INCLUDE, EXCLUDE, SYNC, OVERWRITE, REVISION, RAY]

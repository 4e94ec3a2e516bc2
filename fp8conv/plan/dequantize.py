"""The jobs and the config of a dequantization."""

from collections import defaultdict

from fp8conv.architectures.experts import SingleExpert, Stack, parse_single
from fp8conv.architectures.families import Family
from fp8conv.checkpoint.header import Output
from fp8conv.checkpoint.source import Checkpoint
from fp8conv.checkpoint.weights import Weight
from fp8conv.dialects.config import plain_config, with_dtype
from fp8conv.dialects.padding import refuse_padded_weights
from fp8conv.dialects.plain import PLAIN
from fp8conv.dialects.reading import Contents
from fp8conv.errors import InputError
from fp8conv.formats.format import ceil_div
from fp8conv.plan.conversion import Conversion
from fp8conv.plan.dropped import dropped_scales_notes
from fp8conv.plan.jobs import Item, Job, plain_job
from fp8conv.plan.operations import Cast
from fp8conv.plan.values import Values, concatenated, in_file, transposed

CONFIG_DTYPES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32"}
DECODED, RESTACKED = "decoded", "restacked"  # The manifest gives these as reasons for keeping.

_Singles = dict[SingleExpert, Weight]


def plan_dequantize(source: Checkpoint, contents: Contents, dtype: str) -> Conversion:
    if dtype not in CONFIG_DTYPES:
        raise InputError(f"dtype must be one of {', '.join(CONFIG_DTYPES)}, not '{dtype}'")
    if not any(weight.encoding for weight in contents.weights.values()):
        raise InputError(f"{source} has no quantized weights, so there is nothing to dequantize")
    refuse_padded_weights(source, contents.weights)
    configs = {}
    if source.config is not None:
        config = plain_config(source.config, contents.weights)
        configs[source.config_name] = with_dtype(config, CONFIG_DTYPES[dtype])
    jobs = plain_jobs(contents.weights, Family(source.config), dtype.upper())
    return Conversion(
        operation="dequantize",
        dialect=PLAIN,
        jobs=jobs,
        configs=configs,
        dtype=dtype,
        notes=dropped_scales_notes(contents),
    )


def plain_jobs(weights: dict[str, Weight], family: Family, dtype: str) -> list[Job]:
    """Experts are stacked again if transformers loads the unquantized model in no other form."""
    restacks = "transposed" in family.stack_forms or family.never_split
    tail_of = {each: tail for tail, held in family.stack_naming.items() for each in held}
    layers: dict[str, _Singles] = defaultdict(dict)
    jobs: dict[str, Job | None] = {}
    for name, weight in weights.items():
        if restacks and len(weight.shape) == 2 and (single := parse_single(name)):
            layers[single.layer][single] = weight
            jobs[single.layer + tail_of[single.projection]] = None  # It holds the stack's place.
        else:
            kept = DECODED if weight.encoding else "unquantized in the source"
            jobs[name] = plain_job(weight, dtype, kept)
    for layer, singles in layers.items():
        is_transposed = _stacks_transposed(next(iter(singles.values())), family)
        for tail in family.stack_naming:
            jobs[layer + tail] = _stack_job(Stack(layer, tail), singles, dtype, is_transposed)
    return [job for job in jobs.values() if job]


def _stacks_transposed(example: Weight, family: Family) -> bool:
    """transformers tells the two forms apart by shape, and takes a square stack for [out, in]."""
    shorter, longer = sorted(example.shape)
    makes_a_square_stack = longer in (shorter, 2 * shorter)
    if makes_a_square_stack and "rows" in family.stack_forms:
        return False
    return "transposed" in family.stack_forms


def _stack_job(stack: Stack, singles: _Singles, dtype: str, is_transposed: bool) -> Job:
    layer, name, projections = stack.layer, stack.layer + stack.tail, stack.naming[stack.tail]
    count = ceil_div(len(singles), 3)  # Each expert has three weights.
    wanted = [SingleExpert(layer, number, p) for number in range(count) for p in projections]
    weights = [singles[single] for single in wanted if single in singles]
    pieces = [in_file(weight, dtype) for weight in weights]
    kinds = {(type(piece), piece.rows, piece.cols, piece.dtype) for piece in pieces}
    some_are_columnwise = any(w.encoding and w.encoding.format.transposed for w in weights)
    if len(weights) < len(wanted) or len(kinds) != 1 or some_are_columnwise:
        raise InputError(f"cannot stack {name}: its experts are incomplete or stored differently")

    per_expert, matrices = len(projections), list[Values](pieces)
    shape = (count, per_expert * pieces[0].rows, pieces[0].cols)
    if is_transposed:
        starts = range(0, len(pieces), per_expert)
        matrices = [transposed(concatenated(pieces[i : i + per_expert])) for i in starts]
        shape = (count, shape[2], shape[1])
    operation = Cast(tuple(matrices), Output(name, pieces[0].dtype, shape))
    return Job(tuple(weights), (Item(name, shape, (operation,), kept=RESTACKED),))

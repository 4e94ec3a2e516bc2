"""Experts that are stacked in 3-D tensors, and the per-expert form that loaders take quantized."""

import re
from collections import defaultdict
from collections.abc import Iterator

from fp8conv.checkpoint.header import Output
from fp8conv.checkpoint.weights import Weight
from fp8conv.errors import InputError
from fp8conv.planning.families import Family
from fp8conv.planning.plan import Job, Product, plain_job

GATE_UP, DOWN = "experts.gate_up_proj", "experts.down_proj"
_SINGLE = re.compile(r"(.*\.)experts\.(\d+)\.(gate|up|down)_proj\.weight")


def is_single(name: str) -> bool:
    """Whether a tensor is one expert's weight, under the names that stacks are split into."""
    return ".experts." in name and bool(_SINGLE.fullmatch(name))


def is_stack(weight: Weight) -> bool:
    return len(weight.shape) == 3 and weight.name.endswith((GATE_UP, DOWN))


def is_transposed(stack: Weight, weights: dict[str, Weight], family: Family) -> bool:
    """Whether a stack's matrices are [in, out]. One tensor's shape can be ambiguous, but a layer's
    two never both are; they must also agree with the family and with the config."""
    layer = stack.name.removesuffix(GATE_UP).removesuffix(DOWN)
    shapes = [weights[name].shape for name in (layer + GATE_UP, layer + DOWN) if name in weights]
    if [len(shape) for shape in shapes] == [3, 3] and shapes[0][0] == shapes[1][0]:
        (_, a, b), (_, c, d) = shapes
        for form, fits, hidden in (
            ("rows", (a, b) == (2 * d, c), b),
            ("transposed", (a, b) == (d, 2 * c), a),
        ):
            if fits and form in family.stacked and hidden in family.hidden_sizes:
                return form == "transposed"
    raise InputError(
        f"cannot tell how {stack.name} {list(stack.shape)} is oriented: the layer's experts do not "
        f"fit config.json; correct the config, or keep them with a rule for '**.experts.**'"
    )


def single_names(stack: Weight, expert: int) -> list[str]:
    """The modules that one expert's matrix of a stack becomes."""
    prefix, _, leaf = stack.name.rpartition(".")
    leaves = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
    return [f"{prefix}.{expert}.{leaf}" for leaf in leaves]


def single_shape(stack: Weight, transposed: bool) -> tuple[int, int]:
    rows, cols = stack.shape[:0:-1] if transposed else stack.shape[1:]
    return rows // len(single_names(stack, 0)), cols


def split(stack: Weight, transposed: bool) -> Iterator[tuple[Weight, list[Product]]]:
    """Each expert's matrix, and its [out, in] weights as products that still lack their outputs."""
    rows, cols = shape = single_shape(stack, transposed)
    for expert, matrix in enumerate(stack.matrices()):
        yield (
            matrix,
            [
                Product(f"{module}.weight", shape, "values", (), rows, cols, i * rows, transposed)
                for i, module in enumerate(single_names(stack, expert))
            ],
        )


def plain_jobs(weights: dict[str, Weight], family: Family, dtype: str, kept: str) -> list[Job]:
    """Every weight as an ordinary tensor. Experts are stacked again where transformers loads an
    unquantized model in no other form."""
    layers: dict[str, dict[tuple[int, str], Weight]] = defaultdict(dict)
    jobs: dict[str, Job | None] = {}
    for weight in weights.values():
        if (
            ("transposed" in family.stacked or family.never_split)
            and len(weight.shape) == 2
            and (match := _SINGLE.fullmatch(weight.name))
        ):
            layers[match[1]][int(match[2]), match[3]] = weight
            jobs[match[1] + (DOWN if match[3] == "down" else GATE_UP)] = None
        else:
            jobs[weight.name] = plain_job(weight, dtype, "decoded" if weight.encoding else kept)
    for layer, singles in layers.items():
        # transformers tells the two forms apart by shape, and takes a square matrix for `rows`.
        rows, cols = next(iter(singles.values())).shape
        square = max(rows, cols) in (min(rows, cols), 2 * min(rows, cols))
        transposed = "transposed" in family.stacked and not (square and "rows" in family.stacked)
        for leaf, kinds in ((GATE_UP, ("gate", "up")), (DOWN, ("down",))):
            jobs[layer + leaf] = _stack(layer + leaf, singles, kinds, dtype, transposed)
    return [job for job in jobs.values() if job]


def _stack(
    name: str,
    singles: dict[tuple[int, str], Weight],
    kinds: tuple[str, ...],
    dtype: str,
    transposed: bool,
) -> Job:
    count = -(-len(singles) // 3)
    parts = [singles.get((expert, kind)) for expert in range(count) for kind in kinds]
    found = [part for part in parts if part and not part.column_major]
    forms = {(part.shape, None if part.encoding else part.tensor.dtype) for part in found}
    if len(found) != len(parts) or len(forms) != 1:
        raise InputError(f"cannot stack {name}: its experts are incomplete or stored differently")
    (rows, cols), plain_dtype = forms.pop()
    shape = (count, cols, rows * len(kinds)) if transposed else (count, rows * len(kinds), cols)
    outputs = (Output(name, plain_dtype or dtype, shape),)
    product = Product(name, shape, "values", outputs, *shape[1:], 0, transposed, kept="restacked")
    matrices = tuple(tuple(found[i : i + len(kinds)]) for i in range(0, len(found), len(kinds)))
    return Job(matrices, (product,))

"""The jobs of a verification: read every byte once and, given a source, hold it against that."""

import math

from msgspec import Struct
from msgspec.structs import replace

from fp8conv.checkpoint.header import Output
from fp8conv.checkpoint.manifest import Manifest
from fp8conv.checkpoint.source import Problem
from fp8conv.checkpoint.weights import Weight
from fp8conv.planning import experts
from fp8conv.planning.families import LINEAR, Family
from fp8conv.planning.plan import Comparison, Job, Product, matrices_of, plain_job
from fp8conv.scheme import QMAX, Scheme

# Other tools divide in bf16 and round their scales to it: two roundings of 2^-8.
FOREIGN_SLACK, OWN_SLACK = 2.0**-7, 2.0**-20


class Against(Struct):
    """Jobs that read the source: `compare` products measure a quantized weight, and the others make
    again the bytes that a plain one must have."""

    jobs: list[Job]
    problems: list[Problem]
    missing: list[str]


def encoded_weights(weights: dict[str, Weight]) -> list[Weight]:
    found = [weight for weight in weights.values() if weight.encoding]
    return found + [w.encoding.twin for w in found if w.encoding and w.encoding.twin]


def scan_job(weight: Weight) -> Job:
    return Job(
        matrices_of(weight), (Product(weight.name, weight.shape, "scan", (), *weight.stored_shape),)
    )


def plan_against(
    weights: dict[str, Weight], source: dict[str, Weight], family: Family, manifest: Manifest | None
) -> Against:
    """Pair each source weight with what became of it. Stacked experts may have been split."""
    plan, unmatched = Against([], [], []), dict(weights)

    def differs(name: str, ours: object, theirs: object) -> None:
        plan.problems.append(Problem(name, f"{name} is {ours}, but the source's is {theirs}"))

    def pair(original: Weight, products: list[Product]) -> None:
        made = []
        for product in products:
            weight = unmatched.pop(product.name, None)
            if weight is None:
                plan.missing.append(product.name)
            elif weight.shape != product.shape:
                differs(weight.name, list(weight.shape), list(product.shape))
            elif weight.encoding:
                twins = [weight.encoding.twin] if weight.encoding.twin else []
                made += [_comparing(product, each, manifest) for each in (weight, *twins)]
            elif original.encoding is None and weight.tensor.dtype != original.tensor.dtype:
                differs(weight.name, weight.tensor.dtype, original.tensor.dtype)
            elif product.name == original.name:
                plan.jobs.append(plain_job(original, weight.tensor.dtype, ""))
            else:
                output = Output(weight.name, weight.tensor.dtype, weight.shape)
                plan.jobs.append(Job(((original,),), (replace(product, outputs=(output,)),)))
        if made:
            plan.jobs.append(Job(matrices_of(original), tuple(made)))

    for name, original in source.items():
        if name not in weights and experts.is_stack(original) and family.stack_role is LINEAR:
            for matrix, products in experts.split(
                original, experts.is_transposed(original, source, family)
            ):
                pair(matrix, products)
        elif name in weights or not _is_tied_copy(name, family):
            rows, cols = (0, 0, *original.shape)[-2:]
            pair(
                original,
                [Product(name, original.shape, "values", (), rows, cols, 0, original.column_major)],
            )
    plan.problems += [
        Problem(name, f"{name} is not in the source")
        for name in unmatched
        if not _is_tied_copy(name, family)
    ]
    return plan


def _is_tied_copy(name: str, family: Family) -> bool:
    """Other tools add or drop the head of a model that ties it to its embedding."""
    return family.tied and name == "lm_head.weight"


def _comparing(product: Product, weight: Weight, manifest: Manifest | None) -> Product:
    assert weight.encoding
    scheme = weight.encoding.scheme
    entry = manifest.tensors.get(weight.name) if manifest else None
    recorded = manifest.schemes[entry.scheme] if manifest and entry and entry.scheme else None
    against = Comparison(
        weight.matrices(), _clip(scheme, recorded), OWN_SLACK if recorded else FOREIGN_SLACK
    )
    rows, cols = weight.stored_shape
    return replace(
        product,
        name=weight.name,
        action="compare",
        rows=rows,
        cols=cols,
        transposed=product.transposed != weight.column_major,
        scheme=scheme,
        against=against,
        smoothing=b"".join(vector.read() for vector in weight.encoding.smoothing) or None,
    )


def _clip(scheme: Scheme, recorded: Scheme | None) -> float:
    """How far past the largest code the scheme lets a value lie."""
    if recorded and (recorded.scale_from is not None or recorded.bounds):
        return math.inf
    floor = recorded.scale_rounding == "floor" if recorded else scheme.power_of_two
    qmax = QMAX[scheme.dtype]
    return 2.0 ** math.frexp(qmax)[1] if floor else qmax

"""The jobs of a verification: read every byte once and, given a source, hold it against that."""

import math
from collections.abc import Iterator

from msgspec.structs import replace

from fp8conv.checkpoint.header import FLOATS, Output
from fp8conv.checkpoint.manifest import Entry, Manifest
from fp8conv.checkpoint.source import Problem
from fp8conv.checkpoint.weights import Weight
from fp8conv.errors import InputError
from fp8conv.planning import experts
from fp8conv.planning.families import LINEAR, Family
from fp8conv.planning.plan import Comparison, Job, Product, matrices_of, plain_job
from fp8conv.scheme import QMAX, Scheme

# Other tools divide in bf16 and round their scales to it: two roundings of 2^-8.
FOREIGN_SLACK, OWN_SLACK = 2.0**-7, 2.0**-20
NEAREST = " (rounded to nearest)"  # Ends the name of a product that measures that, for comparison.


def encoded_weights(weights: dict[str, Weight]) -> list[Weight]:
    found = [weight for weight in weights.values() if weight.encoding]
    return found + [w.encoding.twin for w in found if w.encoding and w.encoding.twin]


def scan_job(weight: Weight) -> Job:
    return Job(
        matrices_of(weight), (Product(weight.name, weight.shape, "scan", (), *weight.stored_shape),)
    )


def pieces(
    source: dict[str, Weight], names: set[str], family: Family
) -> Iterator[tuple[Weight, list[Product]]]:
    """Each source matrix or weight, with the weights that it became. `names` are the output's,
    which show whether stacked experts were split."""
    for name, original in source.items():
        if name not in names and experts.is_stack(original) and family.stack_role is LINEAR:
            yield from experts.split(original, experts.is_transposed(original, source, family))
        elif name in names or not _is_tied_copy(name, family):
            rows, cols = (0, 0, *original.shape)[-2:]
            whole = Product(name, original.shape, "values", (), rows, cols)
            whole.transposed = original.column_major
            yield original, [whole]


class Against:
    """Jobs that read the source: `compare` products measure a weight that was rounded, and the
    others make again the bytes that any other must have.

    With `with_nearest`, each comparison also measures what rounding to nearest would have given.
    """

    def __init__(
        self,
        weights: dict[str, Weight],
        source: dict[str, Weight],
        family: Family,
        manifest: Manifest | None,
        with_nearest: bool,
    ) -> None:
        self.jobs: list[Job] = []
        self.problems: list[Problem] = []
        self.missing: list[str] = []
        self._manifest, self._with_nearest = manifest, with_nearest
        self._unmatched = dict(weights)
        self._has_codes = any(weight.encoding for weight in weights.values())
        for original, products in pieces(source, set(weights), family):
            measured = [made for product in products for made in self._pair(original, product)]
            if measured:
                _require_comparable(original)
                self.jobs.append(Job(matrices_of(original), tuple(measured)))
        self.problems += [
            Problem(name, f"{name} is not in the source")
            for name in self._unmatched
            if not _is_tied_copy(name, family)
        ]

    def _pair(self, original: Weight, product: Product) -> list[Product]:
        """The products that measure one weight. One that must be unchanged gets a job instead."""
        weight = self._unmatched.pop(product.name, None)
        if weight is None:
            self.missing.append(product.name)
        elif weight.shape != product.shape:
            self._differs(weight.name, list(weight.shape), list(product.shape))
        elif weight.encoding:
            twins = [weight.encoding.twin] if weight.encoding.twin else []
            made = [self._comparing(product, each) for each in (weight, *twins)]
            if self._with_nearest:
                made.append(
                    replace(made[0], name=weight.name + NEAREST, action="encode", against=None)
                )
            return made
        elif self._was_rounded(weight):
            return [replace(product, action="compare", against=Comparison(weight.matrices(), 0, 0))]
        elif original.encoding is None and weight.tensor.dtype != original.tensor.dtype:
            self._differs(weight.name, weight.tensor.dtype, original.tensor.dtype)
        elif product.name == original.name:
            self.jobs.append(plain_job(original, weight.tensor.dtype, ""))
        else:
            output = Output(weight.name, weight.tensor.dtype, weight.shape)
            self.jobs.append(Job(((original,),), (replace(product, outputs=(output,)),)))
        return []

    def _differs(self, name: str, ours: object, theirs: object) -> None:
        self.problems.append(Problem(name, f"{name} is {ours}, but the source's is {theirs}"))

    def _entry(self, weight: Weight) -> Entry | None:
        return self._manifest.tensors.get(weight.name) if self._manifest else None

    def _was_rounded(self, weight: Weight) -> bool:
        """Whether a plain weight holds the values of codes: dequantized, or `output: fake`."""
        is_matrix = len(weight.shape) >= 2 and 0 not in weight.shape
        if self._has_codes or not is_matrix or weight.tensor.dtype not in FLOATS:
            return False
        entry = self._entry(weight)
        return entry is None or bool(entry.scheme) or entry.kept in ("decoded", "restacked")

    def _comparing(self, product: Product, weight: Weight) -> Product:
        assert weight.encoding
        scheme, entry, recorded = weight.encoding.scheme, self._entry(weight), None
        if self._manifest and entry and entry.scheme:
            recorded = self._manifest.schemes[entry.scheme]
        if recorded and recorded.bounds and scheme.dtype == "int8":  # No config says so.
            scheme = replace(scheme, bounds=recorded.bounds)
            weight = replace(weight, encoding=replace(weight.encoding, scheme=scheme))
        assert weight.encoding
        slack = OWN_SLACK if recorded else FOREIGN_SLACK
        rows, cols = weight.stored_shape
        return replace(
            product,
            name=weight.name,
            action="compare",
            rows=rows,
            cols=cols,
            transposed=product.transposed != weight.column_major,
            scheme=scheme,
            against=Comparison(weight.matrices(), _clip(scheme, recorded), slack),
            smoothing=b"".join(vector.read() for vector in weight.encoding.smoothing) or None,
        )


def _require_comparable(original: Weight) -> None:
    if original.encoding is None and original.tensor.dtype not in FLOATS:
        raise InputError(
            f"the source's {original.name} is {original.tensor.dtype}, and only bf16, f16 and f32 "
            "can be compared; pass the source that was converted"
        )


def _is_tied_copy(name: str, family: Family) -> bool:
    """Other tools add or drop the head of a model that ties it to its embedding."""
    return family.tied and name == "lm_head.weight"


def _clip(scheme: Scheme, recorded: Scheme | None) -> float:
    """How far past the largest code the scheme lets a value lie."""
    if recorded and (recorded.scale_from is not None or recorded.bounds):
        return math.inf
    floor = recorded.scale_rounding == "floor" if recorded else scheme.power_of_two
    qmax = QMAX[scheme.dtype]
    return 2.0 ** math.frexp(qmax)[1] if floor else qmax

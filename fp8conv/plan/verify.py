"""The jobs of a verification. They read every byte once and, given a source, compare with that."""

import math
from collections.abc import Iterator

from msgspec.structs import replace

from fp8conv.architectures import experts
from fp8conv.architectures.families import Family
from fp8conv.architectures.names import LM_HEAD
from fp8conv.architectures.roles import Role
from fp8conv.checkpoint.header import FLOATS, Output
from fp8conv.checkpoint.source import Problem
from fp8conv.checkpoint.weights import Encoding, Weight
from fp8conv.errors import InputError
from fp8conv.formats.format import Format
from fp8conv.formats.method import Method, Nearest, Tolerance
from fp8conv.manifest.recipes import recorded_scheme
from fp8conv.manifest.version1 import Entry, Manifest
from fp8conv.plan.dequantize import DECODED, RESTACKED
from fp8conv.plan.jobs import Item, Job, cast, plain_job, single_job
from fp8conv.plan.operations import Checksum, CompareCodes, CompareFloats, Encode, ScanCodes
from fp8conv.plan.sources import Derived, Source, split_stack, whole
from fp8conv.plan.values import Decoded, Stored, as_format_stores, in_file, smoothed
from fp8conv.recipes.scheme import Scheme

# Other tools divide in bf16 and round their scales to it, which is two roundings of 2^-8.
FOREIGN_SLACK, OWN_SLACK = 2.0**-7, 2.0**-20
NEAREST_SUFFIX = " (rounded to nearest)"  # Names the item that measures that, as a yardstick.


def encoded_weights(weights: dict[str, Weight]) -> list[Weight]:
    """The quantized weights, and any column-wise copies of them."""
    found = [weight for weight in weights.values() if weight.encoding]
    return found + [w.encoding.columnwise for w in found if w.encoding and w.encoding.columnwise]


def smoothed_names(manifest: Manifest | None) -> set[str]:
    return set(manifest.fit.smoothed if manifest and manifest.fit else ())


def scan_job(weight: Weight) -> Job:
    return single_job(weight, ScanCodes(_decoded_matrices(weight)))


def sources_of(
    source: dict[str, Weight], output_names: set[str], family: Family
) -> Iterator[Source]:
    """What each of the source's weights became. The output's names show if stacks were split."""
    for name, weight in source.items():
        is_gone = name not in output_names
        if is_gone and experts.is_stack(weight) and family.role_of(weight, source) is Role.LINEAR:
            yield from split_stack(weight, family.is_stack_transposed(weight, source))
        elif not (is_gone and _is_tied_head(name, family)):
            yield whole(weight)


class Comparison:
    """The jobs that read the source.

    Some measure a weight that was rounded. The others make again the bytes of a weight that was
    not, whose checksum must then be that of the stored tensor.
    """

    def __init__(
        self,
        weights: dict[str, Weight],
        source: dict[str, Weight],
        family: Family,
        manifest: Manifest | None,
        measures_nearest: bool,
    ) -> None:
        self.jobs: list[Job] = []
        self.problems: list[Problem] = []
        self.missing: list[str] = []
        self._manifest, self._measures_nearest = manifest, measures_nearest
        self._unmatched = dict(weights)
        self._smoothed = smoothed_names(manifest)
        self._has_codes = any(weight.encoding for weight in weights.values())
        for each in sources_of(source, set(weights), family):
            items = [item for derived in each.derived for item in self._pair(each.weight, derived)]
            if items:
                _require_comparable(each.weight)
                self.jobs.append(Job((each.weight,), tuple(items)))
        self.problems += [
            Problem(name, f"{name} is not in the source")
            for name in self._unmatched
            if not _is_tied_head(name, family)
        ]

    def _pair(self, original: Weight, derived: Derived) -> list[Item]:
        """The items that measure one weight. One that must be unchanged gets a job instead."""
        weight = self._unmatched.pop(derived.name, None)
        if weight is None:
            self.missing.append(derived.name)
        elif weight.shape != derived.shape:
            self._differs(weight.name, list(weight.shape), list(derived.shape))
        elif weight.name in self._smoothed:  # Its values differ, so only its origin is checked.
            return [Item(weight.name, weight.shape, tuple(map(Checksum, original.inputs)))]
        elif weight.encoding:
            return self._measure_codes(derived, weight, weight.encoding)
        elif self._was_rounded(weight):
            actual = tuple(m for m in map(in_file, weight.matrices()) if isinstance(m, Stored))
            return [Item(weight.name, weight.shape, (CompareFloats(derived.matrices, actual),))]
        elif _has_own_dtype(original) and weight.tensor.dtype != original.plain_dtype:
            self._differs(weight.name, weight.tensor.dtype, original.plain_dtype)
        elif derived.name == original.name:
            self.jobs.append(plain_job(original, weight.tensor.dtype, kept=None))
        else:
            output = Output(weight.name, weight.tensor.dtype, weight.shape)
            item = Item(weight.name, weight.shape, (cast(derived.matrices, output),))
            self.jobs.append(Job((original,), (item,)))
        return []

    def _differs(self, name: str, ours: object, theirs: object) -> None:
        self.problems.append(Problem(name, f"{name} is {ours}, but the source's is {theirs}"))

    def _entry(self, weight: Weight) -> Entry | None:
        return self._manifest.tensors.get(weight.name) if self._manifest else None

    def _recorded_scheme(self, weight: Weight) -> Scheme | None:
        entry = self._entry(weight)
        if self._manifest and entry and entry.scheme:
            return recorded_scheme(self._manifest.schemes[entry.scheme])
        return None

    def _was_rounded(self, weight: Weight) -> bool:
        """Whether a plain weight holds the values of codes: dequantized, or `output: fake`."""
        is_matrix = len(weight.shape) >= 2 and 0 not in weight.shape
        if self._has_codes or not is_matrix or weight.tensor.dtype not in FLOATS:
            return False
        entry = self._entry(weight)
        return entry is None or bool(entry.scheme) or entry.kept in (DECODED, RESTACKED)

    def _measure_codes(self, derived: Derived, weight: Weight, encoding: Encoding) -> list[Item]:
        format, recorded = encoding.format, self._recorded_scheme(weight)
        if encoding.is_one_matrix and isinstance(derived.origin, Weight):
            derived = replace(derived, origin=derived.origin.as_one_matrix())
        expected = as_format_stores(derived.matrices, format)
        if encoding.smoothing:
            expected = tuple(smoothed(matrix, encoding.smoothing) for matrix in expected)
        rounding = recorded.method.rounding if recorded else Nearest()
        comparison = CompareCodes(
            expected, _decoded_matrices(weight), rounding, _tolerance(format, recorded)
        )
        items = [Item(weight.name, weight.shape, (comparison,))]
        if self._measures_nearest:
            nearest = Encode(expected, format, Method(), shared_amax=None, outputs={})
            items.append(Item(weight.name + NEAREST_SUFFIX, weight.shape, (nearest,)))
        copy = encoding.columnwise
        if copy and copy.encoding:
            items += self._measure_codes(derived, copy, copy.encoding)
        return items


def _has_own_dtype(weight: Weight) -> bool:
    """Codes alone can be decoded to any type."""
    return weight.encoding is None or weight.update is not None


def _decoded_matrices(weight: Weight) -> tuple[Decoded, ...]:
    return tuple(m for m in map(in_file, weight.matrices()) if isinstance(m, Decoded))


def _require_comparable(original: Weight) -> None:
    if original.encoding is None and original.tensor.dtype not in FLOATS:
        raise InputError(
            f"the source's {original.name} is {original.tensor.dtype}, and only bf16, f16 and f32 "
            "can be compared; pass the source that was converted"
        )


def _is_tied_head(name: str, family: Family) -> bool:
    """Other tools add or drop the head of a model that ties it to its embedding."""
    return family.settings.ties_head and name == f"{LM_HEAD}.weight"


def _tolerance(format: Format, recorded: Scheme | None) -> Tolerance:
    largest = format.element.largest
    # A scale that is rounded down leaves values of up to the next power of two.
    next_power_of_two = 2.0 ** math.frexp(largest)[1]
    if format.is_nvfp4:  # A search lets the largest values clip, for a finer step below them.
        return Tolerance(clip=2 * largest, slack=OWN_SLACK if recorded else FOREIGN_SLACK)
    if recorded is None:  # Another tool may have rounded a power of two either way.
        clip = next_power_of_two if format.scales.type.power_of_two else largest
        return Tolerance(clip=clip, slack=FOREIGN_SLACK)
    if recorded.scale_from is not None or recorded.bounds:
        return Tolerance(clip=math.inf, slack=OWN_SLACK)
    clip = largest if recorded.scale_rounding == "rceil" else next_power_of_two
    return Tolerance(clip=clip, slack=OWN_SLACK)

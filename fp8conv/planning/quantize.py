"""The jobs and the config of a quantization."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from fp8conv.checkpoint.header import Output, Shape
from fp8conv.checkpoint.source import Checkpoint
from fp8conv.checkpoint.weights import Weight, module_of, sibling
from fp8conv.errors import InputError
from fp8conv.planning import consumers, experts
from fp8conv.planning.conversion import Work, unquantized_config
from fp8conv.planning.families import LINEAR, OTHER_STACK, Family
from fp8conv.planning.parallel import tensor_parallel_sizes
from fp8conv.planning.plan import Job, Matrix, Product, matrices_of, plain_job
from fp8conv.planning.selection import Choice, select
from fp8conv.planning.side_inputs import SideInputs
from fp8conv.recipe import Recipe, Static
from fp8conv.scheme import Scheme
from fp8conv.targets import TARGETS
from fp8conv.targets.base import Layers, Target
from fp8conv.targets.raw import TWIN_SUFFIX
from fp8conv.targets.reading import Contents

LARGEST_STRIPE = 256 << 20


def plan_quantize(
    source: Checkpoint, contents: Contents, recipe: Recipe, single_file: bool
) -> Work:
    target = TARGETS[recipe.target]
    if recipe.output == "quantized":
        consumers.require_loadable(source, target, single_file)
    elif recipe.output == "scales" and not _could_convert(source, recipe, target):
        target = TARGETS["raw"]
    family = Family(source.config)
    choices = select(contents.weights, family, recipe, target)
    consumers.match_scales_to_model(choices, family, target)
    builder = _Builder(recipe, target)
    # Loaders take one form for all of a model's experts.
    split = family.always_split or any(choice.stack and choice.scheme for choice in choices)
    jobs: list[Job] = []
    for choice in choices:
        if choice.stack and choice.role is LINEAR and split and recipe.output != "fake":
            choice.transposed = experts.is_transposed(choice.weight, contents.weights, family)
            jobs += builder.split_jobs(choice)
        elif choice.scheme:
            jobs.append(builder.job(choice, choice.scheme))
        else:
            jobs.append(plain_job(choice.weight, "BF16", choice.kept or ""))

    work = Work(
        operation="quantize",
        jobs=jobs,
        config=unquantized_config(source.config),
        recipe=recipe,
        side_inputs=builder.side,
    )
    if contents.quantized:
        work.notes.append(
            "The source is quantized, so the error is measured against the decoded source."
        )
    if recipe.output == "scales":
        work.jobs = [job for job in jobs if job.products[0].scheme]
        work.config, work.target, work.with_side_files = None, TARGETS["raw"], False
    elif recipe.output == "quantized":
        work.target = target
        layers = layers_of(choices, family, recipe, split)
        layers.decode_on_load = consumers.decodes_on_load(source, family)
        work.notes += target.notes(layers)
        if target.for_engines and work.config is not None:
            work.notes += consumers.adjust_config(work.config, choices, layers, family, target)
            work.tensor_parallel = tensor_parallel_sizes(choices, family)
        if work.config is not None and (described := target.config(layers)):
            work.config["quantization_config"] = described
    return work


def _could_convert(source: Checkpoint, recipe: Recipe, target: Target) -> bool:
    """Whether the recipe, with `output: quantized`, describes a conversion that can be made."""
    if target.for_engines and source.config is None:
        return False
    schemes = [recipe.scheme, *(rule.scheme for rule in recipe.rules if rule.scheme)]
    return not any(target.refusal(scheme, recipe.activations, False) for scheme in schemes)


def layers_of(choices: list[Choice], family: Family, recipe: Recipe, split: bool) -> Layers:
    quantized: dict[Scheme, list[str]] = defaultdict(list)
    kept, renamed, stacks, has_experts = [], [], [], False
    for choice in choices:
        modules = [choice.module]
        if choice.stack and split and choice.role is LINEAR:
            count = range(choice.weight.shape[0])
            modules = [name for i in count for name in experts.single_names(choice.weight, i)]
        elif not choice.scheme and (choice.stack or choice.role is OTHER_STACK):
            # Engines build one module for all of a layer's experts, and name its parts variously.
            parent = choice.module.rpartition(".")[0].removesuffix(".experts")
            modules += [f"{parent}.experts"]
            stacks.append(f"{parent}.experts.")
        if choice.scheme:
            quantized[choice.scheme] += modules
            has_experts = has_experts or ".experts." in choice.module
        elif choice.role.listed:
            kept += modules
            if choice.role.renamed or family.renames.of(choice.module):
                renamed += modules
        elif family.renames.of(choice.module):  # A parameter that transformers splits into layers.
            renamed += modules
    present = {choice.module for choice in choices}
    tied = [head for head in family.heads if head not in present]
    kept = list(dict.fromkeys(kept + tied))
    renamed += tied
    if stacks and not has_experts:
        stacks = ["experts."]
    if all(modules[0].startswith("model.layers.") for modules in quantized.values()):
        # The head of a plain language model has no prefix that a loader could change.
        renamed = [module for module in renamed if module != "lm_head"]
    return Layers(
        quantized=quantized,
        kept=kept,
        renamed=renamed,
        kept_stacks=stacks,
        in_transformers=family.renames.of,
        activations=recipe.activations,
        has_experts=has_experts,
        decode_on_load=False,
    )


def _transposed(scheme: Scheme) -> Scheme:
    swapped: dict[Any, Any] = {"row": "column", "column": "row", "tensor": "tensor"}
    return replace(scheme, group=swapped.get(scheme.group) or scheme.group[::-1])


class _Builder:
    """Turns choices into jobs."""

    def __init__(self, recipe: Recipe, target: Target) -> None:
        self.recipe, self.target, self.side = recipe, target, SideInputs()

    def job(self, choice: Choice, scheme: Scheme) -> Job:
        weight = choice.weight
        rows, cols = weight.shape[-2:]
        base = Product(weight.name, weight.shape, "values", (), rows, cols, 0, weight.column_major)
        return self._finish(matrices_of(weight), [base], choice, scheme)

    def split_jobs(self, choice: Choice) -> Iterator[Job]:
        for matrix, products in experts.split(choice.weight, choice.transposed):
            if choice.scheme:
                yield self._finish(((matrix,),), products, choice, choice.scheme)
                continue
            for product in products:
                product.outputs = (Output(product.name, _plain_dtype(matrix), product.shape),)
                product.kept = choice.kept
            yield Job(((matrix,),), tuple(products))

    def _finish(
        self, matrices: tuple[Matrix, ...], products: list[Product], choice: Choice, scheme: Scheme
    ) -> Job:
        if self.recipe.output == "fake":
            scheme = self._in_place(scheme, choice)
        elif scheme.also_columnwise:
            twins = [replace(product, name=product.name + TWIN_SUFFIX) for product in products]
            for twin in twins:
                self._encode(
                    twin, choice, replace(scheme, group=(32, 1), also_columnwise=False), True
                )
        for product in products:
            self._encode(product, choice, scheme, False)
        return Job(matrices, (*products, *twins) if scheme.also_columnwise else tuple(products))

    def _in_place(self, scheme: Scheme, choice: Choice) -> Scheme:
        """The scheme that rounds a weight the same way while it stays as it lies."""
        scheme = replace(scheme, also_columnwise=False, scale_layout="linear", alignment=1)
        if choice.stack and (scheme.smoothing or isinstance(scheme.scale_from, str)):
            raise InputError(
                f"output: fake cannot apply files to the stack {choice.module}; keep it"
            )
        scheme = _transposed(scheme) if choice.transposed else scheme
        return replace(scheme, scale="pow2") if scheme.column_major else scheme

    def _encode(self, product: Product, choice: Choice, scheme: Scheme, twin: bool) -> None:
        recipe, target, name = self.recipe, self.target, product.name
        if scheme.column_major:
            if choice.stack:
                raise InputError(f"column-wise MX cannot split the stack {choice.module}; keep it")
            product.rows, product.cols = product.cols, product.rows
            product.transposed = not product.transposed
        stack, rows, cols = product.shape[:-2], product.rows, product.cols
        if min(rows, scheme.row_step or 1) * cols * 4 > LARGEST_STRIPE:
            raise InputError(
                f"one row of groups of {name} is over the limit of {LARGEST_STRIPE >> 22} Mi "
                "values; use a smaller group, or keep it"
            )
        product.scheme = scheme
        if target.for_engines and scheme.group == "tensor" and scheme.scale_from is None:
            product.share = choice.group
        if recipe.output == "fake":
            product.action = "fake"
            product.outputs = (Output(name, _plain_dtype(choice.weight), product.shape),)
        else:
            if recipe.output == "scales":  # They are for `scale_from`, which takes plain grids.
                target = TARGETS["raw"]
            product.outputs = target.outputs(name, (*stack, rows, cols), scheme, recipe.activations)
            product.action, product.packed = "encode", target.packs(scheme, recipe.activations)
            if recipe.output == "scales":
                product.action, product.outputs = "scales", product.outputs[1:]
        if (
            scheme.scale_from is not None
            or scheme.smoothing
            or isinstance(recipe.activations, Static)
        ):
            self._add_side_inputs(product, scheme, stack, twin)

    def _add_side_inputs(self, product: Product, scheme: Scheme, stack: Shape, twin: bool) -> None:
        name, module, extras = product.name, module_of(product.name), []
        if isinstance(scheme.scale_from, str):
            grid = stack + scheme.grid(product.rows, product.cols)
            product.given = self.side.scales(scheme.scale_from, module, grid)
        else:
            product.given = scheme.scale_from
        if scheme.smoothing:
            vectors = self.side.smoothing(scheme.smoothing, module, product.cols)
            product.smoothing = b"".join(vectors)
            for leaf, data in zip(("shift", "smooth"), vectors, strict=True):
                extras.append(Output(sibling(name, leaf), "F32", (product.cols,), data))
        if product.action == "encode":
            if isinstance(self.recipe.activations, Static) and not twin:
                path = self.recipe.activations.static
                value = self.side.activation_scale(path, module, scheme.dtype)
                extras.append(self.target.input_scale(name, value))
            product.outputs += tuple(extras)


def _plain_dtype(weight: Weight) -> str:
    return "BF16" if weight.encoding else weight.tensor.dtype

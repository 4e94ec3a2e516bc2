"""The jobs and the config of a quantization."""

from msgspec.structs import replace

from fp8conv.architectures.experts import is_expert
from fp8conv.architectures.families import Family
from fp8conv.architectures.parallel import tensor_parallel_sizes
from fp8conv.checkpoint.files import CONFIG
from fp8conv.checkpoint.side_files import SENTENCE_MODULES
from fp8conv.checkpoint.source import Checkpoint
from fp8conv.dialects.config import plain_config
from fp8conv.dialects.padding import refuse_padded_weights
from fp8conv.dialects.plain import PLAIN
from fp8conv.dialects.raw import RAW
from fp8conv.dialects.reading import Contents
from fp8conv.errors import counted
from fp8conv.plan.conversion import Conversion
from fp8conv.plan.decisions import Decision, distinct
from fp8conv.plan.dropped import dropped_scales_notes
from fp8conv.plan.items import JobBuilder
from fp8conv.plan.jobs import Job
from fp8conv.plan.kv_cache import kv_scales
from fp8conv.plan.layers import is_split, layer_kinds, layers_of, splits_stacks
from fp8conv.plan.selection import select
from fp8conv.plan.sharing import Sharing
from fp8conv.plan.sources import split_stack
from fp8conv.plan.statistics import Statistics, as_float32
from fp8conv.plan.targets import WHY_CHOSEN, named_target, target_to_follow
from fp8conv.recipes.recipe import AUTO, Recipe

_REQUANTIZED = "The source is quantized, so the error is measured against the decoded source."


def plan_quantize(
    source: Checkpoint,
    contents: Contents,
    recipe: Recipe,
    single_file: bool,
    statistics: Statistics | None = None,
    dry_run: bool = False,
) -> Conversion:
    """Without statistics, each scale that needs them is 1, which does for a dry run."""
    family, weights, is_auto = Family(source.config), contents.weights, recipe.target == AUTO
    if contents.quantized:
        refuse_padded_weights(source, weights)
    recipe = replace(recipe, target=named_target(source, weights, family, recipe))
    target = target_to_follow(source, recipe)
    if recipe.output == "quantized":
        target.require_loadable(source, single_file)
    decisions = select(weights, family, recipe, target)

    sharing = Sharing(decisions, family, target, source)
    builder, jobs = JobBuilder(recipe, target, statistics, sharing, dry_run), list[Job]()
    # Rounded values go into a plain checkpoint, whose tensors keep their names and shapes.
    stacks_are_split = recipe.output != "fake" and splits_stacks(decisions, family)
    for decision in decisions:
        if recipe.output == "scales" and not decision.scheme:
            continue
        if is_split(decision, stacks_are_split):
            is_transposed = family.is_stack_transposed(decision.weight, weights)
            experts = split_stack(decision.weight, is_transposed)
            jobs += [builder.expert_job(decision, expert) for expert in experts]
        else:
            jobs.append(builder.job(decision))

    kv = kv_scales(contents, decisions, family, recipe, target, statistics)
    for values in kv.values.values():
        builder.side_inputs.add_to_checksum(as_float32(*values))

    config = None if source.config is None else plain_config(source.config, weights)
    conversion = Conversion(
        operation="quantize",
        dialect=PLAIN,
        jobs=jobs + kv.jobs(target),
        configs={} if config is None else {source.config_name: config},
        recipe=recipe,
        notes=[*contents.notes, *([_REQUANTIZED] if contents.quantized else [])],
        carried=kv.carried,
        side_inputs=builder.side_inputs,
    )
    if kv.carried:
        conversion.notes.append("The source's scales for the KV cache were carried over.")
    conversion.notes += dropped_scales_notes(contents, kv.carried, recipe)
    if statistics:
        conversion.model_device = statistics.device
        conversion.notes.append(_statistics_note(statistics, decisions, recipe))
    if recipe.output == "scales":
        conversion.dialect, conversion.configs, conversion.copies_side_files = RAW, {}, False
    elif recipe.output == "quantized":
        layers = layers_of(decisions, family, SENTENCE_MODULES in source.files)
        layers.kv_scales = kv.covers
        conversion.dialect = target
        if is_auto and target.name in WHY_CHOSEN:
            conversion.notes.append(WHY_CHOSEN[target.name])
        conversion.notes += target.notes(layers)
        if config is not None:
            conversion.configs = target.configs(config, layers)
            conversion.configs[source.config_name] = conversion.configs.pop(CONFIG)
        if target.for_engines:
            conversion.tensor_parallel = tensor_parallel_sizes(
                layer_kinds(distinct(decisions)), family
            )
    return conversion


def _statistics_note(statistics: Statistics, decisions: list[Decision], recipe: Recipe) -> str:
    note = f"Scales were measured on {statistics.tokens:,} tokens."
    if not recipe.measures_activations:
        return note
    measured = (d for d in decisions if d.scheme and d.scheme.activations == "static")
    names = [d.weight.name for d in measured if not is_expert(d.module)]
    layers = sum(name in statistics.unreached_weights for name in names)
    unreached = [counted(layers, "layer")] if layers else []
    if statistics.unreached_experts:
        unreached.append(counted(statistics.unreached_experts, "expert"))
    if unreached:
        note += (
            f" No token reached {' and '.join(unreached)}; each got the largest scale of its kind."
        )
    return note

"""What a module is, judged by its name and the model's type. The knowledge is in families.yaml."""

import re
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
import yaml
from msgspec import Struct

from fp8conv.architectures import experts
from fp8conv.architectures.names import (
    LM_HEAD,
    fold,
    is_in_multihead_attention,
    is_in_repeated_layer,
    layer_number,
    leaf_of,
    tails_of,
)
from fp8conv.architectures.renames import Renames
from fp8conv.architectures.roles import Role
from fp8conv.architectures.settings import Settings
from fp8conv.checkpoint.header import FLOATS
from fp8conv.checkpoint.weights import Weight, module_of
from fp8conv.errors import InputError
from fp8conv.formats.format import Group


class _Keep(Struct, forbid_unknown_fields=True):
    role: str
    names: frozenset[str] = frozenset()
    within: str = "(?!)"
    only: frozenset[str] = frozenset()


class _OnlyGroups(Struct, forbid_unknown_fields=True):
    reason: str
    families: frozenset[str]
    names: frozenset[str]
    groups: frozenset[str]


class _Table(Struct, forbid_unknown_fields=True):
    linear: frozenset[str]
    linear_in: dict[str, frozenset[str]]
    embeddings: frozenset[str]
    tower: str
    keep: list[_Keep]
    fused: list[list[str]]
    fused_in: dict[str, list[list[str]]]
    split_by_columns: frozenset[str]
    not_split: frozenset[str]
    vllm_names: dict[str, dict[str, str]]
    not_as_deepseek: dict[str, str]
    heads: dict[str, frozenset[str]]
    split: dict[str, frozenset[str]]
    reordered: dict[str, frozenset[str]]
    peft_transposes_stacks: frozenset[str]
    only_groups: list[_OnlyGroups]
    mostly_split: frozenset[str]
    stacked: dict[str, frozenset[str]]
    stack_names: dict[str, frozenset[str]]
    stays_stacked: frozenset[str]
    always_split: frozenset[str]
    never_split: frozenset[str]
    needs_expert_dtype: frozenset[str]
    quantizes_routers: frozenset[str]
    irregular: frozenset[str]


@cache
def table() -> _Table:
    text = Path(__file__).with_suffix(".yaml").read_bytes()
    return msgspec.convert(yaml.load(text, yaml.CBaseLoader), _Table, strict=False)


class Family:
    """The table, as it applies to one model. families.yaml explains each of its flags."""

    def __init__(self, config: dict[str, Any] | None) -> None:
        known, self.settings = table(), Settings(config)
        own_type, types = self.settings.model_type, self.settings.model_types
        self.renames = Renames(own_type, sorted(types - {own_type}))
        self.heads = [LM_HEAD, *(head for head, users in known.heads.items() if users & types)]
        self.stack_forms = {form for form, users in known.stacked.items() if users & types}
        namings = (naming for naming, users in known.stack_names.items() if users & types)
        self.stack_naming = experts.NAMINGS[next(namings, "usual")]
        self.has_interleaved_experts = "interleaved" in self.stack_forms
        self.stays_stacked = bool(known.stays_stacked & types)
        self.always_split = bool(known.always_split & types)
        self.never_split = bool(known.never_split & types)
        self.needs_expert_dtype = bool(known.needs_expert_dtype & types)
        self.quantizes_routers = bool(known.quantizes_routers & types)
        self.not_as_deepseek = known.not_as_deepseek.get(own_type)
        self.irregular = bool(known.irregular & types)

        self._keep = [keep for keep in known.keep if not keep.only or keep.only & types]
        self._own_linear = {name for each in types for name in known.linear_in.get(each, ())}
        own_fused = [leaves for each in sorted(types) for leaves in known.fused_in.get(each, ())]
        fused = known.fused + own_fused
        self._first_fused = {leaf: leaves[0] for leaves in fused for leaf in leaves}
        self._only_groups = [entry for entry in known.only_groups if entry.families & types]
        self.limits_groups = bool(self._only_groups)
        self._split = {name for model_type in types for name in known.split.get(model_type, ())}
        self._reordered = {name for each in types for name in known.reordered.get(each, ())}
        self.peft_transposes_stacks = bool(known.peft_transposes_stacks & types)
        self._keeps_split = not known.mostly_split & types
        self._vllm_names = [
            pair for each in sorted(types) for pair in known.vllm_names.get(each, {}).items()
        ]
        self._roles: dict[str, Role] = {}

    def role_of(self, weight: Weight, weights: dict[str, Weight]) -> Role:
        """The role of any one of a checkpoint's `weights`."""
        module, dimensions = module_of(weight.name), len(weight.shape)
        is_layer = dimensions == 2 and module != weight.name
        if dimensions < 2:
            return Role.NOT_A_MATRIX
        if weight.encoding is None and weight.tensor.dtype not in FLOATS:
            return Role.NOT_FLOAT_LAYER if is_layer else Role.NOT_FLOAT
        if 0 in weight.shape:
            return Role.EMPTY
        if is_layer:
            if is_in_multihead_attention(module, weights):
                return Role.IN_MULTIHEAD
            role, (rows, cols) = self.layer_role(module), weight.shape
            if role is Role.ROUTER and rows >= cols and self.settings.may_be_denoiser:
                return Role.LINEAR  # It gates a layer. A router has only a row for each expert.
            return role
        if experts.is_stack(weight):
            return self._stack_role(weight)
        if dimensions > 2:
            return Role.OTHER_STACK if experts.may_be_stack(module) else Role.CONVOLUTION
        return Role.PARAMETER

    def layer_role(self, module: str) -> Role:
        """The role of a module whose weight is a matrix of floats."""
        folded = fold(module)
        if folded not in self._roles:
            self._roles[folded] = self._look_up(folded)
        return self._roles[folded]

    def is_head(self, module: str) -> bool:
        """Whether it is the head that gives a score for each token of the vocabulary."""
        return any(tail in self.heads for tail in tails_of(module))

    def may_be_tied(self, module: str) -> bool:
        return self.is_head(module) or self.layer_role(module) is Role.EMBEDDING

    def is_reordered_on_loading(self, module: str) -> bool:
        return not self._reordered.isdisjoint(tails_of(module))

    def is_split_on_loading(self, module: str) -> bool:
        """Whether transformers splits or merges a layer, and so would lose its scales."""
        return bool(self._split) and not self._split.isdisjoint(tails_of(fold(module)))

    def with_engines_names(self, modules: list[str]) -> list[str]:
        """The modules, and any other names that engines have for them. Expert 0 stands for all."""
        asked = [m for m in modules if ".experts.0." in m or ".experts." not in m]
        others = list(map(self._vllm_name, asked)) if self._vllm_names else []
        others += [experts.with_usual_leaf(m) for m in asked + others if ".experts.0." in m]
        own = set(asked)
        return modules + [name for name in dict.fromkeys(others) if name not in own]

    def _vllm_name(self, module: str) -> str:
        past = (layer_number(module) or 0) + (self.settings.number("num_hidden_layers") or 0)
        for pattern, replacement in self._vllm_names:
            module = re.sub(pattern, replacement, module)
        return module.replace("<past>", str(past))

    def fusion_of(self, module: str) -> str | None:
        """A name that is the same for all the modules that engines fuse into one layer."""
        return experts.experts_module(module) or self.matrix_of(module)

    def matrix_of(self, module: str) -> str | None:
        """A name that is the same for the siblings that engines join into one matrix."""
        parent, _, leaf = module.rpartition(".")
        return f"{parent}.{self._first_fused[leaf]}" if leaf in self._first_fused else None

    def unsupported_group_reason(self, module: str, group: Group) -> str | None:
        """Why engines cannot take this family's module with such groups, if they cannot."""
        for entry in self._only_groups:
            if leaf_of(module) in entry.names and str(group) not in entry.groups:
                return entry.reason
        return None

    def parallel_axis(self, leaf: str) -> int | None:
        """The dimension of a layer's weight that tensor parallelism cuts, if any."""
        if leaf in table().not_split:
            return None
        return 1 if leaf in table().split_by_columns else 0

    def is_stack_transposed(self, stack: Weight, weights: dict[str, Weight]) -> bool:
        """Whether a stack's matrices are [in, out].

        One stack's shape can fit both ways round, but a layer's two stacks never both do. They
        must also agree with the family and with the config.
        """
        parsed = experts.parse_stack(stack)
        stacks = [weights.get(parsed.layer + tail) for tail in parsed.naming]
        *shapes, down = (each.shape if each else () for each in stacks)
        parts = [len(projections) for projections in parsed.naming.values()][:-1]
        hidden_sizes = [part.get("hidden_size") for part in self.settings.parts]
        if len(down) == 3:
            count, rows, cols = down
            as_rows = shapes == [(count, n * cols, rows) for n in parts] and rows in hidden_sizes
            if as_rows and "rows" in self.stack_forms:
                return False
            as_transposed = shapes == [(count, cols, n * rows) for n in parts]
            may_be_transposed = "transposed" in self.stack_forms or self.has_interleaved_experts
            if as_transposed and cols in hidden_sizes and may_be_transposed:
                return True
        raise InputError(
            f"cannot tell how {stack.name} {list(stack.shape)} is oriented: the layer's experts do "
            "not fit config.json; correct the config, or keep them with a rule for '**.experts.**'"
        )

    def _stack_role(self, stack: Weight) -> Role:
        role = self.layer_role(experts.single_modules(stack, 0)[0])
        if role is not Role.LINEAR:
            return role
        if self.has_interleaved_experts:
            return Role.INTERLEAVED_STACK
        return Role.LINEAR if self.stack_forms else Role.OTHER_STACK

    def _look_up(self, folded: str) -> Role:
        segments, tails = folded.split("."), set(tails_of(folded))
        if tails & table().embeddings:
            return Role.EMBEDDING
        if self._is_in_tower(segments):
            return Role.TOWER
        if tails.isdisjoint(self._own_linear):
            if role := self._kept_role(segments, tails):
                return role
            # The loaders of denoisers take any layer quantized, so those need no list of names.
            is_any_layer = self.settings.may_be_denoiser and is_in_repeated_layer(folded)
            if tails.isdisjoint(table().linear | self._split) and not is_any_layer:
                return Role.UNKNOWN
        if self._keeps_split and self.is_split_on_loading(folded):
            return Role.SPLIT_ON_LOADING
        # Without a config, the file may be a part of a model that has no numbered layers.
        return Role.LINEAR if "#" in segments or not self.settings.exists else Role.OUTSIDE

    def _kept_role(self, segments: list[str], tails: set[str]) -> Role | None:
        for keep in self._keep:
            if tails & keep.names or any(re.fullmatch(keep.within, s) for s in segments):
                role = Role[keep.role]
                is_tied = role is Role.HEAD and self.settings.ties_head and LM_HEAD in tails
                return Role.TIED_HEAD if is_tied else role
        return None

    def _is_in_tower(self, segments: list[str]) -> bool:
        """A tower serves another model. It is neither the whole model, nor a part of its layers."""
        settings = self.settings
        if settings.is_one_model or segments[0] == settings.model_type.replace("-", "_"):
            return False
        if settings.may_be_denoiser and "#" in segments:
            segments = segments[: segments.index("#")]
        return any(re.fullmatch(table().tower, segment) for segment in segments)

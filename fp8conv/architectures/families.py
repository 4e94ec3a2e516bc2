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
    unless: frozenset[str] = frozenset()


class _OnlyGroups(Struct, forbid_unknown_fields=True):
    reason: str
    families: frozenset[str]
    names: frozenset[str]
    groups: frozenset[str]


class _Table(Struct, forbid_unknown_fields=True):
    linear: frozenset[str]
    keep: list[_Keep]
    fused: list[list[str]]
    split_by_columns: frozenset[str]
    not_split: frozenset[str]
    heads: dict[str, frozenset[str]]
    split: dict[str, frozenset[str]]
    only_groups: list[_OnlyGroups]
    stacked: dict[str, frozenset[str]]
    always_split: frozenset[str]
    never_split: frozenset[str]
    needs_expert_dtype: frozenset[str]
    quantizes_routers: frozenset[str]
    irregular: frozenset[str]


@cache
def _table() -> _Table:
    text = Path(__file__).with_suffix(".yaml").read_bytes()
    return msgspec.convert(yaml.load(text, yaml.CBaseLoader), _Table, strict=False)


class Family:
    """The table, as it applies to one model. families.yaml explains each of its flags."""

    def __init__(self, config: dict[str, Any] | None) -> None:
        table, self.settings = _table(), Settings(config)
        own_type, types = self.settings.model_type, self.settings.model_types
        self.renames = Renames(own_type, sorted(types - {own_type}))
        self.heads = [LM_HEAD, *(head for head, users in table.heads.items() if users & types)]
        self.stack_forms = {form for form, users in table.stacked.items() if users & types}
        self.has_interleaved_experts = "interleaved" in self.stack_forms
        self.always_split = bool(table.always_split & types)
        self.never_split = bool(table.never_split & types)
        self.needs_expert_dtype = bool(table.needs_expert_dtype & types)
        self.quantizes_routers = bool(table.quantizes_routers & types)
        self.irregular = bool(table.irregular & types)

        self._keep = [
            keep
            for keep in table.keep
            if (not keep.only or keep.only & types) and own_type not in keep.unless
        ]
        self._first_fused = {leaf: leaves[0] for leaves in table.fused for leaf in leaves}
        self._only_groups = [entry for entry in table.only_groups if entry.families & types]
        self.limits_groups = bool(self._only_groups)
        self._split = {name for model_type in types for name in table.split.get(model_type, ())}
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
            return self.layer_role(module)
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
        if leaf in _table().not_split:
            return None
        return 1 if leaf in _table().split_by_columns else 0

    def is_stack_transposed(self, stack: Weight, weights: dict[str, Weight]) -> bool:
        """Whether a stack's matrices are [in, out].

        One stack's shape can fit both ways round, but a layer's two stacks never both do. They
        must also agree with the family and with the config.
        """
        layer = stack.name.removesuffix(experts.GATE_UP).removesuffix(experts.DOWN)
        gate_up, down = weights.get(layer + experts.GATE_UP), weights.get(layer + experts.DOWN)
        hidden_sizes = [part.get("hidden_size") for part in self.settings.parts]
        if gate_up and down and len(down.shape) == 3:
            count, rows, cols = down.shape
            as_rows = gate_up.shape == (count, 2 * cols, rows) and rows in hidden_sizes
            if as_rows and "rows" in self.stack_forms:
                return False
            as_transposed = gate_up.shape == (count, cols, 2 * rows) and cols in hidden_sizes
            if as_transposed and ("transposed" in self.stack_forms or self.has_interleaved_experts):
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
        for keep in self._keep:
            if tails & keep.names or any(re.fullmatch(keep.within, s) for s in segments):
                role = Role[keep.role]
                is_tied = role is Role.HEAD and self.settings.ties_head and LM_HEAD in tails
                return Role.TIED_HEAD if is_tied else role
        if tails & self._split:
            return Role.SPLIT_ON_LOADING
        if tails.isdisjoint(_table().linear):
            return Role.UNKNOWN
        # Without a config, the file may be a part of a model that has no numbered layers.
        return Role.LINEAR if "#" in segments or not self.settings.exists else Role.OUTSIDE

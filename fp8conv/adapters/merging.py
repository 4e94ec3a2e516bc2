"""Gives each weight of a base what an adapter has for it. None of that may be left over."""

from msgspec.structs import replace

from fp8conv.adapters import vocabulary
from fp8conv.adapters.adapter import WRAPPED, Adapter
from fp8conv.adapters.config import MERGE_IN_PEFT
from fp8conv.adapters.experts import ExpertUpdates, is_for_stack
from fp8conv.adapters.layers import BIAS, bias_update, layer_update
from fp8conv.adapters.names import Names
from fp8conv.adapters.product import require_shape
from fp8conv.adapters.vocabulary import Json, renamed
from fp8conv.architectures.families import Family
from fp8conv.checkpoint.derived import cast_tensor, with_replaced_rows
from fp8conv.checkpoint.header import FLOATS, Tensor
from fp8conv.checkpoint.strided import Spill
from fp8conv.checkpoint.weights import Update, Weight, module_of, plain_weight
from fp8conv.errors import InputError, counted, some


class Merge:
    """`weights` and `config` are the merged model's."""

    def __init__(self, weights: dict[str, Weight], config: Json | None, adapter: Adapter) -> None:
        self.weights, self.config, self.notes = dict(weights), config, list[str]()
        self._base, self._adapter, self._family = weights, adapter, Family(config)
        modules = [*adapter.factors, *adapter.token_rows, *map(module_of, adapter.saved)]
        changes_tables = any(map(self._family.may_be_tied, modules))
        self._tie = vocabulary.find_tie(weights, self._family) if changes_tables else None
        self._shares_values = self._tie is not None  # The head still has those of the embedding.
        if self._tie:
            self._copy_embedding_to_head()
        self._names, self._spill = Names(self.weights, self._family), Spill()
        self._unused: list[str] = []

        self._replace_saved_tensors()
        for module, rows in adapter.token_rows.items():
            self._replace_tokens(module, rows)
        self._add_updates()
        if self._unused:
            raise InputError(
                f"the base has no place for {counted(len(self._unused), 'tensor')} of the adapter "
                f"({some(self._unused, 3)}); pass the base that it was trained on, saved with any "
                f"head that training added, or {MERGE_IN_PEFT}"
            )
        self._settle_tie()
        self._settle_vocabulary()

    def _find(self, name: str, tensors: list[Tensor]) -> Weight | None:
        found = self._names.find(name)
        if found is None:
            self._unused += [tensor.name for tensor in tensors]
        return self.weights[found] if found else None

    def _copy_embedding_to_head(self) -> None:
        assert self._tie
        self.weights[self._tie.head] = renamed(self.weights[self._tie.embedding], self._tie.head)

    def _replace_saved_tensors(self) -> None:
        tie, replaced, is_own_copy = self._tie, set(), False
        for name, tensor in self._adapter.saved.items():
            if weight := self._find(name, [tensor]):
                self.weights[weight.name] = self._saved_weight(name, tensor, weight)
                replaced.add(weight.name)
                if tie and weight.name in tie:
                    is_own_copy |= self._adapter.config.has_own_copy_of(module_of(name))
        if tie and is_own_copy:
            self._shares_values = False
        elif tie and tie.embedding in replaced and tie.head not in replaced:
            self._copy_embedding_to_head()

    def _saved_weight(self, name: str, tensor: Tensor, weight: Weight) -> Weight:
        may_grow = vocabulary.is_token_table(weight, self._family)
        wanted = tensor.shape[:1] + weight.shape[1:] if may_grow else weight.shape
        require_shape(name, tensor.shape, weight, wanted)
        if {tensor.dtype, weight.plain_dtype} <= FLOATS:
            tensor = cast_tensor(tensor, weight.plain_dtype)
        elif tensor.dtype != weight.plain_dtype:
            raise InputError(
                f"the adapter's {name} is {tensor.dtype}, and the base's is {weight.plain_dtype}; "
                f"{MERGE_IN_PEFT}"
            )
        return plain_weight(replace(tensor, name=weight.name))

    def _replace_tokens(self, module: str, rows: Tensor) -> None:
        weight = self._find(f"{module}.weight", [rows])
        if weight is None:
            return
        places = self._adapter.config.tokens_of(module)
        require_shape(module, rows.shape, weight, (len(places), *weight.shape[1:]))
        if (
            weight.tensor.dtype not in FLOATS
            or not 0 <= min(places) <= max(places) < weight.shape[0]
        ):
            raise InputError(
                f"the adapter trained tokens that the base's {weight.name} lacks, or holds "
                "quantized; save it with save_embedding_layers=True"
            )
        self.weights[weight.name] = plain_weight(with_replaced_rows(weight.tensor, rows, places))
        if self._tie and self._shares_values and weight.name == self._tie.embedding:
            self._copy_embedding_to_head()

    def _add_updates(self) -> None:
        factors, config = self._adapter.factors, self._adapter.config
        for module, own in factors.items():
            if is_for_stack(module):
                continue
            if weight := self._find(f"{module}.weight", list(own.values())):
                role = self._family.role_of(weight, self.weights)
                self._add(weight, layer_update(module, own, weight, role, config, self._spill))
            if weight and BIAS in own and (bias := self._find(f"{module}.bias", [own[BIAS]])):
                self._add(bias, bias_update(module, own[BIAS], bias, config))

        stacks = [module for module in factors if is_for_stack(module)]
        if not stacks:
            return
        experts = ExpertUpdates(self.weights, self._family, self._names, config)
        for module in dict.fromkeys(module.removesuffix(WRAPPED) for module in stacks):
            if not experts.has_place_for(module):
                self._unused.append(f"{module}.*")
                continue
            for weight, update in experts.updates(module, factors, self._spill):
                self._add(weight, update)

    def _add(self, weight: Weight, update: Update) -> None:
        if self.weights[weight.name].update:
            raise InputError(f"the adapter has two updates for {weight.name}; {MERGE_IN_PEFT}")
        if weight.plain_dtype not in FLOATS:
            raise InputError(
                f"the base's {weight.name} is {weight.plain_dtype}, and only bf16, f16, f32 and "
                f"quantized weights take an update; {MERGE_IN_PEFT}"
            )
        self.weights[weight.name] = replace(weight, update=update)

    def _settle_tie(self) -> None:
        if self._tie is None or self.config is None:
            return
        embedding, head = (self.weights[name] for name in self._tie)
        is_changed = embedding is not self._base[embedding.name]
        was_trained_tied = self._adapter.config.ensure_weight_tying and is_changed
        if was_trained_tied or vocabulary.have_same_values(embedding, head):
            self._copy_embedding_to_head()
            if head.name not in self._base:
                del self.weights[head.name]
            return
        settings = self._family.settings
        if settings.is_encoder_decoder or not settings.generates:
            raise InputError(
                f"the adapter makes {head.name} differ from {embedding.name}, to which it is tied, "
                "and only a decoder-only model can be untied; train with ensure_weight_tying=True"
            )
        self.config = vocabulary.untied(self.config)
        self.notes.append(
            "The adapter makes the head differ from the embedding, so they are untied."
        )

    def _settle_vocabulary(self) -> None:
        tables = [w for w in self._base.values() if vocabulary.is_token_table(w, self._family)]
        names = [weight.name for weight in tables] + list(self._tie or ())
        sizes = {self.weights[name].shape[0]: name for name in names if name in self.weights}
        if len(sizes) > 1:
            found = " and ".join(f"{name} has {size:,}" for size, name in sizes.items())
            raise InputError(
                f"with the adapter, {found} tokens; save it with save_embedding_layers=True"
            )
        if tables and self.config and (old := tables[0].shape[0]) not in sizes:
            (new,) = sizes
            self.config = vocabulary.with_setting(self.config, "vocab_size", old, new)
            self.notes.append(f"The adapter takes the vocabulary from {old:,} to {new:,} tokens.")

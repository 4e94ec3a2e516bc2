"""The updates of linear layers, embeddings and convolutions."""

from msgspec.structs import replace

from fp8conv.adapters.config import AdapterConfig
from fp8conv.adapters.product import Product, is_stored_transposed, require_rank, require_shape
from fp8conv.architectures.roles import Role
from fp8conv.checkpoint.derived import cast_tensor, matrix_of_one
from fp8conv.checkpoint.header import Tensor
from fp8conv.checkpoint.strided import Spill, Strided
from fp8conv.checkpoint.weights import Lengths, Update, Weight, one_matrix
from fp8conv.errors import InputError

BIAS, _LENGTHS = "lora_B.bias", "lora_magnitude_vector"
OF_LAYER = ("lora_A.weight", "lora_B.weight")
_OF_EMBEDDING = ("lora_embedding_A", "lora_embedding_B")


def require_kinds(module: str, factors: dict[str, Tensor], kinds: set[str]) -> None:
    if missing := kinds - factors.keys():
        raise InputError(f"the adapter lacks {module}.{min(missing)}; save it again")
    if extra := factors.keys() - kinds:
        raise InputError(
            f"the adapter has {module}.{min(extra)}, which its config does not call for; use the "
            "config that was saved with it"
        )


def layer_update(
    module: str,
    factors: dict[str, Tensor],
    weight: Weight,
    role: Role,
    config: AdapterConfig,
    spill: Spill,
) -> Update:
    is_embedding = not factors.keys().isdisjoint(_OF_EMBEDDING)
    pair = _OF_EMBEDDING if is_embedding else OF_LAYER
    optional = {BIAS} & factors.keys() | ({_LENGTHS} if config.use_dora else set())
    require_kinds(module, factors, {*pair, *optional})
    is_parameter = config.targets_parameter(f"{module}.weight")
    key = f"{module}.weight" if is_parameter else module
    a, b = (Strided.of(factors[kind], one_matrix(factors[kind].shape)) for kind in pair)
    rank = config.rank_of(key)
    require_rank(module, rank, a.shape[0] == b.shape[1] == rank)

    product = Product(b, a)  # It is [out, in], and DoRA has a length for each of its rows.
    is_in_out = is_embedding or role is Role.CONV1D or (config.fan_in_fan_out and not role.is_head)
    shape = product.shape[::-1] if is_in_out else product.shape
    require_shape(module, shape, weight, one_matrix(weight.shape))
    is_turned = is_in_out != is_stored_transposed(weight)
    # PEFT rounds these two kinds of update before it adds them.
    is_rounded = (is_embedding or is_parameter) and not config.use_dora
    stored = product.transposed() if is_turned else product
    update = stored.update(module, config.scale_of(key), is_rounded, spill)
    if not config.use_dora:
        return update
    lengths = cast_tensor(factors[_LENGTHS], "F32")
    require_shape(f"{module}.{_LENGTHS}", (lengths.size // 4,), weight, product.shape[:1])
    return replace(update, lengths=Lengths(lengths, of_columns=is_turned))


def bias_update(module: str, added: Tensor, bias: Weight, config: AdapterConfig) -> Update:
    require_shape(f"{module}.{BIAS}", added.shape, bias, bias.shape)
    return Update(matrix_of_one(added), cast_tensor(added, "F32"), config.scale_of(module))

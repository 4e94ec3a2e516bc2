"""What a tensor is for. Only linear layers are quantized by default."""

from enum import Enum

from msgspec import Struct


class _Traits(Struct, frozen=True):
    reason: str
    listed: bool = True
    loadable: bool = False
    unknown: bool = False
    moved: bool = True
    has_values_to_round: bool = True
    is_core: bool = True


class Role(Enum):
    """Each role has these attributes.

    reason: Why such a tensor is kept by default.
    listed: A loader might take it for a linear layer, so a config must list it if it is kept.
    loadable: Engines can load it quantized, so a rule may ask for that.
    unknown: It may be a linear layer that the table lacks.
    moved: Loaders may give it another prefix, so a config must list it by a pattern too.
    has_values_to_round: It is a matrix of floats, or a stack of them, and is not empty.
    is_core: In a repeated layer, it counts among the matrices that a conversion is for.
    """

    LINEAR = _Traits("", loadable=True)
    UNKNOWN = _Traits("not known to be a linear layer", loadable=True, unknown=True)
    OUTSIDE = _Traits("outside the repeated layers", loadable=True)

    EMBEDDING = _Traits("an embedding", moved=False, is_core=False)
    HEAD = _Traits("the output head", loadable=True)
    TIED_HEAD = _Traits("the output head, tied to the embedding", moved=False)
    ROUTER = _Traits("an expert router")
    TOWER = _Traits("a vision or audio tower, or its projector", loadable=True, is_core=False)
    PREDICTION = _Traits("a fragile part of multi-token prediction", loadable=True)
    INDEXER = _Traits("a fragile part of sparse attention's indexer", loadable=True)
    COMPRESSOR = _Traits("a compressor of the KV cache, which engines hold unquantized")
    RECURRENT = _Traits("a fragile part of linear attention or Mamba", loadable=True)
    MODULATION = _Traits(
        "a diffusion model's modulation, outside its layers or in 4 bits", loadable=True
    )
    BESIDE_DENOISER = _Traits(
        "a text encoder or autoencoder beside the denoiser", loadable=True, is_core=False
    )
    SHARED = _Traits("shared by several layers", loadable=True)
    UNNAMEABLE = _Traits(
        "vLLM loses this family's layer names, so it would quantize the shared layers too",
        loadable=True,
    )
    INTEGER_LAYER = _Traits("a layer of integer arithmetic, not a plain linear one")
    CONV1D = _Traits("a Conv1D, which is stored transposed and which no loader takes quantized")
    IN_MULTIHEAD = _Traits("part of torch's MultiheadAttention, which bypasses the layer")
    SPLIT_ON_LOADING = _Traits(
        "transformers splits or merges it while loading, and would lose its scales",
        loadable=True,
        moved=False,
    )
    INTERLEAVED_STACK = _Traits(
        "stacked experts with gate and up interleaved, which loaders take only as MXFP4 (-r mxfp4)",
        moved=False,
    )
    OTHER_STACK = _Traits(
        "stacked experts in a layout whose quantized form fp8conv does not know", moved=False
    )

    NOT_A_MATRIX = _Traits(
        "not a matrix (a norm, a bias or the like)", listed=False, has_values_to_round=False
    )
    NOT_FLOAT = _Traits("not bf16, f16 or f32", listed=False, has_values_to_round=False)
    NOT_FLOAT_LAYER = _Traits("not bf16, f16 or f32", moved=False, has_values_to_round=False)
    EMPTY = _Traits("empty", moved=False, has_values_to_round=False)
    CONVOLUTION = _Traits(
        "more than two dimensions (a convolution or the like)", listed=False, is_core=False
    )
    PARAMETER = _Traits("a parameter that is not a layer's weight", listed=False, unknown=True)

    def __init__(self, traits: _Traits) -> None:
        self.reason = traits.reason
        self.listed = traits.listed
        self.loadable = traits.loadable
        self.unknown = traits.unknown
        self.moved = traits.moved
        self.has_values_to_round = traits.has_values_to_round
        self.is_core = traits.is_core and traits.has_values_to_round

    @property
    def is_head(self) -> bool:
        return self in (Role.HEAD, Role.TIED_HEAD)

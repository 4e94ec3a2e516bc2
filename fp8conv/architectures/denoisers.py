"""What ComfyUI and diffusers make of a diffusion model's names."""

import re
from collections.abc import Collection

# The tensors by which ComfyUI recognizes the denoisers whose names it translates from diffusers'.
_REMAPPED = {
    "AuraFlow": [r"\bjoint_transformer_blocks\.0\.attn\."],
    "PixArt": [r"\badaln_single\.emb\.timestep_embedder\.", r"\bpos_embed\.proj\."],
    "Z-Image": [r"\bnoise_refiner\.0\.attention\.(norm_k|to_q)\."],
    "Flux": [r"\bx_embedder\.weight", r"\btransformer_blocks\.0\.attn\.to_q\."],
    "SD3": [r"\bpos_embed\.proj\.weight", r"\btransformer_blocks\.0\.attn\.add_q_proj\."],
    "UNet": [r"\bconv_in\.weight", r"\bdown_blocks\.\d+\.attentions\.\d+\.transformer_blocks\."],
}

# In diffusers 0.44 these have no `from_single_file`, and a folder cannot hold quantized weights.
WITHOUT_SINGLE_FILES = frozenset(
    """
    AceStepTransformer1DModel AllegroTransformer3DModel AnyFlowFARTransformer3DModel
    AnyFlowTransformer3DModel AudioLDM2UNet2DConditionModel BriaFibo2Transformer2DModel
    BriaFiboTransformer2DModel BriaTransformer2DModel CogVideoXTransformer3DModel
    CogView3PlusTransformer2DModel CogView4Transformer2DModel ConsisIDTransformer3DModel
    DiTTransformer2DModel DreamLiteTransformer2DModel EasyAnimateTransformer3DModel
    GlmImageTransformer2DModel HeliosTransformer3DModel HunyuanDiT2DControlNetModel
    HunyuanDiT2DModel HunyuanImageTransformer2DModel HunyuanVideo15Transformer3DModel
    HunyuanVideoFramepackTransformer3DModel Ideogram4Transformer2DModel
    JoyImageEditPlusTransformer3DModel JoyImageEditTransformer3DModel Kandinsky5Transformer3DModel
    Kandinsky6SRTransformer3DModel Kandinsky6Transformer3DModel KandinskyS2VTransformer3DModel
    LatteTransformer3DModel LongCatImageTransformer2DModel LuminaNextDiT2DModel
    MiniMaxH3ImageTransformer2DModel MiniMaxMusic3Transformer1DModel
    NucleusMoEImageTransformer2DModel OmniGenTransformer2DModel OvisImageTransformer2DModel
    PAN2Transformer3DModel PRXTransformer2DModel PixArtTransformer2DModel
    SanaVideoTransformer3DModel SanaWMLTX2RefinerTransformer3DModel SanaWMTransformer3DModel
    StableAudio3DiTModel StableAudioDiTModel Transformer2DModel TransformerTemporalModel UNet1DModel
    UNet2DModel UNet3DConditionModel UNetControlNetXSModel UNetMotionModel
    UNetSpatioTemporalConditionModel
    """.split()  # noqa: SIM905
)


def remapped_by_comfyui(tensors: Collection[str]) -> str | None:
    """The denoiser's family, if its tensors have diffusers' names and ComfyUI translates them."""
    for family, signs in _REMAPPED.items():
        if all(any(map(re.compile(sign).search, tensors)) for sign in signs):
            return family
    return None

"""A denoiser with diffusers' names, in ComfyUI's layout, which diffusers reads from one file."""

from fp8conv.checkpoint.source import Checkpoint
from fp8conv.errors import InputError
from fp8conv.storage.local import LocalStore
from fp8conv.targets.comfyui import ComfyUi

STEM = "diffusion_pytorch_model"  # Of the weight files in a diffusers folder.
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


class Diffusers(ComfyUi):
    name = "diffusers"

    def require_loadable(self, source: Checkpoint) -> None:
        if source.diffusers_class in WITHOUT_SINGLE_FILES:
            raise InputError(
                f"diffusers cannot load a quantized {source.diffusers_class}, as that class has no "
                "from_single_file; use -r comfyui-fp8 for ComfyUI, or --target raw"
            )


def loading_call(source: Checkpoint, output: str) -> str:
    """The Python that loads the output. Without these arguments diffusers fails, or gives noise."""
    model_class, config = "MODEL_CLASS", "FOLDER_WITH_ITS_CONFIG_JSON"
    if source.diffusers_class and source.diffusers_class.isidentifier():
        model_class = source.diffusers_class
        if isinstance(source.store, LocalStore):
            config = source.store.describe()
    return (
        f"diffusers.{model_class}.from_single_file({output!r}, config={config!r}, "
        "quantization_config=diffusers.ComfyQuantizationConfig(), dtype=torch.bfloat16)"
    )

"""A denoiser with diffusers' names, in ComfyUI's layout, which diffusers reads from one file."""

from fp8conv.architectures.denoisers import WITHOUT_SINGLE_FILES
from fp8conv.checkpoint.source import Checkpoint
from fp8conv.dialects.comfyui import ComfyUi
from fp8conv.errors import InputError
from fp8conv.storage.local import LocalStore


class Diffusers(ComfyUi):
    name = "diffusers"
    any_shape_recipe = "diffusers-fp8"

    def require_loadable_model(self, source: Checkpoint) -> None:
        if source.diffusers_class in WITHOUT_SINGLE_FILES:
            raise InputError(
                f"diffusers cannot load a quantized {source.diffusers_class}, as that class has no "
                "from_single_file; use -r comfyui-fp8 for ComfyUI, or --target raw"
            )

    def loading_call(self, source: Checkpoint, output: str) -> str:
        """Without these arguments diffusers fails, or gives noise."""
        model_class, config = "MODEL_CLASS", "FOLDER_WITH_ITS_CONFIG_JSON"
        if source.diffusers_class and source.diffusers_class.isidentifier():
            model_class = source.diffusers_class
            if isinstance(source.store, LocalStore):
                config = source.store.describe()
        return (
            f"diffusers.{model_class}.from_single_file({output!r}, config={config!r}, "
            "quantization_config=diffusers.ComfyQuantizationConfig(), dtype=torch.bfloat16)"
        )

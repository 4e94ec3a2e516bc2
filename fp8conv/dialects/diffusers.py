"""A denoiser with diffusers' names, in ComfyUI's layout, which diffusers reads from one file."""

from fp8conv.architectures.denoisers import WITHOUT_SINGLE_FILES
from fp8conv.checkpoint.source import Checkpoint
from fp8conv.dialects.comfyui import ComfyUi
from fp8conv.errors import InputError
from fp8conv.storage.local import LocalStore

_DTYPE = "dtype=torch.bfloat16"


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
        model_class, config = "MODEL_CLASS", "config='FOLDER_WITH_ITS_CONFIG_JSON'"
        if source.diffusers_class and source.diffusers_class.isidentifier():
            model_class, config = source.diffusers_class, _config_arguments(source) or config
        return (
            f"diffusers.{model_class}.from_single_file({output!r}, {config}, "
            f"quantization_config=diffusers.ComfyQuantizationConfig(), {_DTYPE})"
        )

    def pipeline_script(self, source: Checkpoint, output: str) -> str | None:
        """It names the pipeline's own class, as `DiffusionPipeline` would ignore Wan's denoiser."""
        pipeline = source.pipeline
        if pipeline is None or not (
            pipeline.part.isidentifier() and pipeline.class_name.isidentifier()
        ):
            return None
        revision = f", revision={source.store.revision!r}" if source.store.revision else ""
        arguments = f"{pipeline.store.describe()!r}{revision}, {pipeline.part}=denoiser, {_DTYPE}"
        return (
            "import diffusers, torch\n"
            f"denoiser = {self.loading_call(source, output)}\n"
            f"pipeline = diffusers.{pipeline.class_name}.from_pretrained({arguments})"
        )


def _config_arguments(source: Checkpoint) -> str | None:
    """diffusers reads a config from a local folder or the Hub, and from no bucket."""
    store = source.store
    if isinstance(store, LocalStore):
        return f"config={store.describe()!r}"
    if store.revision is None:
        return None
    owner, name, *folders = store.describe().split("/")
    subfolder = f", subfolder={'/'.join(folders)!r}" if folders else ""
    return f"config={f'{owner}/{name}'!r}{subfolder}, config_revision={store.revision!r}"

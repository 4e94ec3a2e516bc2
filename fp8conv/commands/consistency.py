"""The checks of verify that need only headers: do config, manifest and tensors agree?"""

from collections.abc import Iterator

from fp8conv.checkpoint.files import CONFIG
from fp8conv.checkpoint.header import FLOATS
from fp8conv.checkpoint.manifest import Manifest, manifest_name
from fp8conv.checkpoint.source import Checkpoint, Problem
from fp8conv.checkpoint.weights import module_of
from fp8conv.planning.families import LINEAR, ROUTER, Family
from fp8conv.storage.base import WORK_SUFFIX
from fp8conv.targets.compressed_tensors import CompressedTensors
from fp8conv.targets.reading import Contents


def check_config(checkpoint: Checkpoint, contents: Contents) -> Iterator[Problem]:
    """Find the layers that a loader would take for quantized, or fuse with others, wrongly."""
    family, dialect = Family(checkpoint.config), contents.dialect
    by_class = dialect.name == CompressedTensors.name  # Then heads and towers are targets too.
    fused: dict[str, tuple[str, object]] = {}
    modules = set()
    for name, weight in contents.weights.items():
        if len(weight.shape) != 2 or not name.endswith(".weight"):
            continue
        modules.add(module := module_of(name))
        role, group = family.classify(module)
        linear = role is LINEAR or (role.reason == ROUTER and family.quantizes_routers)
        linear = linear or (by_class and module == "lm_head")
        plain = weight.encoding is None
        if plain and weight.tensor.dtype in FLOATS and linear and dialect.declared(module):
            yield Problem(
                name,
                f"{name} is {weight.tensor.dtype} but is not in the config's ignore list, so a "
                "loader would take it for 8-bit",
            )
        if group and role is LINEAR and checkpoint.config and dialect.name != "raw":
            scheme = weight.encoding and (
                weight.encoding.scheme.dtype,
                weight.encoding.scheme.group,
            )
            first, first_scheme = fused.setdefault(group, (name, scheme))
            if scheme != first_scheme:
                yield Problem(
                    name, f"{name} and {first} are fused by engines, but differ in scheme"
                )
    architectures = str((checkpoint.config or {}).get("architectures"))
    has_head = any(module.endswith("lm_head") for module in modules)
    tied = "ForCausalLM" in architectures and not has_head and family.heads == ["lm_head"]
    if by_class and tied and dialect.declared("lm_head"):
        yield Problem(
            "lm_head", "lm_head is tied to the embedding, but is not in the config's ignore list"
        )
    if dialect.name in ("compressed-tensors", "fp8", "mxfp8") and not any(
        w.encoding for w in contents.weights.values()
    ):
        yield Problem(CONFIG, f"{CONFIG} has a quantization config, but no weight is quantized")


def check_inventory(checkpoint: Checkpoint, manifest: Manifest) -> Iterator[Problem]:
    """Find the files and tensors that are missing, extra, or not of the recorded size and type."""
    files = checkpoint.files
    for name, record in manifest.files.items():
        if name not in files:
            yield Problem(name, f"{name} is missing")
        elif files[name].size != record.size:
            yield Problem(name, f"{name} has {files[name].size:,} bytes, not {record.size:,}")
    for name in files.keys() - manifest.files.keys() - {manifest_name(checkpoint.single_file)}:
        # Downloading or committing a model adds these.
        if not name.startswith((".cache/", ".gitattributes", WORK_SUFFIX)):
            yield Problem(name, f"{name} is not in the manifest")

    readable = {header.file.name for header in checkpoint.headers}
    expected = {
        n: stored for entry in manifest.tensors.values() for n, stored in entry.stored.items()
    }
    for name, stored in expected.items():
        tensor = checkpoint.tensors.get(name)
        if tensor is None:
            if stored.file in readable:
                yield Problem(name, f"{name} is missing from {stored.file}")
        elif (tensor.file.name, tensor.dtype, tensor.shape) != (
            stored.file,
            stored.dtype,
            stored.shape,
        ):
            yield Problem(
                name,
                f"{name} is {tensor.dtype} {list(tensor.shape)} in {tensor.file.name}, but the "
                f"manifest says {stored.dtype} {list(stored.shape)} in {stored.file}",
            )
    for name in checkpoint.tensors.keys() - expected.keys():
        yield Problem(name, f"{name} is not in the manifest")

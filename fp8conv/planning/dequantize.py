"""The jobs and the config of a dequantization."""

from fp8conv.checkpoint.source import Checkpoint
from fp8conv.errors import InputError
from fp8conv.planning.conversion import Work, unquantized_config
from fp8conv.planning.experts import plain_jobs
from fp8conv.planning.families import Family
from fp8conv.targets.reading import Contents

CONFIG_DTYPES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32"}


def plan_dequantize(source: Checkpoint, contents: Contents, dtype: str) -> Work:
    if dtype not in CONFIG_DTYPES:
        raise InputError(f"dtype must be one of {', '.join(CONFIG_DTYPES)}, not '{dtype}'")
    if not any(weight.encoding for weight in contents.weights.values()):
        raise InputError(f"{source} has no quantized weights, so there is nothing to dequantize")
    family = Family(source.config)
    jobs = plain_jobs(contents.weights, family, dtype.upper(), "unquantized in the source")
    name = CONFIG_DTYPES[dtype]
    config = unquantized_config(source.config, dtype=name, torch_dtype=name)
    return Work(operation="dequantize", jobs=jobs, config=config, dtype=dtype)

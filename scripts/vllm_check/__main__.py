"""Loads each checkpoint with vLLM's own loader, and prints its problems and then a verdict.

These are vLLM's: reading the config, matching the ignore list, building the model, and loading its
weights. These are not run: the kernels and their limits, a forward pass, and tensor parallelism.
The status is 1 if any checkpoint has a problem.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from pathlib import Path

import torch
from msgspec import Struct, json
from safetensors.torch import save_file
from torch import nn

from vllm_check.audit import Weights, explain, load, named_parameters, schemes
from vllm_check.stubs import stub_all

DUMP = "vllm-parameters.dump"


class Result(Struct):
    checkpoint: str
    problems: list[str]
    modules: dict[str, str]  # The class of vLLM's that holds each one's weights.


@contextmanager
def build(checkpoint: Path, rendezvous: Path) -> Iterator[tuple[nn.Module, Weights]]:
    """Yield vLLM's empty model for the checkpoint and vLLM's stream of its tensors."""
    from vllm import distributed
    from vllm.config import LoadConfig, ModelConfig, VllmConfig, set_current_vllm_config
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.utils.torch_utils import set_default_torch_dtype

    model_config = ModelConfig(model=str(checkpoint), skip_tokenizer_init=True, enforce_eager=True)
    config = VllmConfig(model_config=model_config, load_config=LoadConfig(use_tqdm_on_load=False))
    loader = get_model_loader(config.load_config)
    with set_current_vllm_config(config), set_default_torch_dtype(model_config.dtype):
        distributed.init_distributed_environment(1, 0, rendezvous.as_uri(), 0, "gloo")
        distributed.initialize_model_parallel()
        try:
            model = loader.create_model(config, model_config)
            yield model, loader.get_all_weights(model_config, model)
        finally:
            torch.distributed.destroy_process_group()


def check(checkpoint: Path, dump: bool) -> Result:
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        os.environ["VLLM_CACHE_ROOT"] = scratch
        try:
            with build(checkpoint.resolve(), Path(scratch, "rendezvous")) as (model, weights):
                problems = load(model, weights)
        except Exception as error:
            traceback.print_exc()
            return Result(str(checkpoint), [f"cannot load: {explain(error)}"], {})
    if dump:
        copies = {name: p.data.contiguous().clone() for name, p in named_parameters(model)}
        save_file(copies, checkpoint / DUMP)
    return Result(str(checkpoint), problems, schemes(model))


def print_result(result: Result, verbose: bool) -> None:
    if verbose:
        for name, kind in result.modules.items():
            print(f"module {name}: {kind}")
    for problem in result.problems:
        print(problem)
    counts = sorted(Counter(result.modules.values()).items())
    kinds = ", ".join(f"{count} {kind}" for kind, count in counts)
    print(f"{'FAIL' if result.problems else 'OK'} {result.checkpoint}: {kinds}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(prog="run", description=__doc__)
    parser.add_argument("checkpoints", type=Path, nargs="+", metavar="CHECKPOINT")
    parser.add_argument("--verbose", action="store_true", help="list how each module was built")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each")
    parser.add_argument("--sm", type=int, default=100, help="the compute capability to report")
    parser.add_argument("--dump", action="store_true", help=f"save what was loaded, as {DUMP}")
    options = parser.parse_args()
    with redirect_stdout(sys.stderr):
        stub_all(options.sm)
    failed = False
    # vLLM has global state, so each checkpoint gets a process. Forking saves importing again.
    with multiprocessing.get_context("fork").Pool(maxtasksperchild=1) as pool:
        for result in pool.imap(partial(check, dump=options.dump), options.checkpoints):
            failed = failed or bool(result.problems)
            if options.json:
                print(json.encode(result).decode(), flush=True)
            else:
                print_result(result, options.verbose)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

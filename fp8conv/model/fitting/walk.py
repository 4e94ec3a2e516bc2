"""Takes the streams through a model's blocks, fitting each block or finding it fitted already."""

import struct

import torch
from msgspec import Struct
from zlib_ng.zlib_ng import crc32

from fp8conv.dialects import TARGETS
from fp8conv.dialects.base import rounded_inputs
from fp8conv.model.fitting.block import BlockFitter, Streams, rounded_to_nearest
from fp8conv.model.fitting.layers import Layer, PlannedWeights
from fp8conv.model.fitting.smoothing import Smoother, gains_from_smoothing
from fp8conv.model.fitting.stages import Probe, Stage
from fp8conv.model.fitting.storing import BlockReader, BlockWriter
from fp8conv.model.fitting.streams import BlockRunner, Stream, advance_outside_blocks, fused_norms
from fp8conv.model.inputs import InputWatch
from fp8conv.model.layered import OUTSIDE, LayeredModel, Parameters
from fp8conv.model.libraries import cannot_run
from fp8conv.model.rounding import round_input
from fp8conv.model.runner import BlockCall, Loader, Pass, pausing, tensors_in
from fp8conv.model.tasks import Batch, Task
from fp8conv.model.watching import OnInput
from fp8conv.output.fit_folder import FitFolder, FittedBlock
from fp8conv.recipes.recipe import Recipe, Static, is_static
from fp8conv.recipes.scheme import Scheme
from fp8conv.runtime.executor import Progress


class Version(Struct):
    """The model as fitted, or with nearest rounding."""

    task: Task  # It compares the held-out outputs with the source's.
    inputs: InputWatch | None  # Of the stream that its static scales come from.


class Walk:
    def __init__(
        self,
        model: LayeredModel,
        planned: PlannedWeights,
        recipe: Recipe,
        folder: FitFolder,
        fitted: Version,
        nearest: Version,
    ) -> None:
        self._model, self._planned, self._recipe, self._folder = model, planned, recipe, folder
        self._fitted, self._nearest = fitted, nearest
        self._runner: BlockRunner | None = None
        self.blocks: dict[str, FittedBlock] = {}
        self.resumed = 0

    @property
    def source_is_running(self) -> bool:
        return self._runner is not None and self._runner.stream is self._streams.source

    def run(self, held_out: list[Batch], others: list[Batch], progress: Progress | None) -> None:
        """The first held-out batch is run several times over, so it should be small."""
        model, self._held_out = self._model, held_out

        def stream(batches: list[Batch], inputs: InputWatch | None = None) -> Stream:
            passes = {number: Pass(model, batch.inputs) for number, batch in enumerate(batches)}
            return Stream(passes, inputs.watchers if inputs else {})

        streams = self._streams = Streams(
            source=stream(held_out + others, self._nearest.inputs),
            fitted=stream(held_out + others, self._fitted.inputs),
            scored_fitted=stream(held_out),
            scored_nearest=stream(held_out),
        )
        to_come = {block for block in model.blocks if self._needs_all_tokens(block)}
        total, done = sum(map(model.bytes_of, model.blocks)), 0
        passes = [each for stream in streams.all() for each in stream.passes.values()]
        self._basis = model.checksum_of(OUTSIDE)
        with pausing([model], passes, after_blocks=True) as (loader,):
            while block := self._go_to_next_block(only_held_out=not to_come):
                self._enter(loader, block)
                to_come.discard(block)
                done += model.bytes_of(block)
                if progress:
                    progress(min(done, total), total)

    def _needs_all_tokens(self, block: str) -> bool:
        has_cache = any(
            name.startswith(f"{block}.") for name in self._model.attention_paths.values()
        )
        return self._planned.has_quantized(block) or (self._recipe.kv_cache == "fp8" and has_cache)

    def _go_to_next_block(self, only_held_out: bool) -> str | None:
        """Batches that reach the model's output instead are scored, one at a time."""
        streams, blocks = self._streams, set()
        if only_held_out:
            self._drop_fitting_tokens()
        for number in list(streams.source.passes):
            own = [stream for stream in streams.all() if number in stream.passes]
            is_first = not streams.source.passes[number]
            for stream in own:
                advance_outside_blocks(self._model, stream, number)
            calls = [stream.passes[number].waiting for stream in own]
            blocks |= {call.block if call else None for call in calls}
            if calls[0] is None:
                self._score(number, [stream.passes.pop(number) for stream in own])
            elif is_first:
                streams.fitted.passes[number].share_input_with(streams.source.passes[number])
        if len(blocks) > 1:
            raise cannot_run(self._model.checkpoint, "its tokens take different ways through it")
        return blocks.pop()

    def _drop_fitting_tokens(self) -> None:
        for stream in self._streams.all():
            for number in [each for each in stream.passes if not self._streams.is_held_out(each)]:
                stream.passes.pop(number).drop()
        torch.cuda.empty_cache()  # The logits are too large to reuse the pieces that were freed.

    def _score(self, number: int, passes: list[Pass]) -> None:
        if number < len(self._held_out):
            source, _, fitted, nearest = (each.output for each in passes)
            self._fitted.task.add(self._held_out[number], source, fitted)
            self._nearest.task.add(self._held_out[number], source, nearest)
        for each in passes:
            each.output = None

    def _enter(self, loader: Loader, block: str) -> None:
        model, streams = self._model, self._streams
        loader.hold({block})
        loader.read_ahead({block})
        parameters = model.held[block]
        for stream in streams.all():
            stream.parameters = dict(parameters)
        layers, runner = self._planned.layers(parameters), BlockRunner(model, block)
        self._runner = runner
        self._basis = crc32(struct.pack("<I", model.checksum_of(block)), self._basis)
        with fused_norms(runner.module, tensors_in(self._call(0))[0]), runner.open():
            number = len(self.blocks)
            stored = self.blocks.get(block) or self._folder.finished(number, self._basis)
            if stored:
                self.resumed += bool(layers) and block not in self.blocks
                self._restore(runner, layers, stored)
            else:
                stored = self._folder.start_block(number, self._basis)
                self._fit(runner, layers, BlockWriter(self._folder, stored))
                self._folder.finish_block()
            self.blocks[block] = stored
            if self._fitted.inputs:  # It must see the inputs of all the layers.
                runner.forget_outputs()
            runner.finish_all(streams.fitted)
            self._finish_scored(runner, streams.scored_fitted, layers, streams.fitted.parameters)
        self._folder.wait()
        self._basis = crc32(stored.identity(), self._basis)
        loader.release_all_but(set())
        for stream in streams.all():
            stream.parameters = {}

    def _call(self, number: int) -> BlockCall:
        call = self._streams.source.passes[number].waiting
        assert call
        return call

    def _fit(self, runner: BlockRunner, layers: list[Layer], writer: BlockWriter) -> None:
        streams, source = self._streams, self._streams.source.parameters
        unrouted, stages, factors = [each for each in layers if not each.is_routed], [], {}
        changed: Parameters = {}
        if unrouted:
            probe = Probe(self._model, runner, source, self._call(0))
            stages = probe.stages(unrouted)
            smoother = self._smooth(probe, stages, layers)
            changed, factors = smoother.changed, smoother.factors
            del probe, smoother
        streams.fitted.parameters |= changed
        for name, tensor in changed.items():
            if item := self._planned.kept_item(name):
                writer.add_kept(item, tensor)

        fitter = BlockFitter(runner, streams, layers, writer, smoothed=set(changed))
        del changed
        for stage in stages:
            fitter.fit_stage(stage, factors.get(stage), is_last=stage is stages[-1])
        if not stages:
            runner.finish_all(streams.source)
        self._finish_nearest(runner, layers)
        fitter.fit_the_rest()

    def _smooth(self, probe: Probe, stages: list[Stage], layers: list[Layer]) -> Smoother:
        smoother = Smoother(probe, self._planned, layers, self._streams.source.parameters)
        inputs, earlier = None, list[str]()
        # Scales that the recipe gives are for the inputs as the source has them.
        some_are_given = any(isinstance(layer.scheme.activations, Static) for layer in layers)
        if not self._recipe.fit_options.smooth or some_are_given:
            return smoother
        # A factor in the values would reach the KV cache, whose scales may be the source's.
        attentions = tuple(f"{path}." for path in self._model.attention_paths.values())
        for stage in stages:
            scheme = self._rounded_inputs(stage.layers[0])
            if scheme and gains_from_smoothing(scheme):
                inputs = inputs or probe.trace(self._call(len(self._held_out))).inputs
                makers, x = [stage.norm] if stage.norm else earlier, inputs[stage.readers[0]]
                smoother.smooth(
                    stage, makers, x, scheme, is_static(stage.layers[0].scheme.activations)
                )
            earlier = [name for name in reversed(stage.readers) if not name.startswith(attentions)]
        return smoother

    def _restore(self, runner: BlockRunner, layers: list[Layer], stored: FittedBlock) -> None:
        runner.finish_all(self._streams.source)
        self._finish_nearest(runner, layers)
        reader, parameters = BlockReader(self._folder, stored), self._streams.fitted.parameters
        parameters |= reader.changed_kept(self._planned, parameters)
        for layer in layers:
            reader.fill(layer, layer.matrices(parameters[layer.parameter]))

    def _finish_nearest(self, runner: BlockRunner, layers: list[Layer]) -> None:
        source, stream = self._streams.source.parameters, self._streams.scored_nearest
        self._finish_scored(runner, stream, layers, source | rounded_to_nearest(layers, source))
        stream.parameters = {}
        self._model.install(source)  # This frees the rounded copies.

    def _finish_scored(
        self, runner: BlockRunner, stream: Stream, layers: list[Layer], parameters: Parameters
    ) -> None:
        version = self._fitted if stream is self._streams.scored_fitted else self._nearest
        rounders = {layer.parameter: self._rounder(layer, version) for layer in layers}
        stream.parameters = parameters
        stream.watchers = {name: rounder for name, rounder in rounders.items() if rounder}
        runner.finish_all(stream)

    def _rounded_inputs(self, layer: Layer) -> Scheme | None:
        has_no_engine = TARGETS[self._recipe.target].takes_any_tensor
        if has_no_engine and layer.scheme.activations == "dynamic":
            return None
        return rounded_inputs(layer.scheme)

    def _rounder(self, layer: Layer, version: Version) -> OnInput | None:
        scheme = self._rounded_inputs(layer)
        if scheme is None:
            return None
        amax = None
        if isinstance(layer.scheme.activations, Static):
            scales = (item.input_scale or 0.0 for items in layer.items for item in items)
            amax = max(scales) * scheme.format.largest
        elif layer.scheme.activations == "static" and version.inputs:
            amax = version.inputs.figures[layer.parameter].amax
        return lambda x, expert: round_input(x, scheme, amax)

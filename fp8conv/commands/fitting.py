"""Joins a fit to a conversion: the plan is made once before it, and once with its results."""

from fp8conv.errors import InputError
from fp8conv.model import importing_torch
from fp8conv.model.text import TextOptions
from fp8conv.output.destination import Destination
from fp8conv.output.fit_folder import FitFolder
from fp8conv.output.writing import Fitter
from fp8conv.plan.fitted import with_fitted_weights
from fp8conv.plan.plan import Plan
from fp8conv.plan.quantize import plan_quantize
from fp8conv.recipes.recipe import Recipe
from fp8conv.runtime.executor import Progress


class Fitting:
    def __init__(
        self, recipe: Recipe, text: TextOptions, device: str, progress: Progress | None
    ) -> None:
        self._recipe, self._text, self._device, self._progress = recipe, text, device, progress
        self.device: str | None = None  # Where the model ran, once it has.
        self.resumed_blocks = 0

    def prepare(self, plan: Plan, destination: Destination) -> Fitter:
        """Read the text, and make it part of the plan's fingerprint."""
        if destination.store.remote and destination.single_file:
            raise InputError(
                f"a fit cannot keep its work beside {destination}; write to a folder instead"
            )
        with importing_torch():
            from fp8conv.model.fitting.fit import Fit

        fit = Fit(plan, self._text, self._device)
        plan.conversion.side_inputs.add_to_checksum(fit.key())

        def fitter(folder: FitFolder) -> Plan:
            fitted = fit.run(folder, self._progress)
            self.device, self.resumed_blocks = fit.device, fitted.resumed_blocks
            is_one_file = plan.single_file is not None
            conversion = plan_quantize(
                plan.source, plan.contents, self._recipe, is_one_file, fitted.statistics
            )
            conversion.jobs = [with_fitted_weights(job, fitted) for job in conversion.jobs]
            conversion.fit = fitted.record
            return plan.with_conversion(conversion)

        return fitter

"""Finds and loads recipes: the built-in ones, and YAML files."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import asdict

from fp8conv import _native
from fp8conv.errors import InputError, nearest, some
from fp8conv.recipes.patterns import LayerRanges
from fp8conv.recipes.scheme import Scheme
from fp8conv.recipes.yaml_text import MAX_BYTES, read_mapping, read_yaml

RecipeSource = str | os.PathLike[str] | Mapping[str, Any]  # A built-in name, a file, or its keys.
DEFAULT_RECIPE, DIFFUSERS_RECIPE = "fp8-channel", "diffusers-fp8"
AUTO = "auto"  # As a target: compressed-tensors, unless the model's experts need another.
_BUILT_IN = Path(_native.__file__).with_name("configs")


class Static(Struct, frozen=True, forbid_unknown_fields=True):
    """Activation scales, from a file that `fp8conv calibrate` wrote, or one number for all."""

    static: str | float

    def __post_init__(self) -> None:
        if not isinstance(self.static, str) and not 2.0**-126 <= self.static < 2.0**127:
            raise ValueError("static must be a file or a positive number that float32 holds")


Activations = Literal["dynamic", "static", "none"] | Static  # "static" is measured in the run.
KvCache = Literal["source", "fp8", "none"]  # "source" carries over any scales that the source has.


def is_static(activations: Activations) -> bool:
    return activations == "static" or isinstance(activations, Static)


class FitOptions(Struct, frozen=True, forbid_unknown_fields=True):
    """`smooth: false` leaves the norms alone, for adapters that are served on top."""

    smooth: bool = True


class LayerScheme(Scheme, frozen=True, kw_only=True, cache_hash=True):
    """A scheme, together with what happens to the inputs of the layers that have it."""

    activations: Activations
    has_own_activations: bool = False  # A rule has made them differ from the recipe's.

    def __str__(self) -> str:
        if not self.has_own_activations:
            return super().__str__()
        kind = "static" if isinstance(self.activations, Static) else self.activations
        return f"{super().__str__()} (activations: {kind})"


class Rule(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Keeps the modules that match and lie in `layers`, or quantizes them.

    `scheme` amends the recipe's, and `activations` replaces the recipe's.
    """

    NEEDS_ONE_OF: ClassVar = ("match", "layers")

    match: str | tuple[str, ...] | None = None
    keep: bool = False
    scheme: Scheme | None = None
    activations: Activations | None = None
    layers: int | str | tuple[int | str, ...] | None = None

    def __post_init__(self) -> None:
        if self.keep and (self.scheme or self.activations):
            raise ValueError("a rule has `keep: true` or a `scheme` and `activations`, not both")
        if () in (self.match, self.layers):
            raise ValueError("a rule's `match` and `layers` may not be empty lists")
        if self.layers is not None:
            LayerRanges(self.layers)

    @property
    def patterns(self) -> tuple[str, ...]:
        return (self.match,) if isinstance(self.match, str) else self.match or ("**",)

    def __str__(self) -> str:
        patterns = some(f"'{pattern}'" for pattern in self.patterns)
        if self.layers is None:
            return patterns
        layers = f"layers {LayerRanges(self.layers)}"
        return f"{patterns} in {layers}" if self.match else layers


class Recipe(Struct, frozen=True, forbid_unknown_fields=True):
    """What to write, in which dialect, for which modules."""

    target: str = AUTO
    scheme: Scheme = Scheme()
    output: Literal["quantized", "fake", "scales"] = "quantized"
    activations: Activations = "dynamic"
    rules: tuple[Rule, ...] = ()
    kv_cache: KvCache = "source"
    fit: bool | FitOptions = False

    def __post_init__(self) -> None:
        if self.needs_statistics and self.output != "quantized":
            raise ValueError("`activations: static` and `kv_cache: fp8` need `output: quantized`")

    def require_can_fit(self) -> None:
        if self.fit and self.output != "quantized":
            raise InputError("fitting needs `output: quantized`; change the recipe, or drop --fit")
        for scheme in self.schemes if self.fit else ():
            is_given = scheme.scale_from is not None or scheme.smoothing
            if is_given or scheme.also_columnwise or scheme.format.transposed:
                raise InputError(
                    "fitting cannot go with scale_from, smoothing or column-wise MX; change the "
                    "recipe, or drop --fit"
                )

    @property
    def fit_options(self) -> FitOptions:
        return self.fit if isinstance(self.fit, FitOptions) else FitOptions()

    def layer_scheme(self, rule: Rule | None = None) -> LayerScheme:
        """For the layers that a rule quantizes or, without one, for all others."""
        scheme = (rule and rule.scheme) or self.scheme
        activations = (rule and rule.activations) or self.activations
        is_own = activations != self.activations
        return LayerScheme(**asdict(scheme), activations=activations, has_own_activations=is_own)

    @property
    def schemes(self) -> list[LayerScheme]:
        return [self.layer_scheme(rule) for rule in (None, *self.rules)]

    @property
    def measures_activations(self) -> bool:
        return "static" in (self.activations, *(rule.activations for rule in self.rules))

    @property
    def needs_statistics(self) -> bool:
        """Whether the model must be run on text before it can be converted."""
        return self.measures_activations or self.kv_cache == "fp8"

    @property
    def takes_text(self) -> bool:
        return bool(self.fit) or self.needs_statistics


def built_in_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_BUILT_IN.glob("*.yaml"), key=lambda p: p.stem)}


def recipe_path(recipe: str | os.PathLike[str]) -> Path:
    """The file behind a built-in name or a path."""
    known, path = built_in_recipes(), Path(recipe).expanduser()
    if isinstance(recipe, str) and recipe.lower() in known:
        return known[recipe.lower()]
    if not path.exists() or path.is_dir():
        raise InputError(
            f"recipe '{recipe}' is neither a file nor built in; the nearest built-in is "
            f"{nearest(str(recipe), known)}, and `fp8conv recipes` lists them all"
        )
    return path


def load_recipe(recipe: RecipeSource, targets: Iterable[str]) -> Recipe:
    """Read a recipe whose target is one of `targets`.

    Each rule's scheme is completed from the recipe's. Files are found beside the recipe or, for a
    mapping, from the working directory.
    """
    choices = {"target": (AUTO, *targets)}
    if isinstance(recipe, Mapping):
        name, folder = "the recipe", Path()
        fields = read_mapping(recipe, Recipe, name, choices)
    else:
        path = recipe_path(recipe)
        try:
            with path.open("rb") as file:
                data = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise InputError(f"cannot read recipe {path}: {error.strerror}") from None
        name, folder = str(path), path.parent
        fields = read_yaml(data, Recipe, name, choices)

    def locate(mapping: Any, *keys: str) -> None:
        for key in keys:
            if isinstance(mapping, dict) and isinstance(mapping.get(key), str):
                mapping[key] = os.path.abspath(folder / os.path.expanduser(mapping[key]))

    base = fields.get("scheme", {})
    for rule in fields.get("rules", ()):
        locate(rule.get("activations"), "static")
        if "scheme" in rule:
            rule["scheme"] = _amended(base, rule["scheme"])
            locate(rule["scheme"], "scale_from", "smoothing")
    locate(base, "scale_from", "smoothing")
    locate(fields.get("activations"), "static")
    try:
        return msgspec.convert(fields, Recipe)
    except msgspec.ValidationError as error:
        raise InputError(f"{name}: {str(error).replace('`$.', '`')}") from None


def _amended(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Schemes of 4 and of 8 bits have little in common, so one takes no keys from the other."""
    dtypes = base.get("dtype"), changes.get("dtype", base.get("dtype"))
    return changes if dtypes.count("e2m1") == 1 else base | changes

"""What every layer shares: lazy initialization, dotted names, and its parameters and states."""

import functools
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, Self

from sonnx_q.eager import batch
from sonnx_q.eager.tensor import Tensor, array_from
from sonnx_q.errors import InputError, UnsupportedError
from sonnx_q.formats.dtypes import FLOAT32, is_float
from sonnx_q.formats.table import number_format

_BOOKKEEPING = ("_registered", "_owned", "_ever_trained")
LAYERS: "weakref.WeakValueDictionary[int, Layer]" = weakref.WeakValueDictionary()
"""In the order in which they were made, by which ranks tell them apart."""


def parameter(like: Tensor | None, *shape: int) -> Tensor:
    """Zeros to be trained, in the float type of `like`."""
    dtype = like.data.dtype if like is not None and is_float(like.data.dtype) else FLOAT32
    return Tensor(shape, dtype=dtype, stores_grad=True)


def matches(name: str | None, patterns: Collection[str]) -> bool:
    """Whether a name is, lies under, or fits the wildcards of one of the patterns."""
    text = name or ""
    return any(text == p or text.startswith(f"{p}.") or fnmatchcase(text, p) for p in patterns)


def checked_patterns(given: str | Collection[str], names: Collection[str | None], kind: str) -> list[str]:
    patterns = [given] if isinstance(given, str) else list(given)
    for pattern in patterns:
        if not any(matches(name, [pattern]) for name in names):
            raise InputError(f"{pattern!r} matches no {kind}")
    return patterns


def _initializing(forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def wrapper(self: "Layer", *inputs: Any, **options: Any) -> Any:
        if batch.scope.get() is None:
            with batch.pass_over([*inputs, *options.values()], self._is_model):
                return wrapper(self, *inputs, **options)
        if not self._initialized:
            self.initialize(*inputs, **options)
            self._settle()
        return forward(self, *inputs, **options)

    return wrapper


def _settling(initialize: Callable[..., None]) -> Callable[..., None]:
    """A layer that wraps another may initialize it by hand, and `forward` must not do that again."""

    @functools.wraps(initialize)
    def wrapper(self: "Layer", *inputs: Any, **options: Any) -> None:
        initialize(self, *inputs, **options)
        if inputs and type(self).initialize is wrapper:  # and not on the way through a subclass's
            self._settle()

    return wrapper


def _with_items(path: str, value: Any, outer: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    yield path, value
    if isinstance(value, dict | list | tuple) and id(value) not in outer:  # one may hold itself
        for index, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _with_items(f"{path}.{index}", item, (*outer, id(value)))


class Layer:
    """Assign sublayers and parameters as attributes, and write `forward`.

    `initialize` runs once, with the arguments of the first `forward`, so it can size parameters by them.

    Example:
        >>> class Scale(layer.Layer):
        ...     def initialize(self, x):
        ...         self.gain = Tensor(x.shape[-1:], stores_grad=True).set_value(2)
        ...     def forward(self, x):
        ...         return self.gain * x
        >>> scale = Scale()
        >>> scale(m[0])
        [2. 4. 6.]
        >>> scale.get_params()
        {'gain': [2. 2. 2.]}
    """

    name: str | None = None
    _initialized = _is_model = False
    _state_names: tuple[str, ...] = ()
    """The attributes that are saved with the parameters, but not trained."""

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        if (arguments or options) and cls.__init__ is object.__init__:
            raise TypeError(f"{cls.__name__}() takes no arguments")
        layer = super().__new__(cls)
        LAYERS[id(layer)] = layer
        return layer

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "forward" in vars(cls):
            cls.forward = _initializing(cls.forward)  # type: ignore[method-assign]
        if "initialize" in vars(cls):
            cls.initialize = _settling(cls.initialize)  # type: ignore[method-assign]

    def initialize(self, *inputs: Any, **options: Any) -> None:
        """Write this to make parameters that fit the `inputs` and `options` of the first `forward`."""

    def _settle(self) -> None:
        self._initialized = True
        self._name_members()

    def forward(self, *inputs: Any, **options: Any) -> Any:
        """Write this to compute the result from the `inputs` and `options` of a call."""
        raise UnsupportedError(f"{type(self).__name__} does not define forward")

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        """`forward` with `inputs` and `options`."""
        return self.forward(*inputs, **options)

    def __setattr__(self, key: str, value: Any) -> None:
        super().__setattr__(key, value)
        if key == "name" or isinstance(value, Layer | Tensor):
            self._name_members(None if key == "name" else key)

    def register_layers(self, *layers: Any) -> None:
        """Make sublayers of `layers` held elsewhere, named `<Class>_<position>` or by a dict's keys."""
        registered = vars(self).setdefault("_registered", {})
        if len(layers) == 1 and isinstance(layers[0], Mapping):
            registered.update(layers[0])
        else:
            numbered = enumerate(layers, len(registered))
            registered.update({f"{type(x).__name__}_{position}": x for position, x in numbered})
        self._name_members()

    def _members(self) -> Iterator[tuple[str, Any]]:
        """Each attribute, and each item of its lists and dicts, under its first key."""
        seen: set[int] = set()
        public = [(key, x) for key, x in vars(self).items() if key not in _BOOKKEEPING]
        for key, value in [*vars(self).get("_registered", {}).items(), *public]:
            for path, member in _with_items(key, value):
                if self._holds(key, member) and id(member) not in seen:
                    seen.add(id(member))
                    yield path, member

    def _holds(self, key: str, member: Any) -> bool:
        if isinstance(member, Tensor):
            return self._is_parameter(member) or key in self._state_names
        return isinstance(member, Layer)

    def _is_parameter(self, x: Tensor) -> bool:
        """One that is frozen by clearing `stores_grad` still counts, or a checkpoint would lose it."""
        return x.stores_grad or any(x is own for own in vars(self).get("_ever_trained", {}).values())

    def _sublayers(self) -> list["Layer"]:
        return [member for _, member in self._members() if isinstance(member, Layer)]

    def _descendants(self) -> Iterator["Layer"]:
        yield self
        for sublayer in self._sublayers():
            yield from sublayer._descendants()

    def _path(self, key: str) -> str:
        return f"{self.name}.{key}" if self.name else key

    def _name_members(self, only: str | None = None) -> None:
        owned = vars(self).setdefault("_owned", {})  # a tied or hand-named tensor keeps its name
        members = dict(self._members())
        if type(self).get_states is not Layer.get_states:  # it may list any of its leaves by their names
            leaves = {key: x for key, x in vars(self).items() if isinstance(x, Tensor) and x.creator is None}
            members = leaves | members
        for key, member in members.items():
            if only not in (None, key):
                continue
            if isinstance(member, Layer):
                member.name = self._path(key)
                continue
            if member.stores_grad:
                vars(self).setdefault("_ever_trained", {})[key] = member
            if member.name is None or owned.get(key) is member:
                member.name, owned[key] = self._path(key), member

    def _tensors(self) -> dict[str, Tensor]:
        """This layer's own parameters and states."""
        own = [(key, x) for key, x in self._members() if isinstance(x, Tensor)]
        return {x.name or self._path(key): x for key, x in own}

    def get_params(self) -> dict[str, Tensor]:
        """The parameters that exist so far, by dotted path."""
        own = {name: x for name, x in self._tensors().items() if self._is_parameter(x)}
        return _merged(own, *(sublayer.get_params() for sublayer in self._started()))

    def get_states(self) -> dict[str, Tensor]:
        """The parameters, the running statistics and the ranges of quantizers."""
        return _merged(self.get_params(), self._tensors(), *(x.get_states() for x in self._started()))

    def _started(self) -> list["Layer"]:
        """A subclass's own `get_params` may count on `initialize` having run."""
        return [x for x in self._sublayers() if x._initialized or type(x).get_params is Layer.get_params]

    def set_params(self, parameters: Mapping[str, Any] | None = None, **named: Any) -> None:
        """Copy Tensors or arrays into the parameters of the same names. Other names are passed over.

        Args:
            parameters: By dotted path, as `get_params` gives them.
            **named: By their names within this layer.

        Raises:
            InputError: If there are no parameters yet, no name fits, or a shape differs.
        """
        self._assign(
            self.get_params(), {**(parameters or {}), **{self._path(k): v for k, v in named.items()}}
        )

    def set_states(self, states: Mapping[str, Any]) -> None:
        """As `set_params`, for `states` such as `get_states` gives."""
        self._assign(self.get_states(), states)

    def _assign(self, own: Mapping[str, Tensor], given: Mapping[str, Any]) -> None:
        given = self._under_own_names(given)
        if given and not own and not self._initialized:
            raise InputError(
                f"{type(self).__name__} has no parameters yet; compile it, or run it once, first"
            )
        if given and own and own.keys().isdisjoint(given):
            raise InputError(
                f"none of the names fits: got {next(iter(given))!r}, expected {next(iter(own))!r}, say"
            )
        checked = {}
        for name in own.keys() & given.keys():
            values = array_from(given[name])
            if values.squeeze().shape != own[name].data.squeeze().shape:
                raise InputError(f"{name!r} has shape {own[name].shape}, but the values have {values.shape}")
            checked[name] = Tensor(own[name].shape, dtype=own[name].dtype).copy_from(values).data
        for name, values in checked.items():
            own[name].data = values

    def _under_own_names(self, given: Mapping[str, Any]) -> dict[str, Any]:
        names = self._renaming(given)
        return {names.get(name, name): x for name, x in given.items()}

    def _renaming(self, given: Mapping[str, Any]) -> dict[str, str]:
        return {old: new for layer in self._descendants() for old, new in layer._own_names(given).items()}

    def _own_names(self, given: Mapping[str, Any]) -> Mapping[str, str]:
        """This layer's name for each of the given states that it knows by another."""
        return {}

    def _frozen(self) -> Collection[str]:
        """Those own states that training never changes."""
        return [
            name
            for name, x in self._tensors().items()
            if self._is_parameter(x) and not (x.requires_grad and x.stores_grad)
        ]

    def _complete(self, loaded: Collection[str]) -> Collection[str]:
        """Work out those own states that follow from the `loaded` ones, and name them."""
        return ()

    def device_check(self, *inputs: Tensor) -> None:
        """No effect on `inputs`: there is one device."""

    def dtype_check(self, *inputs: Tensor) -> None:
        """Convert the `inputs`, in place, to the type of the first."""
        for x in inputs[1:]:
            if x.data.dtype != inputs[0].data.dtype:
                x.to_type(inputs[0].dtype)

    def fake_quantize(
        self, weights: str, activations: str | None = None, exclude: str | Collection[str] = ()
    ) -> Self:
        """From now on, compute every product and convolution in this layer with rounded weights.

        Gradients pass straight through the rounding, and `to_onnx` writes the codes.

        Args:
            weights: "int8", "fp8", "int4", "nvfp4" or "mxfp4".
            activations: One of the same, to round the inputs too.
            exclude: Names, prefixes or wildcards of the layers (in an imported model, nodes or weights) to
                leave alone.

        Raises:
            InputError: If there is nothing to quantize, or a pattern matches nothing.

        Example:
            >>> dense = layer.Linear(4).fake_quantize("int8")
            >>> [node.op_type for node in sonnx_q.to_onnx([m], [dense(m)]).graph.node]
            ['DequantizeLinear', 'MatMul', 'Add']
        """
        for name in (weights, activations or weights):
            number_format(name)
        sites = [site for layer in self._descendants() for site in layer._quantization_sites()]
        if not sites:
            raise InputError(f"{type(self).__name__} has no product or convolution with a float weight")
        patterns = checked_patterns(
            exclude, [name for names, _ in sites for name in names], "layer with a weight"
        )
        for names, install in sites:
            if not any(matches(name, patterns) for name in names):
                install(weights, activations)
        return self

    def _quantization_sites(self) -> list[tuple[list[str | None], Callable[[str, str | None], None]]]:
        """For each of this layer's own products: its names, and what puts a quantizer in front of it."""
        return []


def _merged(*groups: Mapping[str, Tensor]) -> dict[str, Tensor]:
    merged: dict[str, Tensor] = {}
    for group in groups:
        for name, x in group.items():
            if merged.setdefault(name, x) is not x:
                raise InputError(f"two different tensors are named {name!r}")
    return merged

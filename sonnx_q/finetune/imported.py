"""An ONNX graph that runs on the tape, so that it can be trained and exported again."""

import copy
from collections.abc import Collection, Container, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from sonnx_q.eager.tape import ImportedRun, Label, Mode, no_record, recording, tracing
from sonnx_q.eager.tensor import Tensor, apply, array_from, as_tensor, call, constant
from sonnx_q.errors import InputError
from sonnx_q.finetune.batch import Resized, resized
from sonnx_q.finetune.codes import parameters_of
from sonnx_q.finetune.forward import ForwardPass
from sonnx_q.finetune.lora import Lora
from sonnx_q.finetune.made_up import is_made_up, paired, sites_of_first_release
from sonnx_q.finetune.merge import moved_codes
from sonnx_q.finetune.roles import SETTING
from sonnx_q.finetune.stored import Deferred, is_narrow, is_untouched
from sonnx_q.finetune.structure import Site, Structure
from sonnx_q.finetune.write_back import written_back
from sonnx_q.formats.dtypes import Array, limits
from sonnx_q.formats.linear import spread
from sonnx_q.graph.nodes import ancestors, constant_of, error_context, reads_of, tensor_of
from sonnx_q.graph.quantized import QuantizedTensor
from sonnx_q.graph.source import Source
from sonnx_q.graph.weights import array_of
from sonnx_q.layer.quantizer import Quantizer
from sonnx_q.ops.contrib.fake_quantize import current_codes, master_of
from sonnx_q.ops.registry import find
from sonnx_q.runtime.feeds import Port, by_name


class ImportedGraph:
    """Holds a copy of every constant, by name, in `tensors`. Each run reads them from there.

    With `follows_mode`, BatchNormalization and Dropout act as the framework's layers do in training, and a
    file of a fixed batch size takes others.
    """

    def __init__(self, source: Source, follows_mode: bool = False, lora: Lora | None = None) -> None:
        self.source, self._follows_mode = source, follows_mode
        self.structure = structure = Structure(source, lora, any_batch=follows_mode)
        self.ports, self.stored_names = structure.ports, structure.stored_names
        self.input_names = [name for name, port in self.ports.items() if not port.has_default]
        self.tensors = {name: _tensor_for(value) for name, value in structure.graph.initializers.items()}
        self.keeps_statistics = False
        self._batch_sizes: set[int] = set()
        """Other than the file's, which have been found to work."""
        self.frozen: set[str | None] = set()
        self.quantizers: dict[Site, Quantizer] = {}
        self._codes: dict[ir.Value, Tensor] = {}
        self._has_parameters = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "ImportedGraph":
        """The graph is shared: it never changes, and is too deep to copy by recursion."""
        twin = object.__new__(ImportedGraph)
        vars(twin).update(vars(self))
        twin.tensors, twin.frozen = copy.deepcopy(self.tensors, memo), set(self.frozen)
        twin.quantizers = {site: copy.deepcopy(x, memo) for site, x in self.quantizers.items()}
        twin._codes = dict(self._codes)
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        """The graph is loaded again."""
        state = {
            "tensors": self.tensors,
            "frozen": self.frozen,
            "quantizers": [self.quantizers.get(site) for site in self.structure.sites],
            "codes": {x.name: codes for x, codes in self._codes.items()},
            "has_parameters": self._has_parameters,
            "keeps_statistics": self.keeps_statistics,
        }
        return ImportedGraph, (self.source, self._follows_mode, self.structure.lora), state

    def __setstate__(self, state: dict[str, Any] | tuple[Any, ...]) -> None:
        if isinstance(state, tuple):  # the first release's, which goes by position
            names, tensors, frozen, quantizers, codes, has_parameters = state
            self.quantizers = sites_of_first_release(self.structure, quantizers, names)
            self._restore(tensors, frozen, {names[i]: x for i, x in codes.items()}, has_parameters)
            for value, reason in self.structure.fixed.items():  # it trained rotary tables and their like
                x = self.tensors[str(value.name)]
                x.requires_grad = x.stores_grad = x.stores_grad and reason == SETTING
            self.restore_stored(self.structure.untied)
            return
        self.keeps_statistics = state.get("keeps_statistics", False)
        pairs = zip(self.structure.sites, state["quantizers"], strict=True)
        self.quantizers = {site: x for site, x in pairs if x is not None}
        self._restore(state["tensors"], state["frozen"], state["codes"], state["has_parameters"])

    def _restore(
        self,
        tensors: Mapping[str, Tensor],
        frozen: Collection[str],
        codes: Mapping[str, Tensor],
        has_parameters: bool,
    ) -> None:
        """Of made-up tensors only weights are taken over: the others belong to the decompositions."""
        structure = self.structure
        masters = {str(x.name) for x in structure.quantized} if has_parameters else set()
        weights = {x.name for x in (*structure.quantized, *structure.floats)}

        def kinds(group: Mapping[str, Tensor], is_master: Container[str]) -> dict[str, Hashable]:
            made_up = {name: x for name, x in group.items() if is_made_up(name, structure)}
            return {name: (x.shape, name in is_master or x.data.dtype.name) for name, x in made_up.items()}

        pairs = paired(kinds(tensors, codes), kinds(self.tensors, masters), structure.hoisted)
        renamed = {old: new for old, new in pairs.items() if new in weights}
        renamed |= {name: name for name in tensors if not is_made_up(name, structure)}
        if lost := [
            name for name, x in tensors.items() if name not in renamed and (x.stores_grad or name in codes)
        ]:
            raise InputError(f"the pickled weight {lost[0]!r} has no place in its model")
        self.tensors |= {new: tensors[old] for old, new in renamed.items()}
        self.frozen = {renamed[name] for name in frozen if name in renamed}
        self._codes = {structure.values[renamed[name]]: x for name, x in codes.items()}
        self._has_parameters = has_parameters
        if has_parameters:  # a pickle may be from before the weights of subgraphs trained
            floats = [x for x in structure.floats if x.name not in renamed.values()]
            self._make_parameters([x for x in structure.quantized if x not in self._codes], floats)

    def make_parameters(self) -> None:
        """Every float weight becomes a parameter, and every quantized one a float master of its codes."""
        if not self._has_parameters:
            self._has_parameters = True
            self._make_parameters(list(self.structure.quantized), self.structure.floats)

    def _make_parameters(self, quantized: Sequence[ir.Value], floats: Sequence[ir.Value]) -> None:
        for value in quantized:
            x = self.tensors[str(value.name)]
            self._codes[value] = _tensor_for(value) if is_untouched(x) else constant(x.data)
        self._restore_masters([str(x.name) for x in quantized])
        for value in (*floats, *quantized):
            x = self.tensors[str(value.name)]
            if value not in self._codes and not (np.abs(x.data) < limits(x.data.dtype)[1] / 8).all():
                self.structure.fixed[value] = "a mask"
            elif value.name not in self.frozen:
                x.requires_grad = x.stores_grad = True

    def master_names(self) -> list[str]:
        return [str(x.name) for x in self._codes]

    def restore_stored(self, names: Collection[str]) -> None:
        """Set these tensors to what the file holds. Masters come last, as they depend on scales.

        A statistic that the file shares with another tensor takes that one's present values.
        """
        masters, untied = set(self.master_names()), self.structure.untied
        for name in (name for name in names if name not in masters):
            shared = self.tensors.get(untied.get(name, ""))
            self.tensors[name].copy_from(
                constant_of(self.structure.values[name]) if shared is None else shared
            )
        self._restore_masters([name for name in names if name in masters])

    def _restore_masters(self, names: Collection[str]) -> None:
        """Set them to what the file's codes stand for under the present scales."""
        for value, (scale, zero_point) in self._parameters([self.structure.values[x] for x in names]).items():
            weight, x = self.structure.quantized[value], self.tensors[str(value.name)]
            master = partial(
                _master,
                weight,
                self._codes[value],
                scale.data,
                None if zero_point is None else zero_point.data,
            )
            if isinstance(x, Deferred):
                x.defer(master)
            else:
                x.data = master()

    def add_to(self, value: ir.Value, update: Array) -> None:
        """Change a weight. A quantized one gets new codes under its old scales."""
        if value not in self._codes:
            x = self.tensors[str(value.name)]
            x.copy_from(x.data.astype(update.dtype) + update)
            return
        weight, (scale, _) = self.structure.quantized[value], self._parameters([value])[value]
        step = spread(scale.data.astype(update.dtype), update.shape, weight.axis, weight.block_size)
        steps = np.divide(update, step, out=np.zeros_like(update), where=step != 0)
        self._codes[value] = constant(moved_codes(self._codes[value].data, steps))
        self._restore_masters([str(value.name)])

    def written_back(self) -> ir.Model | None:
        """The file with the present weights, if it has a place for all that has changed."""
        tensors = self.tensors.values()
        if self.quantizers or any(x.creator is not None and not x.stores_grad for x in tensors):
            return None
        return written_back(self.structure, self._present())

    def has_changed(self) -> bool:
        return any(
            tensor is not x.const_value and not np.array_equal(array_of(tensor), constant_of(x))  # type: ignore[arg-type]
            for x, tensor in self._present().items()
        )

    def _present(self) -> dict[ir.Value, ir.TensorProtocol]:
        found = {}
        for name, value in self.structure.graph.initializers.items():
            x = self.tensors[name]
            if value in self._codes:
                with no_record():
                    x = self._codes[value] if is_untouched(x) else self._constants([value])[value]
            found[value] = value.const_value if is_untouched(x) else tensor_of(x.data)
        return found  # type: ignore[return-value]

    def _parameters(self, codes: Collection[ir.Value]) -> dict[ir.Value, tuple[Tensor, Tensor | None]]:
        """The scale and the zero point of each."""
        weights = {x: self.structure.quantized[x] for x in codes}
        values = [x for weight in weights.values() for x in weight.parameters]
        with no_record():
            computed = dict(zip(values, self._computed(values, {}) if values else (), strict=True))
        return {x: parameters_of(weight, computed) for x, weight in weights.items()}

    def _constants(self, values: Collection[ir.Value]) -> dict[ir.Value, Tensor]:
        """With the codes that each master has now."""
        found = {x: self.tensors[str(x.name)] for x in values}
        for x, parameters in self._parameters([x for x in values if x in self._codes]).items():
            weight = self.structure.quantized[x]
            layout = {"axis": weight.axis, "block_size": weight.block_size}
            [found[x]] = apply(current_codes, [found[x], self._codes[x], *parameters], layout)
        return found

    def run(self, inputs: Any, wanted: Sequence[str]) -> list[Tensor]:
        if unknown := [name for name in wanted if name not in self.structure.values]:
            raise InputError(f"the model has no value named {unknown[0]!r}")
        feed = by_name(inputs, self.ports, self.input_names)
        first = next(iter(self.input_names), "")
        batch = resized(self.ports.get(first), feed.get(first)) if self._follows_mode else None
        if batch is not None and batch.given not in self._batch_sizes:
            self._try_batch_size(batch, feed)
        return self._run(feed, wanted, batch)

    def _run(self, feed: Mapping[str, Any], wanted: Sequence[str], batch: Resized | None) -> list[Tensor]:
        structure, entered = self.structure, {}
        for name, x in feed.items():
            port = self.ports[name] if batch is None else batch.port(self.ports[name], np.shape(x))
            entered[name] = self._entered(port, x)
        ports = [entered[name].creator for name in self.ports if name in entered]
        is_plain = len(feed) == len(self.input_names) and not self.quantizers
        written = self.written_back if is_plain else lambda: None
        run = ImportedRun(ports, list(structure.declared), structure.opset, structure.metadata, written)
        scope = {structure.values[name]: x for name, x in entered.items()}
        return self._computed([structure.values[name] for name in wanted], scope, run, batch)

    def _try_batch_size(self, batch: Resized, feed: Mapping[str, Any]) -> None:
        """A size that is baked into the graph may not fail, but mix the samples."""
        arrays = {name: array_from(x) for name, x in feed.items()}
        names, nodes = list(self.structure.declared), self.structure.positions
        with no_record(), tracing():
            parts = self._run(batch.last_samples(self.ports, arrays), names, None)
            try:
                wholes = self._run(arrays, names, batch)
            except InputError as error:
                raise batch.refusal(error) from error
        if not any(find(node.op_type, node.domain).random for node in nodes if node.op_type != "Dropout"):
            for name, whole, part in zip(names, wholes, parts, strict=True):
                batch.check(name, whole.data, part.data)
        self._batch_sizes.add(batch.given)

    def _entered(self, port: Port, given: Any) -> Tensor:
        """Through a tape node of its own, which tells an export the input's name, type and dynamic axes."""
        if not isinstance(given, Tensor):
            accepted = port.accept(given)
            return as_tensor(accepted) if isinstance(accepted, np.ndarray) else constant(accepted)
        dtype = getattr(port.accept(given.data), "dtype", None)
        x = call("Identity", given) if dtype is None or dtype == given.data.dtype else given.as_type(dtype)
        if x.creator is not None:
            x.creator.labels[0] = Label(port.name, port.shape, is_input=True)
        return x

    def _computed(
        self,
        wanted: Sequence[ir.Value],
        scope: dict[ir.Value, Tensor],
        run: ImportedRun | None = None,
        batch: Resized | None = None,
    ) -> list[Tensor]:
        nodes = sorted(ancestors(wanted, scope.__contains__), key=self.structure.positions.__getitem__)
        read = dict.fromkeys([*(x for node in nodes for x in reads_of(node)), *wanted])
        scope |= self._constants([x for x in read if x.is_initializer() and x not in scope])
        trains = self._follows_mode and Mode.training and recording.get()
        forward = ForwardPass(self.structure, self.quantizers, self._may_move if trains else None, run, batch)
        return forward.evaluate(nodes, scope, wanted)

    def _may_move(self, statistic: Tensor) -> bool:
        is_own = self.tensors.get(str(statistic.name)) is statistic
        return is_own and not self.keeps_statistics and statistic.name not in self.frozen


def _tensor_for(value: ir.Value) -> Tensor:
    assert value.const_value is not None
    if is_narrow(value.const_value.dtype):
        return Deferred(value.name, lambda: np.array(constant_of(value)))
    return Tensor(data=constant_of(value), requires_grad=False, name=value.name)


def _master(weight: QuantizedTensor, codes: Tensor, scale: Array, zero_point: Array | None) -> Array:
    with error_context(weight.node):
        return master_of(codes.data, scale, zero_point, weight.axis, weight.block_size)

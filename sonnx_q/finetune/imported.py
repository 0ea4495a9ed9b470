"""An ONNX graph that runs on the tape, so that it can be trained and exported again."""

import copy
from collections.abc import Collection, Container, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from sonnx_q.eager.tape import Label, Mode, no_record, recording
from sonnx_q.eager.tensor import Tensor, apply, as_tensor, call, constant
from sonnx_q.errors import InputError
from sonnx_q.finetune.codes import parameters_of
from sonnx_q.finetune.forward import ForwardPass
from sonnx_q.finetune.made_up import is_made_up, paired, sites_of_first_release
from sonnx_q.finetune.structure import Site, Structure
from sonnx_q.formats.dtypes import limits
from sonnx_q.graph.nodes import ancestors, constant_of, error_context, reads_of
from sonnx_q.graph.source import Source
from sonnx_q.layer.quantizer import Quantizer
from sonnx_q.ops.contrib.fake_quantize import current_codes, master_of
from sonnx_q.runtime.feeds import Port, by_name


class ImportedGraph:
    """Holds a copy of every constant, by name, in `tensors`. Each run reads them from there.

    With `follows_mode`, BatchNormalization and Dropout act as the framework's layers do in training.
    """

    def __init__(self, source: Source, follows_mode: bool = False) -> None:
        self._source, self._follows_mode = source, follows_mode
        self.structure = structure = Structure(source)
        self.ports, self.stored_names = structure.ports, structure.stored_names
        self.input_names = [name for name, port in self.ports.items() if not port.has_default]
        self.tensors = {
            name: Tensor(data=constant_of(value), requires_grad=False, name=name)
            for name, value in structure.graph.initializers.items()
        }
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
        }
        return ImportedGraph, (self._source, self._follows_mode), state

    def __setstate__(self, state: dict[str, Any] | tuple[Any, ...]) -> None:
        if isinstance(state, tuple):  # the first release's, which goes by position
            names, tensors, frozen, quantizers, codes, has_parameters = state
            self.quantizers = sites_of_first_release(self.structure, quantizers, names)
            self._restore(tensors, frozen, {names[i]: x for i, x in codes.items()}, has_parameters)
            return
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
        self._codes |= {x: constant(self.tensors[str(x.name)].data) for x in quantized}
        self._restore_masters([str(x.name) for x in quantized])
        for value in (*floats, *quantized):
            x = self.tensors[str(value.name)]
            is_mask = not (np.abs(x.data) < limits(x.data.dtype)[1] / 8).all()
            if not is_mask and value.name not in self.frozen:
                x.requires_grad = x.stores_grad = True

    def master_names(self) -> list[str]:
        return [str(x.name) for x in self._codes]

    def restore_stored(self, names: Collection[str]) -> None:
        """Set these tensors to what the file holds. Masters come last, as they depend on scales."""
        masters = set(self.master_names())
        for name in (name for name in names if name not in masters):
            self.tensors[name].copy_from(constant_of(self.structure.values[name]))
        self._restore_masters([name for name in names if name in masters])

    def _restore_masters(self, names: Collection[str]) -> None:
        """Set them to what the file's codes stand for under the present scales."""
        for value, (scale, zero_point) in self._parameters([self.structure.values[x] for x in names]).items():
            weight, zeros = self.structure.quantized[value], None if zero_point is None else zero_point.data
            with error_context(weight.node):
                master = master_of(self._codes[value].data, scale.data, zeros, weight.axis, weight.block_size)
            self.tensors[str(value.name)].data = master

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
        scope = {self.structure.values[name]: self._entered(self.ports[name], x) for name, x in feed.items()}
        return self._computed([self.structure.values[name] for name in wanted], scope)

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

    def _computed(self, wanted: Sequence[ir.Value], scope: dict[ir.Value, Tensor]) -> list[Tensor]:
        nodes = sorted(ancestors(wanted, scope.__contains__), key=self.structure.positions.__getitem__)
        read = dict.fromkeys([*(x for node in nodes for x in reads_of(node)), *wanted])
        scope |= self._constants([x for x in read if x.is_initializer() and x not in scope])
        trains = self._follows_mode and Mode.training and recording.get()
        forward = ForwardPass(self.structure, self.quantizers, self._may_move if trains else None)
        return forward.evaluate(nodes, scope, wanted)

    def _may_move(self, statistic: Tensor) -> bool:
        return self.tensors.get(str(statistic.name)) is statistic and statistic.name not in self.frozen

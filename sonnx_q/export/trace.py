"""The part of the tape that lies between some inputs and some outputs."""

from collections.abc import Iterable, Sequence
from typing import Any

from sonnx_q.eager.custom import custom
from sonnx_q.eager.tape import Link, Origin, Output
from sonnx_q.errors import UnsupportedError
from sonnx_q.ops.contrib.fake_quantize import DOMAIN


def sources_of(link: Link) -> "list[Origin | None]":
    return link.sources if link.inference_form is None else link.sources[: link.inference_form.input_count]


def reads_of(link: Link) -> "list[Origin]":
    return [x for x in sources_of(link) if x is not None] + list(link.captured.values())


class Trace:
    """Links in the order in which they ran. Every walk is a loop, so depth is no limit."""

    def __init__(self, inputs: "Iterable[Origin]", outputs: "Sequence[Origin]") -> None:
        self.inputs = set(inputs)
        self._varying: set[Link] = set()
        for link in self._links_behind(outputs, through_codes=True):
            if link.op is custom:
                name = type(link.attributes["operation"]).__name__
                raise UnsupportedError(f"{name} has its own forward; to export it, use autograd's functions")
            if link.op.random or any(map(self.varies, reads_of(link))):
                self._varying.add(link)
        self.links = self._links_behind(outputs, through_codes=False)

    def varies(self, origin: Origin) -> bool:
        """Whether a value may differ from run to run."""
        return origin in self.inputs or (isinstance(origin, Output) and origin.link in self._varying)

    def is_stored(self, link: Link) -> bool:
        """Whether a link rounds a weight, so that the file holds the codes and not what they came from."""
        if link.op.domain != DOMAIN:
            return link.op.name == "QuantizeLinear" and link not in self._varying
        if link in self._varying:
            raise UnsupportedError("a quantized weight depends on an input, so it has no codes to store")
        return True

    def present_value(self, origin: "Origin | None") -> Any:
        """What a value that does not vary would be now, after whatever training has done to the leaves."""
        known: dict[Link, list[Any]] = {}

        def value(x: "Origin | None") -> Any:
            return known[x.link][x.position] if isinstance(x, Output) else None if x is None else x.data

        for link in self._links_behind([] if origin is None else [origin], through_codes=True):
            known[link] = link.op.compute([*map(value, link.sources)], link.attributes, len(link.types))
        return value(origin)

    def _links_behind(self, ends: "Sequence[Origin]", *, through_codes: bool) -> list[Link]:
        found: set[Link] = set()
        waiting = list(ends)
        while waiting:
            origin = waiting.pop()
            if isinstance(origin, Output) and origin not in self.inputs and origin.link not in found:
                link = origin.link
                found.add(link)
                if through_codes or not self.is_stored(link):
                    waiting += reads_of(link)
        return sorted(found, key=lambda link: link.serial)

"""The table of ONNX operators. A translator's signature says which inputs and attributes it reads.

A parameter that may be passed by position is an input, or the attribute of that name in opsets that have one. A
keyword-only parameter is an attribute, except for `node`; attributes that several operators share are listed when
registering, and taken through `**`. An input that is not annotated as a Tensor must be known at import, and arrives as
a Python number or list.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Protocol, TypeAlias, TypeVar, get_args, get_type_hints

import onnx
from numpy.typing import NDArray

from kernsmith.ir.errors import Error
from kernsmith.ir.size import Extent
from kernsmith.lang import Tensor

Ints: TypeAlias = Sequence[int]
Floats: TypeAlias = Sequence[float]
Sizes: TypeAlias = Sequence[Extent]
Results: TypeAlias = Sequence[Tensor | None]  # None for an output that is not supported.
Translate = TypeVar("Translate", bound=Callable[..., Tensor | Results])
Meaning = TypeVar("Meaning")
MICROSOFT = "com.microsoft"


class Node(Protocol):
    """What a translator may ask about the node that it translates."""

    opset: int
    output_count: int  # Up to the last output that the model names.
    packed_bits: dict[Tensor, int]  # The tensors that stand for 4-bit and 2-bit integers.

    def known(self, tensor: Tensor) -> NDArray[Any]:
        """The tensor's value, or an Error if import cannot know it."""

    def stored(self, tensor: onnx.TensorProto) -> Tensor:
        """A constant from the file."""

    def run(self, graph: onnx.GraphProto, arguments: Sequence[Tensor]) -> list[Tensor]:
        """The outputs of a subgraph, which sees the values around the node."""


@dataclass(frozen=True)
class Translator:
    function: Callable[..., Tensor | Results]
    limits: str
    attributes: Sequence[str]  # Those that the function takes through `**`.

    @cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        return {
            name: p for name, p in inspect.signature(self.function).parameters.items() if p.kind is not p.VAR_KEYWORD
        }

    @cached_property
    def inputs(self) -> list[inspect.Parameter]:
        return [parameter for parameter in self.parameters.values() if parameter.kind is not parameter.KEYWORD_ONLY]

    @cached_property
    def static_inputs(self) -> dict[str, tuple[Any, ...]]:
        """The types that each input which must be known at import may have."""
        hints = get_type_hints(self.function)
        unions = {p.name: (hints[p.name], *get_args(hints[p.name])) for p in self.inputs}
        return {name: types for name, types in unions.items() if Tensor not in types}

    def reads(self, attribute: str) -> bool:
        return attribute in self.attributes or (attribute in self.parameters and attribute != "node")

    def __call__(self, node: Node, inputs: Sequence[Tensor | None], attributes: dict[str, Any]) -> Results:
        arguments = dict(attributes, node=node) if "node" in self.parameters else dict(attributes)
        if self.inputs and self.inputs[-1].kind is inspect.Parameter.VAR_POSITIONAL:
            results = self.function(*inputs, **arguments)
        else:
            for position, tensor in enumerate(inputs):
                if tensor is not None:
                    if position >= len(self.inputs):
                        raise Error(f"input {position} ({tensor.name!r}) is not supported")
                    name = self.inputs[position].name
                    arguments[name] = self._known(node, name, tensor) if name in self.static_inputs else tensor
            for name, parameter in self.parameters.items():
                if parameter.default is parameter.empty and name not in arguments:
                    raise Error(f"the required input or attribute {name!r} is missing")
            results = self.function(**arguments)
        return [results] if isinstance(results, Tensor) else results

    def _known(self, node: Node, name: str, tensor: Tensor) -> Any:
        array, types = node.known(tensor), self.static_inputs[name]
        if array.dtype == object and Sizes not in types:
            raise Error(f"its input {name!r} cannot depend on a run-time size")
        values = array.ravel().tolist()
        if any(sequence in types for sequence in (Ints, Floats, Sizes)):
            return values
        if len(values) != 1:
            raise Error(f"its input {name!r} must hold one value, not {len(values)}")
        return values[0]


TRANSLATORS: dict[tuple[str, str], Translator] = {}


def operator(
    *names: str, domain: str = "", limits: str = "", attributes: Sequence[str] = ()
) -> Callable[[Translate], Translate]:
    """Registers a translator. `limits` goes into the table of operators in the docs."""

    def register(function: Translate) -> Translate:
        TRANSLATORS.update({(domain, name): Translator(function, limits, attributes) for name in names})
        return function

    return register


contributed = partial(operator, domain=MICROSOFT)


def option(attribute: str, value: Any, meanings: Mapping[Any, Meaning]) -> Meaning:
    """What an attribute's value means, or an Error that lists the values that are supported."""
    if value not in meanings:
        raise Error(f"attribute {attribute}={value!r} is not supported, only {', '.join(map(repr, meanings))}")
    return meanings[value]


def require(attribute: str, value: Any, *supported: Any) -> None:
    option(attribute, value, dict.fromkeys(supported))

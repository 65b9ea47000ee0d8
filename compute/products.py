"""Trunk matrices that share an input are stacked, so that one product serves them all."""

from collections.abc import Sequence
from dataclasses import dataclass

from deltafin_pipe.compute.backends.base import Array, Backend
from deltafin_pipe.compute.families.base import Family
from deltafin_pipe.readers.layout import Weight
from deltafin_pipe.readers.tensors import Form


@dataclass(frozen=True, eq=False)
class Part:
    """Weights that are held, streamed and applied as one matrix."""

    weights: tuple[Weight, ...]
    form: Form
    after_gate: bool  # used between its layer's gate and the end of the layer

    @property
    def names(self) -> list[str]:
        return [weight.name for weight in self.weights]

    @property
    def layer(self) -> int | None:
        return self.weights[0].layer

    @property
    def sensitive(self) -> bool:
        return any(weight.sensitive for weight in self.weights)


def trunk_products(family: Family) -> dict[str, list[Part]]:
    """Each product's parts, in order of use. A product has several only if its encodings differ."""
    layout, products = family.layout, {}
    gates = {family.gate(layer).matrix for layer in layout.experts.layers}
    gated: set[int | None] = set()
    for name, weights in layout.products.items():
        runs: list[list[Weight]] = []
        for weight in weights:
            if runs and runs[-1][-1].form.can_precede(weight.form):
                runs[-1].append(weight)
            else:
                runs.append([weight])
        products[name] = [
            Part(tuple(run), _stacked([w.form for w in run]), run[0].layer in gated) for run in runs
        ]
        if name in gates:
            gated.add(weights[0].layer)
    return products


def side_by_side(ops: Backend, outputs: Sequence[Array]) -> Array:
    return outputs[0] if len(outputs) == 1 else ops.concat(outputs, 1)


def _stacked(forms: Sequence[Form]) -> Form:
    return forms[0]._replace(rows=sum(form.rows for form in forms))

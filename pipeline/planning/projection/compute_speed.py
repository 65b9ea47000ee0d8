"""The compute speed of a projection: a preset's, this machine's, or figures that the user gives.

This machine's bandwidth and FLOP/s both come from one measurement. That is the whole layer which
`doctor` timed, or until then an estimate from bare products. Neither can replace the other. The
layer counts all that a pass does, but takes too long for `plan` or an engine's start to run it.
"""

from math import inf
from typing import Any

from deltafin_pipe.compute.backends.hardware import NATIVE, Hardware
from deltafin_pipe.planning.measuring import layer_time
from deltafin_pipe.planning.measuring.layer_time import LayerTime
from deltafin_pipe.planning.measuring.product_rates import product_rates
from deltafin_pipe.planning.projection.presets import PRESETS, Compute


def preset_compute(name: str) -> Compute:
    compute = PRESETS[name].compute._replace(source=f"the {name} preset")
    return compute._replace(
        cpu=compute.cpu and compute.cpu._replace(source=f"the {name} preset's CPU")
    )


def own_compute(hardware: Hardware) -> Compute:
    """This machine's speed. What is not measured is taken from the device's usual preset."""
    usual = PRESETS[hardware.profile.usual_machine].compute
    if hardware.profile.staged:  # a card's slot may have any generation of PCIe, and few lanes
        usual = usual._replace(copy_rate=product_rates(hardware).copy_rate)
    if hardware.profile.card:
        usual = usual._replace(cpu=own_compute(NATIVE))
    if plain := layer_time.load(hardware):
        return _from_layer(usual, plain, layer_time.load(hardware, packed=True))
    return _from_products(usual, hardware)


def _from_layer(usual: Compute, plain: LayerTime, packed: LayerTime | None) -> Compute:
    # The layer's time includes the host's, which does not shrink with a smaller model's weights.
    host_s = min(usual.layer_s, plain.decode_s / 2)
    return usual._replace(
        bandwidth=plain.bandwidth * plain.decode_s / (plain.decode_s - host_s),
        flops=plain.flops,
        layer_s=host_s,
        packed_gain=plain.decode_s / packed.decode_s if packed else usual.packed_gain,
        source="this machine, as `doctor` measured it",
    )


def _from_products(usual: Compute, hardware: Hardware) -> Compute:
    rates = product_rates(hardware)
    # A bare product on tensor cores is many times faster than a whole prefill, so cap its rate.
    most_flops = PRESETS["h200"].compute.flops if hardware.profile.staged else inf
    return usual._replace(
        bandwidth=rates.bandwidth,
        flops=min(rates.flops, most_flops),
        source="this machine, estimated from bare products (`doctor` times a whole layer)",
    )


def with_given(compute: Compute, **given: float | None) -> Compute:
    """The user's own figures replace those of the same names."""
    figures: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if not figures:
        return compute
    source = f"the figures given, and otherwise {compute.source}"
    return compute._replace(**figures, source=source)

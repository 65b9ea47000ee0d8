"""How a synthetic K3 routes: `routing.py [FOLDER]`.

Without a folder, it makes one with `--routing k3`, and all of K3's layers and experts at the medium
preset's widths.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from deltafin_pipe import Engine
from deltafin_pipe.router.cache import ExpertCache
from deltafin_pipe.tools.synth.presets import LAYERS, k3_config
from deltafin_pipe.tools.synth.writer import write_checkpoint

TEXT = Path(__file__).parents[1] / "int8/opticks.txt"
TOKENS, WARM_AFTER = 270, 30


def hit_rate(routes: np.ndarray, places: int) -> float:
    """Of the engine's own cache on these routes, [layers, T, K], once it is warm."""
    hits = []
    for layer in routes.tolist():
        cache = ExpertCache[bool](places, 1, routes.max() + 1)
        for token, chosen in enumerate(layer):
            cache.count_uses(chosen)
            found = [bool(cache.take(expert)) for expert in chosen]
            hits += found if token >= WARM_AFTER else []
            for expert in chosen:
                cache.offer(expert, True)
    return float(np.mean(hits))


def measure(folder: Path) -> None:
    with Engine(folder, memory="6GB", cache=0, draft="off") as engine:
        ids = engine.encode(TEXT.read_text(encoding="utf-8"))[:TOKENS]
        record = engine._record(ids)
        stats = engine.generate(ids[:1], max_new=9, ignore_eos=True).stats
    routes = record.routes
    distinct = [len(np.unique(layer)) for layer in routes]
    repeated = (routes[:, 1:, :, None] == routes[:, :-1, None, :]).any(-1).mean()
    print(f"distinct experts a layer: {np.mean(distinct):.0f} ({min(distinct)} to {max(distinct)})")
    print(f"also chosen by the previous token: {repeated:.0%}")
    for places in (16, 48):
        print(f"hits with {places} places a layer: {hit_rate(routes, places):.1%}")
    print(f"prediction over 8 decoded tokens: {stats['prediction']}")
    print(f"standard deviation of the logits: {record.logits.std():.2f}")


def main() -> None:
    if len(sys.argv) > 1:
        return measure(Path(sys.argv[1]))
    counts = {"num_hidden_layers": LAYERS, "num_experts": 896, "num_experts_per_token": 16}
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), k3_config("medium", **counts), linked=True, routing="k3")
        measure(Path(folder))


if __name__ == "__main__":
    main()

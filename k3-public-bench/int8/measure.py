"""How far the int8 trunk moves Granite's predictions. Prints the table of results/INT8.md."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from deltafin_pipe import Engine
from deltafin_pipe.compute.messages import Recording

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXT = Path(__file__).with_name("opticks.txt")  # Query 28 of Opticks (1730), in the public domain
POSITIONS = 1024


def record(trunk: str) -> tuple[list[int], Recording]:
    with Engine(MODEL, trunk=trunk, dtype="float32", memory="5GB") as engine:
        ids = engine.encode(TEXT.read_text(encoding="utf-8"))[: POSITIONS + 1]
        return ids, engine._record(ids[:-1])


def log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max(1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(1, keepdims=True))
    return shifted


def main() -> None:
    (ids, exact), (_, lossy) = record("exact"), record("int8")
    p, q = log_softmax(exact.logits), log_softmax(lossy.logits)
    kl = (np.exp(p) * (p - q)).sum(1)
    agree = p.argmax(1) == q.argmax(1)
    kept = (exact.routes[..., :, None] == lossy.routes[..., None, :]).any(-1)
    perplexity = [np.exp(-logs[np.arange(len(p)), ids[1:]].mean()) for logs in (p, q)]
    rows = {
        "KL(exact ‖ int8), mean": f"{kl.mean():.5f} nats",
        "KL, median": f"{np.median(kl):.5f} nats",
        "KL, 99th percentile": f"{np.percentile(kl, 99):.5f} nats",
        "KL, largest": f"{kl.max():.5f} nats",
        "Same top token": f"{agree.mean():.1%} ({agree.sum():,} of {len(agree):,})",
        "Chosen experts in common": f"{kept.mean():.2%}",
        "Perplexity, exact": f"{perplexity[0]:.3f}",
        "Perplexity, int8": f"{perplexity[1]:.3f}",
    }
    print("| Measure | Value |\n|---|---|")
    for name, value in rows.items():
        print(f"| {name} | {value} |")


if __name__ == "__main__":
    main()

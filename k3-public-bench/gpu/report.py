"""Write the page of results from a log of rehearse.py.

python k3-public-bench/gpu/report.py k3-public-bench/gpu/h200.jsonl > results/GPU.md
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TextIO

import click

Entry = dict[str, Any]
STORES = {
    "linked": "Mirrors",
    "shards": "Mirrors of the two-layer checkpoint",
    "striped": "Its striped store, one copy",
}


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


def gb(nbytes: float) -> str:
    return f"{nbytes / 1e9:,.1f}"


class Report:
    def __init__(self, lines: Iterable[str]) -> None:
        self.log: dict[str, list[Entry]] = defaultdict(list)
        for entry in map(json.loads, lines):
            self.log[entry["kind"]].append(entry)
        if not (self.log["machine"] and self.log["copy"] and self.log["readers"]):
            raise click.ClickException("the log has no rate to compare with: run --stage readers")
        self.machine, self.copy = self.log["machine"][0], self.log["copy"][0]
        self.model = next(entry for entry in self.log["synth"] if "--linked" in entry["options"])
        self.rate = self.limit(len(self.machine["rates"]))

    def limit(self, drives: int) -> float:
        return float(min(sum(self.machine["rates"][:drives]), self.copy["rate"]))

    def read_limit(self, stats: Entry) -> float:
        """In tokens a second, with no cache."""
        return float(self.limit(len(stats["drives"])) / self.model["token_bytes"])

    def floor(self, stats: Entry) -> float:
        """Seconds to read each of a prompt's experts once."""
        return float(stats["prefill"]["distinct_experts"] * self.model["expert_bytes"] / self.rate)

    def has(self, kind: str, **facts: object) -> bool:
        return any(facts.items() <= entry.items() for entry in self.log[kind])

    def verdict(self) -> Iterator[str]:
        rows = []
        for e in self.log["readers"]:
            if (e["store"], e["drives"]) == ("linked", len(self.machine["rates"])):
                name, share = f"The readers alone, {e['experts']} at once", e["rate"] / self.rate
                rows.append((name, "90% of the limit", f"{share:.0%}", share >= 0.9))
        for e in (e for e in self.log["prefill"] if e["prompt"] == 512):
            ratio = e["stats"]["ttft_s"] / self.floor(e["stats"])
            rows.append(("A 512-token prompt", "1.2 times its floor", f"{ratio:.2f}", ratio <= 1.2))
        for e in (e for e in self.log["decode"] if e["setup"] == "no cache"):
            share = e["stats"]["steady_tok_s"] / self.read_limit(e["stats"])
            rows.append(("Decode, no cache", "85% of the limit", f"{share:.0%}", share >= 0.85))
        mirrors = {e["experts"]: e["rate"] for e in self.log["readers"] if e["store"] == "shards"}
        for e in (e for e in self.log["readers"] if e["store"] == "striped"):
            name, share = f"Stripes, {e['experts']} at once", e["rate"] / mirrors[e["experts"]]
            rows.append((name, "90% of the mirrors", f"{share:.0%}", share >= 0.9))
        yield "## Against the aims"
        marked = ((*row[:3], "Yes" if row[3] else "**No**") for row in rows)
        yield table(["", "Aim", "Measured", "Met"], marked)
        present = {
            "decode with a cache": self.has("decode", setup="cache"),
            "decode on fewer drives": self.has("short", setup="1 drive"),
            "a smaller card": any("card" in e["setup"] for e in self.log["short"]),
            "a striped store": self.has("readers", store="striped"),
        }
        if absent := [name for name, found in present.items() if not found]:
            yield f"Not measured: {'; '.join(absent)}."
        yield from (entry["text"] for entry in self.log["note"])

    def introduction(self, name: str) -> Iterator[str]:
        m, model = self.machine, self.model
        rates = ", ".join(gb(rate) for rate in m["rates"])
        readers, size = ", ".join(map(str, m["readers"])), m["read_size"] / 2**20
        yield "# A rehearsal of K3 on a GPU"
        yield (
            "This measures the pipeline, not K3 on a Mac. **The weights are synthetic, the drives "
            f"are rate-limited memory, and the GPU is an {m['gpu']}.** The figures to beat come "
            "from argonautlabsai/deltafin, with the real model on an M5 Max and four SSDs."
        )
        yield table(
            ["", "Set-up"],
            [
                ("GPU", f"{m['gpu']}, {m['gpu_memory']}, driver {m['driver']}, MLX {m['mlx']}"),
                ("Host", f"{m['cpu']}, {m['cores']} threads, {gb(m['memory'])} GB"),
                (
                    "Model",
                    f"`synth --linked`: {model['layers']} layers, {model['experts']} experts in "
                    "each but the first, the exact trunk, bfloat16 activations",
                ),
                (
                    "Drives",
                    f"Four folders in memory, limited to {rates} GB/s. They are hard links to one "
                    f"set of {gb(model['disk_bytes'])} GB of files, and act as four full mirrors",
                ),
                (
                    "Readers",
                    f"{readers} threads with reads of {size:g} MiB at most, on {m['file_system']}. "
                    "A drive moves bytes without a CPU and these do not, so each has a core to "
                    "itself. The engine has three, and the router alone has one",
                ),
                ("Method", f"One run of each, on random token ids. The log is `{name}`"),
            ],
        )
        yield (
            "[`rehearse.py`](../k3-public-bench/gpu/rehearse.py) makes such a log on any NVIDIA "
            "machine, and [`report.py`](../k3-public-bench/gpu/report.py) writes this page from it."
        )

    def readers(self) -> Iterator[str]:
        yield "## The readers alone"
        yield (
            f"Through the router, with no compute and no prediction. {self.copy['threads']} plain "
            f"threads copy the same files at {gb(self.copy['rate'])} GB/s; the limit is the lower "
            "of that and the drives' sum. The aim is 90% of it, and for stripes 90% of the mirrors."
        )
        yield table(
            ["Files", "Drives", "Experts asked at once", "GB/s", "Of the limit"],
            (
                (
                    STORES[e["store"]],
                    e["drives"],
                    e["experts"],
                    gb(e["rate"]),
                    f"{e['rate'] / self.limit(e['drives']):.0%}",
                )
                for e in self.log["readers"]
            ),
        )

    def prefill(self) -> Iterator[str]:
        yield "## Time to the first token"
        yield (
            f"With no cache. The floor is the prompt's distinct experts over {gb(self.rate)} GB/s. "
            "The aim at 512 tokens is 1.2 times that, and the time to beat is 376 s."
        )
        rows = []
        for entry in sorted(self.log["prefill"], key=lambda entry: entry["prompt"]):
            stats, floor = entry["stats"], self.floor(entry["stats"])
            read, seconds = stats["prefill"], stats["ttft_s"]
            counts = f"{entry['prompt']:,}", read["passes"], f"{read['distinct_experts']:,}"
            times = f"{floor:.1f}", f"**{seconds:.1f}**", f"{seconds / floor:.2f}"
            rows.append((*counts, gb(read["bytes_read"]), *times, f"{read['wait_s']:.1f}"))
        header = "Tokens", "Passes", "Distinct experts", "GB read", "Floor, s", "Time, s", "Ratio"
        yield table((*header, "Waiting for reads, s"), rows)

    def decode(self) -> Iterator[str]:
        yield "## Decode"
        yield (
            f"A token uses {gb(self.model['token_bytes'])} GB of experts, so with no cache the "
            f"read limit is {self.rate / self.model['token_bytes']:.2f} tok/s. The aim is 85% of "
            "it, and the rate to beat is 0.92."
        )
        rows = []
        for entry in self.log["decode"]:
            stats = entry["stats"]
            speed, used = stats["steady_tok_s"], stats["decode"]
            card, host = ((stats[pool] or {}).get("cache", 0) for pool in ("gpu_memory", "memory"))
            rows.append(
                (
                    f"{gb(card)} GB on the card, {gb(host)} on the host" if card + host else "None",
                    f"{len(entry['ids'])} ({len(set(entry['ids']))})",
                    f"**{speed:.2f}**",
                    f"{speed / self.read_limit(stats):.0%}",
                    f"{used['cache_hits'] / used['expert_uses']:.0%}",
                    gb(used["bytes_read"] / used["passes"]),
                    f"{stats['prediction']['recall'] or 0:.0%}",
                    f"`{entry['digest'][:8]}`",
                )
            )
        header = "Cache", "Tokens (distinct)", "tok/s", "Of the limit", "Hits", "GB read a token"
        yield table((*header, "Recall", "Logits"), rows)
        if not self.has("decode", setup="cache"):
            return
        yield (
            "The cache starts empty, and has 48 places a layer. Random weights route differently "
            "from K3's, on which JustVugg/colibri reports 54% hits at that size. Predictors like "
            "ours are reported to recall 59 to 70% there."
        )

    def ladder(self) -> Iterator[str]:
        yield "## Drives, and a smaller card"
        yield (
            "One short request, with no cache unless one is named. Equal digests mean the same "
            "logits. A smaller card is the same one with the rest of its memory held."
        )
        rows = []
        for entry in self.log["short"]:
            stats = entry["stats"]
            speed, limit = stats["steady_tok_s"], self.read_limit(stats)
            trunk = gb((stats["gpu_memory"] or {}).get("trunk", 0)), f"{stats['load_s']:.0f}"
            rates = f"{speed:.2f}", f"{speed / limit:.0%}"
            rows.append((entry["setup"], *trunk, *rates, f"`{entry['digest'][:8]}`"))
        header = "Set-up", "Trunk on the card, GB", "Load, s", "tok/s", "Of the limit", "Logits"
        yield table(header, rows)


@click.command(help=__doc__)
@click.argument("log", type=click.File())
def main(log: TextIO) -> None:
    report = Report(log)
    parts = [*report.introduction(log.name), *report.verdict(), *report.readers()]
    for kind, section in (("prefill", report.prefill), ("decode", report.decode)):
        parts += section() if report.log[kind] else ()
    parts += report.ladder() if len(report.log["short"]) > 1 else ()
    click.echo("\n\n".join(parts))


if __name__ == "__main__":
    main()

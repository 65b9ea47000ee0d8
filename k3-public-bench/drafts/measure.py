"""What drafts gain on Granite, with no expert cache and a rate-limited drive.

    python k3-public-bench/drafts/measure.py run       # the runs that runs.jsonl still lacks
    python k3-public-bench/drafts/measure.py report    # the tables of results/DRAFTS.md

Each prompt is answered with drafts and without, in alternating order. Each run has a new engine, so
nothing that was learnt from one prompt helps the next.
"""

import json
import statistics
import subprocess
import tomllib
from itertools import cycle
from pathlib import Path
from typing import Any

import click

from deltafin_pipe import ChatOptions, Drive, Engine
from deltafin_pipe.checkpoint import hub
from deltafin_pipe.checkpoint.model import open_model

HERE = Path(__file__).parent
PROMPTS: dict[str, dict[str, str]] = tomllib.loads((HERE / "prompts.toml").read_text())
LOG = HERE / "runs.jsonl"
LIMIT = 2_000_000_000  # bytes a second
MAX_NEW = 96


def answer(prompt: str, draft: str) -> dict[str, Any]:
    drive = Drive(open_model(hub.DEMO_MODEL, []).folder, limit=LIMIT)
    with Engine(hub.DEMO_MODEL, [drive], backend="native", cache=0, draft=draft) as engine:
        ids = engine.encode(prompt, ChatOptions())
        engine.load(len(ids), MAX_NEW)
        result = engine.generate(ids, max_new=MAX_NEW)
    stats = result.stats
    return {
        "tokens": len(result.ids),
        "tok_s": stats["steady_tok_s"],
        "passes": stats["decode"]["passes"],
        "bytes_read": stats["decode"]["bytes_read"],
        "wait_s": stats["decode"]["wait_s"],
        **stats["draft"],
        "logits_sha256": result.logits_sha256,
        "text": result.text,
    }


def read_log() -> dict[tuple[str, str], dict[str, Any]]:
    """By prompt and --draft."""
    runs = map(json.loads, LOG.read_text().splitlines() if LOG.exists() else [])
    return {(run["prompt"], run["draft"]): run for run in runs}


@click.group()
def main() -> None:
    pass


@main.command()
@click.option("--most", type=click.IntRange(1), help="Stop after this many runs.")
def run(most: int | None) -> None:
    prompts, done = PROMPTS["copy"] | PROMPTS["open"], read_log()
    commit = subprocess.check_output(
        ["git", "describe", "--always", "--dirty"], cwd=HERE, text=True
    )
    orders = cycle([("auto", "off"), ("off", "auto")])
    runs = [(name, draft) for name in prompts for draft in next(orders)]
    for name, draft in [run for run in runs if run not in done][:most]:
        measured = {"commit": commit.strip(), **answer(prompts[name], draft)}
        with LOG.open("a") as log:
            print(json.dumps({"prompt": name, "draft": draft, **measured}), file=log)
        click.echo(f"{name}, --draft {draft}: {measured['tok_s']:.2f} tok/s")


@main.command()
def report() -> None:
    runs = read_log()
    columns = "Off, tok/s | Drafts, tok/s | Ratio | Passes | Accepted of proposed | Bytes read"
    for prompts in PROMPTS.values():
        click.echo(f"\n| Prompt | {columns} |\n{'|---' * 7}|")
        ratios = []
        for name in prompts:
            on, off = runs[name, "auto"], runs[name, "off"]
            if on["logits_sha256"] != off["logits_sha256"]:
                raise click.ClickException(f"drafts changed the logits of {name!r}")
            ratios.append(on["tok_s"] / off["tok_s"])
            click.echo(
                f"| {name} | {off['tok_s']:.2f} | {on['tok_s']:.2f} | {ratios[-1]:.2f} "
                f"| {on['passes']} of {off['passes']} | {on['accepted']} of {on['proposed']} "
                f"| {on['bytes_read'] / off['bytes_read']:.0%} |"
            )
        mean = statistics.geometric_mean(ratios)
        click.echo(f"| **Geometric mean** | | | **{mean:.2f}** | | | |")


if __name__ == "__main__":
    main()

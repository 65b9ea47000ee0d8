"""What drafts gain on Granite, with no expert cache and a rate-limited drive.

    python k3-public-bench/drafts/measure.py run [PROMPT ...]   # adds to runs.jsonl
    python k3-public-bench/drafts/measure.py report             # the tables of results/DRAFTS.md

Each run is a pair of requests, with drafts and without. Each has a new engine, so nothing that was
learnt from one prompt helps the next.
"""

import json
import statistics
import tomllib
from pathlib import Path
from typing import Any

import click

from deltafin_pipe import ChatOptions, Drive, Engine
from deltafin_pipe.checkpoint import hub
from deltafin_pipe.checkpoint.model import open_model

HERE = Path(__file__).parent
PROMPTS: dict[str, dict[str, str]] = tomllib.loads((HERE / "prompts.toml").read_text())
LOG = HERE / "runs.jsonl"
LIMIT = 3_000_000_000  # bytes a second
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
        **stats["draft"],
        "logits_sha256": result.logits_sha256,
        "text": result.text,
    }


def read_log() -> list[dict[str, Any]]:
    return [json.loads(line) for line in LOG.read_text().splitlines()] if LOG.exists() else []


@click.group()
def main() -> None:
    pass


@main.command()
@click.argument("names", nargs=-1)
def run(names: tuple[str, ...]) -> None:
    for kind, prompts in PROMPTS.items():
        for name in [name for name in prompts if name in names or not names]:
            order = ("off", "auto") if len(read_log()) % 2 else ("auto", "off")
            pair = {draft: answer(prompts[name], draft) for draft in order}
            if pair["auto"]["logits_sha256"] != pair["off"]["logits_sha256"]:
                raise click.ClickException(f"drafts changed the logits of {name!r}")
            with LOG.open("a") as log:
                print(json.dumps({"kind": kind, "prompt": name, **pair}), file=log)
            click.echo(f"{name}: {pair['auto']['tok_s'] / pair['off']['tok_s']:.2f}")


@main.command()
def report() -> None:
    for kind in PROMPTS:
        click.echo(f"\n| Prompt ({kind}) | Tokens | Off, tok/s | Drafts, tok/s | Ratio ", nl=False)
        click.echo("| Passes | Accepted of proposed | Bytes read |\n" + "|---" * 8 + "|")
        ratios = []
        for pair in [pair for pair in read_log() if pair["kind"] == kind]:
            on, off = pair["auto"], pair["off"]
            ratios.append(on["tok_s"] / off["tok_s"])
            click.echo(
                f"| {pair['prompt']} | {on['tokens']} | {off['tok_s']:.2f} | {on['tok_s']:.2f} "
                f"| {ratios[-1]:.2f} | {on['passes']} | {on['accepted']} of {on['proposed']} "
                f"| {on['bytes_read'] / off['bytes_read']:.0%} |"
            )
        if ratios:
            click.echo(
                f"| **Geometric mean** | | | | **{statistics.geometric_mean(ratios):.2f}** | | | |"
            )


if __name__ == "__main__":
    main()

"""`deltafin-pipe bench`."""

import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import click

from deltafin_pipe.checkpoint.model import Model, open_model, read_config
from deltafin_pipe.cli.options import SIZE, Parsed, drive_option, group, log_options
from deltafin_pipe.cli.progress import progress_bar
from deltafin_pipe.compute.families import load_family
from deltafin_pipe.compute.kernels import choose_isa
from deltafin_pipe.planning import limits
from deltafin_pipe.readers.drives import Drive
from deltafin_pipe.readers.util.errors import EngineError, InputError
from deltafin_pipe.readers.util.units import format_size, parse_size
from deltafin_pipe.tools.bench import ladder, peers, tables
from deltafin_pipe.tools.bench.arms import run_arms
from deltafin_pipe.tools.bench.jobs import KernelsJob
from deltafin_pipe.tools.bench.log import Log
from deltafin_pipe.tools.bench.prompts import RUNS_OF_RECORD, Prompts
from deltafin_pipe.tools.bench.replay import replay as replay_trace
from deltafin_pipe.tools.bench.results import Results
from deltafin_pipe.tools.bench.sweep import Request, Sweep, kernels_arm, peer_arms, sweep_arms
from deltafin_pipe.tools.synth.presets import k3_config


def _count(text: str) -> int:
    if not (text.isdecimal() and 0 < len(text.lstrip("0")) < 10):
        raise InputError(f"{text!r} is not a count: write whole numbers above 0, like 64,512")
    return int(text)


def _switch(text: str) -> bool:
    if text not in ("on", "off"):
        raise InputError(f"{text!r} is neither on nor off: write on, off or on,off")
    return text == "on"


def _several(name: str, parse: Callable[[str], object], auto: bool = False) -> Parsed:
    def parse_all(text: str) -> list[object]:
        words = (word.strip() for word in text.split(","))
        return list(dict.fromkeys(None if auto and w == "auto" else parse(w) for w in words))

    return Parsed(f"{name},...", parse_all)


_COUNTS, _COUNTS_OR_AUTO = _several("n", _count), _several("n", _count, auto=True)
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)

_output_options = group(
    click.option(
        "--out", type=click.Path(path_type=Path), help="Keep the raw log in this new file."
    ),
    click.option("--json", "as_json", is_flag=True, help="Print the raw log instead of tables."),
    log_options,
)
_repeats = click.option("--repeats", type=click.IntRange(1), default=3, show_default=True)
_threads = click.option("--threads", type=click.IntRange(1, 256), help="[default: one a core]")
_model_options = group(
    click.argument("model", required=False),
    drive_option,
    click.option("--prompt-file", type=_FILE, help="The text that prompts are cut from."),
    click.option("--memory", type=SIZE, help="As for run."),
    click.option("--backend", type=click.Choice(["auto", "mlx", "native"]), default="auto"),
    click.option("--dtype", type=click.Choice(["auto", "float32", "bfloat16"]), default="auto"),
    click.option("--trunk", type=click.Choice(["exact", "int8"]), default="exact"),
    click.option("--verify-reads", is_flag=True, help="As for run."),
    _threads,
    _repeats,
)
_sweep_options = group(
    click.option("--prefill-rows", type=_COUNTS_OR_AUTO, default="auto", help="Like auto,64."),
    click.option("--readers", type=_COUNTS_OR_AUTO, default="auto", help="For every drive."),
    click.option(
        "--cache", type=_several("size", parse_size, auto=True), default="auto", help="Like 0,8GB."
    ),
    click.option("--predict", type=_several("on|off", _switch), default="on", help="Like on,off."),
    click.option(
        "--peer",
        "peer_names",
        type=click.Choice(["llama.cpp", "mlx-lm"]),
        multiple=True,
        help="Also run this engine, with the model in memory. Repeatable.",
    ),
    click.option("--gguf", type=_FILE, help="For llama.cpp.  [default: converted, for GraniteMoE]"),
)


@click.group("bench")
def command() -> None:
    """Measure prefill, decode, drives, kernels and the cache.

    Every run is a new process, and the arms of a comparison take turns. A figure is the median,
    with the lowest and the highest. Options that take a list are swept.
    """


@command.command()
@_model_options
@click.option("--prompt-tokens", type=_COUNTS, default="512", show_default=True)
@_sweep_options
@_output_options
def prefill(
    model: str | None,
    drives: tuple[Drive, ...],
    prompt_file: Path | None,
    prompt_tokens: list[int],
    **options: Any,
) -> None:
    """Time to the first token, beside its floors."""
    opened = open_model(model, drives)
    prompts = Prompts(opened, prompt_file)
    requests = [Request(f"{n} tokens", prompts.of_length(n), 1) for n in prompt_tokens]
    _sweep(opened, requests, tables.prefill_table, **options)


@command.command()
@_model_options
@click.option("--new-tokens", type=_COUNTS, help="[default: the runs of record: 17,128,512]")
@click.option("--prompt-tokens", type=_COUNTS, help="[default: the short prompts of record]")
@_sweep_options
@_output_options
def decode(
    model: str | None,
    drives: tuple[Drive, ...],
    prompt_file: Path | None,
    new_tokens: list[int] | None,
    prompt_tokens: list[int] | None,
    **options: Any,
) -> None:
    """Tokens a second, steady and inclusive, beside their floors."""
    if new_tokens and 1 in new_tokens:
        raise click.UsageError("--new-tokens must be 2 or more: the prefill gives the first")
    if prompt_file and not prompt_tokens:
        raise click.UsageError("--prompt-file needs --prompt-tokens")
    opened = open_model(model, drives)
    prompts, texts = Prompts(opened, prompt_file), {new: text for text, new in RUNS_OF_RECORD}
    requests = []
    for new in new_tokens or texts:
        if prompt_tokens:
            requests += [
                Request(f"{n} + {new} new", prompts.of_length(n), new) for n in prompt_tokens
            ]
        else:
            text = texts.get(new, RUNS_OF_RECORD[-1][0])
            requests.append(Request(f"{new} new", prompts.encode(text), new))
    _sweep(opened, requests, tables.decode_table, **options)


@command.command("drives")
@_model_options
@click.option("--prompt-tokens", type=click.IntRange(1), default=512, show_default=True)
@click.option("--new-tokens", type=click.IntRange(2), default=9, show_default=True)
@click.option("--whole-experts", is_flag=True, help="Also measure whole-expert placement.")
@click.option("--in-place", is_flag=True, help="Place nothing: the first drive holds it all.")
@_output_options
def drives_command(
    model: str | None,
    drives: tuple[Drive, ...],
    prompt_file: Path | None,
    prompt_tokens: int,
    new_tokens: int,
    whole_experts: bool,
    in_place: bool,
    repeats: int,
    out: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """The ladder: speed from one drive, from two, and so on, with no cache.

    Each rung gets a striped copy of MODEL in temporary folders on its drives.
    """
    if not drives:
        raise click.UsageError("name the drives with --drive, the fastest first")
    if in_place and whole_experts:
        raise click.UsageError("--whole-experts needs new stores: leave out --in-place")
    opened = open_model(model, drives if in_place else ())
    request = Request("", Prompts(opened, prompt_file).of_length(prompt_tokens), new_tokens)

    def show(results: Results) -> str:
        return "\n\n".join(tables.ladder_table(results, phase) for phase in ("decode", "prefill"))

    with _logged(out, as_json, show, opened) as log, ExitStack() as stack:
        if in_place:
            rungs = ladder.rungs_in_place(opened, drives)
        else:
            whole = range(2, len(drives) + 1) if whole_experts else ()
            stage = partial(progress_bar, in_bytes=True)
            rungs = stack.enter_context(ladder.placed_rungs(opened, drives, whole, stage))
        with progress_bar("Measuring") as report:
            ladder.run_ladder(opened, rungs, request, options, repeats, log, report)


@command.command()
@click.argument("model", required=False)
@click.option("--rows", type=_COUNTS, default="9,32,128", show_default=True)
@click.option("--weights", type=SIZE, default="1GiB", show_default=True, help="To cycle through.")
@_threads
@_repeats
@_output_options
def kernels(
    model: str | None,
    rows: list[int],
    weights: int,
    threads: int | None,
    repeats: int,
    out: Path | None,
    as_json: bool,
) -> None:
    """The native kernels, beside memory bandwidth, NumPy and MLX.

    The matrices have the shape of MODEL's experts, by default K3's. Only its config is needed.
    """
    choose_isa()
    form = load_family(read_config(model) if model else k3_config()).expert_form.gate
    if not 0 < weights <= (most := limits.available_memory() // 4):
        raise InputError(f"--weights must be above 0 and at most {format_size(most)}: change it")
    threads = threads or limits.usable_cores()
    job = KernelsJob(shape=(form.rows, form.cols), weight_bytes=weights, rows=rows, threads=threads)

    def show(results: Results) -> str:
        title = f"{form.rows:,} x {form.cols:,} on {threads} threads of {choose_isa()}"
        arm = results["kernels"]
        return "\n\n".join([title, tables.vector_table(arm), tables.product_table(arm)])

    with _logged(out, as_json, show) as log, progress_bar("Measuring") as report:
        run_arms([kernels_arm(job)], repeats, log, report)


@command.command()
@click.argument("traces", nargs=-1, required=True, type=_FILE)
@click.option("--slots", type=_COUNTS, help="For each layer.  [default: 1/2 to 8 tokens' worth]")
@_output_options
def replay(
    traces: tuple[Path, ...], slots: list[int] | None, out: Path | None, as_json: bool
) -> None:
    """Cache hits on routing traces, beside LRU and the optimum.

    A trace has one token a line, with each layer's experts: {"layers": [[3, 17], [5, 9]]}
    """

    def show(results: Results) -> str:
        return "\n\n".join(
            f"{r['trace']}: {r['tokens']:,} tokens, {r['layers']} layers, {r['top_k']} experts "
            f"each\n\n{tables.replay_table(r)}"
            for r in results.of_type("replay")
        )

    replayed = [replay_trace(trace, slots) for trace in traces]
    with _logged(out, as_json, show) as log:
        for record in replayed:
            log.write("replay", **record)


def _sweep(
    model: Model,
    requests: Sequence[Request],
    show: Callable[[Results], str],
    *,
    prefill_rows: list[int | None],
    readers: list[int | None],
    cache: list[int | None],
    predict: list[bool],
    peer_names: tuple[str, ...],
    gguf: Path | None,
    repeats: int,
    out: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    arms = sweep_arms(model, requests, Sweep(prefill_rows, readers, cache, predict), options)
    with ExitStack() as stack:
        folder = model.folder if "mlx-lm" in peer_names else None
        if folder:
            peers.require("mlx_lm")
        if gguf or "llama.cpp" in peer_names:
            peers.require("llama_cpp")
        if not gguf and "llama.cpp" in peer_names:
            from deltafin_pipe.tools.bench.peers.gguf_file import write_gguf

            gguf = Path(stack.enter_context(tempfile.TemporaryDirectory()), "model.gguf")
            write_gguf(model.folder, gguf)
        arms += peer_arms(requests, options["threads"], gguf, folder)
        with _logged(out, as_json, show, model) as log, progress_bar("Measuring") as report:
            run_arms(arms, repeats, log, report)


@contextmanager
def _logged(
    out: Path | None, as_json: bool, show: Callable[[Results], str], model: Model | None = None
) -> Iterator[Log]:
    """Shows what was measured, and then fails if any run did."""
    log = Log(out)
    yield log
    results = Results(log.records)
    if as_json:
        click.echo("\n".join(map(json.dumps, log.records)))
    else:
        if model:
            click.echo(f"{model.name}: {'; '.join(tables.conditions(results))}\n")
        click.echo(show(results))
    if problems := results.problems():
        raise EngineError(problems[0])

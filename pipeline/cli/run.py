"""`deltafin-pipe run`."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

import click

from deltafin_pipe.cli.flags import engine_options, sampling_options, thinking_options
from deltafin_pipe.cli.opening import chat_options, open_engine, take_sampling_flags
from deltafin_pipe.cli.options import Parsed
from deltafin_pipe.cli.output import echo, notice
from deltafin_pipe.cli.piped import has_piped_input, refuse_late_input
from deltafin_pipe.cli.progress import progress_bar
from deltafin_pipe.cli.prompts import join_parts, quote_file, read_source
from deltafin_pipe.cli.report import describe_cut, describe_image, describe_stats
from deltafin_pipe.cli.screen import Screen
from deltafin_pipe.engine.core import DEFAULT_MAX_NEW
from deltafin_pipe.engine.engine import MOST_PROMPT_LOGPROBS, Prompt, core_of, default_max_new
from deltafin_pipe.text import with_schema
from deltafin_pipe.text.image_processor import images_of
from deltafin_pipe.text.parts import user_message
from deltafin_pipe.tools.bench.replay import write_routes
from deltafin_pipe.util.durable import check_new_file
from deltafin_pipe.util.errors import InputError
from deltafin_pipe.util.logs import log
from deltafin_pipe.util.textfiles import read_text

_STANDARD_INPUT = {"-", "/dev/stdin", "/dev/fd/0"}


def _parse_ids(text: str) -> list[int]:
    words = re.findall(r"[^\s,\[\]]+", text)
    if bad := [word for word in words if not re.fullmatch(r"-?\d{1,18}", word)]:
        raise InputError(f"{bad[0]!r} is not a token id: write them like 1,2,3")
    return list(map(int, words))


@click.command("run")
@click.option(
    "--prompt",
    help="The text to continue, or with --chat to answer. Text that is piped in goes before it.",
)
@click.option(
    "--prompt-file", metavar="FILE", help="Read the prompt from a file. - is standard input."
)
@click.option(
    "--file",
    "files",
    metavar="FILE",
    multiple=True,
    help="Attach a text file to the question. It implies --chat. Repeat it for each file.",
)
@click.option(
    "--image",
    "images",
    type=Path,
    metavar="FILE",
    multiple=True,
    help="Show the model a PNG, JPEG, WebP or GIF image. It implies --chat. Repeatable.",
)
@click.option("--prompt-ids", type=Parsed("ids", _parse_ids), help="Token ids, like 1,2,3.")
@click.option(
    "--controls", is_flag=True, help="In raw text, encode a control token's spelling as that token."
)
@click.option("--chat", is_flag=True, help="Send the prompt as a user's message.")
@click.option("--system", help="With --chat, put this system message first.")
@thinking_options
@click.option(
    "--max-new",
    type=click.IntRange(0),
    help="The most tokens to generate. By default a chat runs to its end, and raw text gets "
    f"{DEFAULT_MAX_NEW}.",
)
@click.option("--stop", multiple=True, help="End the text before this string. Repeatable.")
@click.option("--ignore-eos", is_flag=True, help="Go on past the model's own stop tokens.")
@click.option(
    "--schema",
    "schema_file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A JSON schema that the answer must match.",
)
@sampling_options
@click.option(
    "--logprobs",
    type=click.IntRange(0),
    metavar="K",
    help="With --json, report the best K tokens at each step.",
)
@click.option(
    "--prompt-logprobs",
    type=click.IntRange(0, MOST_PROMPT_LOGPROBS),
    metavar="K",
    help="With --json, report the best K tokens at each position of the prompt.",
)
@click.option("--stats", is_flag=True, help="Show the live status, and a summary at the end.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of text.")
@click.option("--resume", is_flag=True, help="Go on with the answer saved in --state-dir.")
@click.option(
    "--record-routes",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Write the experts that the answer used to this new file, for `bench replay`.",
)
@engine_options(sequences=None, state_memory=None)
def command(
    prompt: str | None,
    prompt_file: str | None,
    files: tuple[str, ...],
    images: tuple[Path, ...],
    prompt_ids: list[int] | None,
    controls: bool,
    chat: bool,
    system: str | None,
    thinking: str | None,
    thinking_budget: int | None,
    max_new: int | None,
    stop: tuple[str, ...],
    ignore_eos: bool,
    schema_file: Path | None,
    logprobs: int | None,
    prompt_logprobs: int | None,
    stats: bool,
    as_json: bool,
    resume: bool,
    record_routes: Path | None,
    **options: Any,
) -> None:
    """Generate text from one prompt.

    MODEL is a folder or a Hugging Face id. Without it, a small demonstration model is downloaded.
    """
    flags = take_sampling_flags(options)
    named = map(str, (prompt_file, *files, *images, schema_file))
    takes_piped = prompt_ids is None and _STANDARD_INPUT.isdisjoint(named)
    request = _read_prompt(prompt, prompt_file, files, prompt_ids, takes_piped, bool(images))
    form, schema = None, _read_schema(schema_file) if schema_file else None
    if chat or files or images:
        request, form = _as_chat(request, images, system), chat_options(thinking, thinking_budget)
        if schema is not None:
            form, schema = with_schema(form, schema), None
    elif (system, thinking, thinking_budget) != (None, None, None):
        raise click.UsageError("--system, --thinking and --thinking-budget need --chat")
    if resume and options["state_dir"] is None:
        raise click.UsageError("--resume needs the --state-dir of the run that was cut short")
    if record_routes and resume:
        raise click.UsageError("--record-routes cannot go with --resume")
    if record_routes:
        check_new_file(record_routes)
    if "" in stop:
        raise click.UsageError("--stop is empty: give it some text")
    if max_new is None:
        max_new = default_max_new(form, ignore_eos)

    with open_engine(**options) as engine:
        codec, ids = core_of(engine).codec, engine.encode(request, form, controls=controls)
        codec.grammar(ids, form, schema)  # a bad schema is refused before the model loads
        for path, image in zip(images, images_of(ids), strict=True):
            notice(describe_image(str(path), image.tokens))
        with progress_bar("loading", in_bytes=True) as report:
            engine.load(len(ids), max_new, progress=report)
        if takes_piped:
            refuse_late_input()
        with Screen(
            show_text=not as_json, status=core_of(engine).status if stats else None
        ) as screen:
            generation = engine.stream(
                ids,
                max_new=max_new,
                sampling=flags.resolve(codec.recommended_sampling, is_chat=form is not None),
                stop=stop,
                ignore_eos=ignore_eos,
                schema=schema,
                logprobs=logprobs,
                prompt_logprobs=prompt_logprobs,
                chat=form,
                progress=screen.prefilled,
                resume=resume,
                record_routes=record_routes is not None,
            )
            try:
                screen.follow(generation)
            finally:  # an answer that is interrupted may still have taken hours
                if record_routes:
                    generation.cancel()
                    write_routes(record_routes, generation.routes())
        result = generation.result()
    if takes_piped:
        refuse_late_input()
    if resume and not result.stats["replayed_tokens"]:
        log.warning("no unfinished answer to this request was saved, so it began anew")
    if result.finish_reason == "length" and result.ids and not as_json:
        is_full = len(result.ids) != max_new
        if is_full or not ignore_eos:  # with --ignore-eos, the limit is the only end
            remedy = "the context is full: raise --context" if is_full else "raise --max-new"
            log.warning(f"{describe_cut(result.text, result.reasoning, len(result.ids))}; {remedy}")
    if as_json:
        echo(json.dumps(dataclasses.asdict(result)))
    if stats:
        echo(describe_stats(result.stats), err=True)


def _read_prompt(
    text: str | None,
    prompt_file: str | None,
    files: tuple[str, ...],
    ids: list[int] | None,
    takes_piped: bool,
    may_be_empty: bool,
) -> Prompt:
    """The question comes last, so that another question on the same files can reuse their state."""
    has_text = text is not None or prompt_file is not None or bool(files)
    if ids is not None:
        if has_text:
            raise click.UsageError("--prompt-ids cannot go with --prompt, --prompt-file or --file")
        return ids
    parts = list(map(quote_file, files))
    from_file = "" if prompt_file is None else read_source(prompt_file)
    if takes_piped and has_piped_input():
        parts.append(read_source("-"))
    if (prompt := join_parts([*parts, from_file, text or ""])) or may_be_empty:
        return prompt
    if has_text:
        raise InputError("the prompt is empty: give at least one token")
    raise click.UsageError("give --prompt, --prompt-file or --prompt-ids, or pipe a prompt in")


def _read_schema(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}): correct it") from None
    if not isinstance(schema, dict):
        raise InputError(f"{path} does not hold a JSON object: give a JSON schema")
    return schema


def _as_chat(text: Prompt, images: tuple[Path, ...], system: str | None) -> Prompt:
    if not isinstance(text, str):
        raise click.UsageError("--chat and --image need text, so they cannot take --prompt-ids")
    opening = [{"role": "system", "content": system}] if system is not None else []
    return [*opening, user_message(text, images)]

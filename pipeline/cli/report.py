"""What `run` and `chat` say about a request: its `--stats`, a cut-off, an image's tokens."""

from typing import Any

from deltafin_pipe.engine.stats import ratio
from deltafin_pipe.text.image_processor import LOW_DETAIL_TOKENS
from deltafin_pipe.util.units import format_count, format_number, format_share, format_size


def describe_stats(stats: dict[str, Any]) -> str:
    prefill, decode, prediction = stats["prefill"], stats["decode"], stats["prediction"]
    memory, wasted = stats["memory"], prediction["wasted_bytes"]
    read = prefill["bytes_read"] + decode["bytes_read"]
    lines = [
        f"backend     {stats['backend']} on {stats['device']}, {stats['dtype']} activations, "
        f"{stats['trunk']} trunk{', synthetic weights' if stats['synthetic'] else ''}",
        f"memory      {format_size(memory['trunk'])} of trunk kept, "
        f"{format_size(memory['trunk_streamed'])} streamed, "
        f"{format_size(memory['cache'])} of cache",
        f"time        load {stats['load_s']:.2f} s, "
        f"first token {format_number(stats['ttft_s'])} s, "
        f"{format_number(stats['steady_tok_s'])} tok/s steady, "
        f"{format_number(stats['inclusive_tok_s'])} inclusive",
        f"prefill     {format_count(prefill['passes'], 'pass', 'passes')}, "
        f"{prefill['cached_tokens']:,} tokens reused, "
        f"{prefill['expert_reads']:,} reads of {prefill['distinct_experts']:,} experts, "
        f"{_reads(prefill)}",
        f"decode      {decode['expert_uses']:,} uses, {_hits(decode)} cache hits, "
        f"{_reads(decode)}, {format_share(decode['of_read_limit'])} of the read limit",
        f"prediction  recall {format_share(prediction['recall'])}, "
        f"precision {format_share(prediction['precision'])}, "
        f"{format_size(wasted)} wasted ({format_share(ratio(wasted, read))}), "
        f"{prediction['previews']:,} previews",
    ]
    if any(stats["lent"].values()):
        cache, trunk = (format_size(stats["lent"][name]) for name in ("cache", "trunk"))
        lines.insert(2, f"lent        {cache} of the cache and {trunk} of the trunk, for a while")
    if (images := stats["images"])["tokens"]:
        lines.append(
            f"images      {len(images['tokens']):,} in {sum(images['tokens']):,} tokens, "
            f"{images['encoded']:,} encoded in {images['encode_s']:.2f} s"
        )
    if (draft := stats["draft"])["blocks"]:
        lines.append(
            f"drafts      {draft['accepted']:,} of {draft['proposed']:,} tokens accepted, "
            f"in {draft['blocks']:,} blocks"
        )
    if card := stats["gpu_memory"]:
        trunk, cache = format_size(card["trunk"]), format_size(card["cache"])
        lines.insert(2, f"GPU memory  {trunk} of trunk kept, {cache} of cache")
    if shares := stats["experts_by_rank"]:
        owned = " + ".join(map(str, shares))
        lines.insert(1, f"ranks       {owned} experts a layer; memory and reads are rank 0's")
    lines += [
        f"drive       {drive['path']}: {format_size(drive['bytes_read'])}, {drive['readers']} "
        f"readers, {'direct' if drive['direct_io'] else 'buffered'}, last in "
        f"{drive['finished_last']:,} layers{_health(drive)}"
        for drive in stats["drives"]
    ]
    lines += [f"drive       {path}: absent" for path in stats["absent_drives"]]
    return "\n".join(lines)


def describe_cut(text: str, thinking: str, tokens: int) -> str:
    """For a reply that reached a limit."""
    where = ", while it was still thinking" if thinking and not text else ""
    return f"the answer was cut off after {format_count(tokens, 'token')}{where}"


def describe_image(name: str, tokens: int) -> str:
    advice = "; --image-tokens can lower that" if tokens > LOW_DETAIL_TOKENS else ""
    return f"{name} takes {format_count(tokens, 'token')}{advice}."


def _health(drive: dict[str, Any]) -> str:
    if drive["problem"]:
        return f"; FAILING, {drive['failed_reads']:,} failed reads: {drive['problem']}"
    return f"; back after {drive['failed_reads']:,} failed reads" if drive["losses"] else ""


def _hits(decode: dict[str, Any]) -> str:
    return format_share(ratio(decode["cache_hits"], decode["expert_uses"]))


def _reads(phase: dict[str, Any]) -> str:
    return f"{format_size(phase['bytes_read'])} read, {phase['wait_s']:.2f} s waiting"

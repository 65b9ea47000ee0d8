"""Granite beside llama.cpp and mlx-lm: cached, from a cold start, and larger than memory."""

from functools import partial

from deltafin_pipe.readers.util.units import parse_size
from deltafin_pipe.tools.bench import peers, tables
from deltafin_pipe.tools.bench.arms import Arm
from deltafin_pipe.tools.bench.jobs import MlxLmJob
from deltafin_pipe.tools.bench.log import Log
from deltafin_pipe.tools.bench.memory import drop_pages, hold_memory
from deltafin_pipe.tools.bench.prompts import RUNS_OF_RECORD
from deltafin_pipe.tools.bench.results import Measured, Results, ratio
from suite.config import Table
from suite.parts import LLAMA, OURS, Experiment, Logged, Section, Target, arms_chart, granite
from suite.rig import READERS, Rig, weight_bytes, weight_files

MLX_LM = "mlx-lm"


def _over(results: Results, key: str, first: str, second: str) -> float | None:
    return ratio(results[first].median(key), results[second].median(key))


def _settings(job: Table) -> str:
    flash = "on" if job["flash_attention"] else "off"
    return f"flash attention {flash}, batches of {job['batch']}, {job['kv_type']} KV"


def _about_llama(results: Results) -> str:
    llama = results[LLAMA]
    return (
        f"llama.cpp has the same bfloat16 weights and prompt, and {llama.job['threads']} threads, "
        f"with {_settings(llama.job)}.{_agreement(results[OURS], llama)}"
    )


def _agreement(ours: Measured, peer: Measured) -> str:
    if not ours.runs or not peer.runs or len(ours.runs[0]["ids"]) < 2:
        return ""
    same = [a == b for a, b in zip(ours.runs[0]["ids"], peer.runs[0]["ids"], strict=True)]
    if all(same):
        return " The two engines gave the same tokens."
    return f" The two engines' first {same.index(False)} tokens were the same."


def run_decode(rig: Rig, settings: Table, log: Log) -> None:
    prompt, new = rig.short_prompt, settings["new"]
    stock = MlxLmJob(folder=str(rig.granite.folder), prompt=prompt, new=settings["mlx_lm_new"])
    arms = [
        Arm(OURS, rig.ours(prompt, new, warm=True)),
        Arm(LLAMA, rig.llama("decode", prompt, new, warm=True)),
        Arm(MLX_LM, stock, repeats=1),
    ]
    rig.run(arms, settings, log)


def report_decode(logged: Logged) -> list[Section]:
    results, settings, _ = logged
    text = (
        f"{settings['new']} new tokens with every weight in memory, so this is the compute floor. "
        f"{_about_llama(results)} Stock mlx-lm is in float32, for {settings['mlx_lm_new']} tokens."
    )
    over = partial(_over, results, "steady_tok_s", OURS)
    targets = [
        Target("Granite cached: decode over llama.cpp", over(LLAMA), 1.0),
        Target("Granite cached: decode over stock mlx-lm", over(MLX_LM), 5.0),
    ]
    chart = arms_chart(results, [OURS, LLAMA, MLX_LM], "steady_tok_s", "Steady tok/s")
    paragraphs = [text, tables.decode_table(results)]
    return [Section("DECODE", "Granite, everything cached", paragraphs, targets, chart)]


def run_record(rig: Rig, settings: Table, log: Log) -> None:
    arms = []
    for (text, _), new in zip(RUNS_OF_RECORD, settings["new"], strict=False):
        repeats = None if new <= settings["repeat_up_to"] else 1
        job = rig.ours(rig.prompts.encode(text), new)
        arms.append(Arm(f"{new} new tokens", job, READERS, facts={"text": text}, repeats=repeats))
    rig.run([rig.readers(job, repeats=1), *arms], settings, log)


def report_record(logged: Logged) -> list[Section]:
    asked = ", ".join(
        f"“{arm.facts['text']}” ({arm.job['new']})" for arm in logged.results if arm.facts
    )
    text = (
        "Granite from disk with default settings. The cache starts empty, and has room for every "
        f"expert if memory allows. The prompts are from ARGODRIVE's Deltafin benchmark: {asked}."
    )
    return [Section("DECODE", "The runs of record", [text, tables.decode_table(logged.results)])]


def run_prefill(rig: Rig, settings: Table, log: Log) -> None:
    prompt = rig.prompts.of_length(settings["tokens"])
    ours, llama = rig.ours(prompt, 1, warm=True), rig.llama("prefill", prompt, 1, warm=True)
    rig.run([Arm(OURS, ours), Arm(LLAMA, llama)], settings, log)


def report_prefill(logged: Logged) -> list[Section]:
    results, tokens = logged.results, logged.settings["tokens"]
    text = (
        f"A prompt of {tokens} tokens with every weight in memory, so this is the compute floor. "
        f"{_about_llama(results)}"
    )
    found = _over(results, "ttft_s", LLAMA, OURS)
    target = Target(f"Granite cached: {tokens}-token prefill over llama.cpp", found, 2.5)
    chart = arms_chart(results, [OURS, LLAMA], "prefill_tok_s", "Prompt tok/s")
    paragraphs = [text, tables.prefill_table(results)]
    return [Section("PREFILL", "Granite, everything cached", paragraphs, [target], chart)]


def run_cold(rig: Rig, settings: Table, log: Log) -> None:
    prompt = rig.prompts.of_length(settings["tokens"])
    drop = partial(drop_pages, [*weight_files(rig.granite.folder), rig.gguf()])
    ours = rig.ours(prompt, 1)
    arms = [
        rig.readers(ours, repeats=1),
        Arm(OURS, ours, READERS, before=drop),
        Arm(LLAMA, rig.llama("prefill", prompt, 1), before=drop),
    ]
    rig.run(arms, settings, log)


def report_cold(logged: Logged) -> list[Section]:
    results, tokens, key = logged.results, logged.settings["tokens"], "start_to_token_s"
    text = (
        f"From the start of the process to the first token of a {tokens}-token prompt, with the "
        f"page cache dropped for the weights' files. {_about_llama(results)} It loads no tokenizer."
    )
    rows = [[name, tables.spread(results[name].spread(key))] for name in (OURS, LLAMA)]
    paragraphs = [
        text,
        tables.table(["Arm", "Start to first token, s"], rows),
        "The part of that after loading, which for llama.cpp has already read the whole file:",
        tables.prefill_table(results),
    ]
    read = ratio(results[OURS].median("prefill_bytes"), results[OURS].median("distinct_bytes"))
    targets = [
        Target(
            "Granite cold: start to first token over llama.cpp",
            _over(results, key, LLAMA, OURS),
            1.5,
        ),
        Target("Granite cold: bytes read over the distinct experts'", read, most=1.05),
    ]
    chart = arms_chart(results, [OURS, LLAMA], key, "Start to first token, s (less is better)")
    return [Section("PREFILL", "Granite, from a cold start", paragraphs, targets, chart)]


def run_larger(rig: Rig, settings: Table, log: Log) -> None:
    prompt, new, wide, gguf = rig.short_prompt, settings["new"], rig.wide(), rig.wide_gguf()
    drop = partial(drop_pages, [*weight_files(wide), gguf])
    ours = rig.ours(prompt, new, model=str(wide))
    with hold_memory(parse_size(settings["leave"])) as left:
        log.write("held", left_bytes=left, model_bytes=weight_bytes(wide))
        arms = [
            rig.readers(ours, repeats=1),
            Arm(OURS, ours, READERS, before=drop),
            Arm(LLAMA, rig.llama("decode", prompt, new, gguf=gguf), before=drop),
        ]
        rig.run(arms, settings, log)


def report_larger(logged: Logged) -> list[Section]:
    results, settings, _ = logged
    held, factor = results.of_type("held")[0], settings["models"]["widen"]
    text = (
        f"Granite with experts {factor} times as wide, which compute the same function and so keep "
        f"its routing: {tables.size(held['model_bytes'])}. The benchmark holds all memory but "
        f"{tables.size(held['left_bytes'])}, and drops the files' pages before each run of "
        f"{settings['new']} tokens. {_about_llama(results)} It maps the file."
    )
    found = _over(results, "steady_tok_s", OURS, LLAMA)
    excess = held["model_bytes"] / held["left_bytes"]
    targets = [
        Target("Larger than memory: decode over llama.cpp's mmap", found, 2.0),
        Target("Larger than memory: the model over the memory left", excess, 2.0),
    ]
    chart = arms_chart(results, [OURS, LLAMA], "steady_tok_s", "Steady tok/s")
    basis = ["widened weights with real routing", *tables.conditions(results)[1:]]
    paragraphs = [text, tables.decode_table(results)]
    return [Section("DECODE", "A model larger than memory", paragraphs, targets, chart, basis)]


def run_llama_settings(rig: Rig, settings: Table, log: Log) -> None:
    prompt, new = rig.prompts.of_length(settings["tokens"]), settings["new"]
    jobs = {
        _settings(t): rig.llama("prefill", prompt, new, warm=True, **t) for t in settings["tries"]
    }
    rig.run([Arm(name, job) for name, job in jobs.items()], settings, log)


def report_llama_settings(logged: Logged) -> list[Section]:
    keys = ("prefill_tok_s", "steady_tok_s")
    rows = [[arm.name, *(tables.spread(arm.spread(key)) for key in keys)] for arm in logged.results]
    paragraphs = [
        f"Granite cached: {logged.settings['tokens']} tokens, then {logged.settings['new']} new.",
        tables.table(["Settings", "Prompt tok/s", "Steady tok/s"], rows),
    ]
    return [Section("PREFILL", "llama.cpp's settings", paragraphs, basis=["real weights"])]


EXPERIMENTS = [
    Experiment(
        "decode",
        "Granite cached: decode beside llama.cpp and mlx-lm",
        "DECODE",
        run_decode,
        report_decode,
        [Rig.gguf, lambda rig: peers.require("mlx_lm")],
    ),
    Experiment(
        "record",
        "Granite: 17, 128 and 512 new tokens",
        "DECODE",
        run_record,
        report_record,
        [granite],
    ),
    Experiment(
        "prefill",
        "Granite cached: prefill beside llama.cpp",
        "PREFILL",
        run_prefill,
        report_prefill,
        [Rig.gguf],
    ),
    Experiment(
        "cold",
        "Granite: a cold start beside llama.cpp",
        "PREFILL",
        run_cold,
        report_cold,
        [Rig.gguf],
    ),
    Experiment(
        "larger",
        "A model larger than memory, beside llama.cpp; holds most of the memory",
        "DECODE",
        run_larger,
        report_larger,
        [Rig.wide_gguf],
    ),
    Experiment(
        "llama-settings",
        "Finds llama.cpp's best settings, for record.toml",
        "PREFILL",
        run_llama_settings,
        report_llama_settings,
        [Rig.gguf],
        by_default=False,
    ),
]

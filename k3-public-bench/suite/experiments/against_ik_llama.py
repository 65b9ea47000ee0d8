"""Granite in memory beside ik_llama.cpp, the fastest engine for CPUs that we know of."""

import shutil
from collections.abc import Callable
from functools import partial

from deltafin_pipe.compute import kernels
from deltafin_pipe.tools.bench import tables
from deltafin_pipe.tools.bench.arms import Arm
from deltafin_pipe.tools.bench.log import Log
from deltafin_pipe.tools.bench.outputs import arms_chart
from deltafin_pipe.tools.bench.results import Results, paired
from deltafin_pipe.util.errors import InputError
from suite.config import Table
from suite.ik_llama import IkLlamaJob
from suite.parts import OURS, Experiment, Logged, Page, Ratio, Section
from suite.rig import Rig

_PEER = "ik_llama.cpp"
_FLOAT32 = f"{OURS} --dtype float32"
_PHASES: dict[Page, tuple[str, str, Callable[[Results], str]]] = {
    "PREFILL": ("prefill_tok_s", "Prompt tok/s", tables.prefill_table),
    "DECODE": ("steady_tok_s", "Steady tok/s", tables.decode_table),
}


def _program(rig: Rig) -> str:
    if not (program := shutil.which(rig.config["ik_llama"]["program"])):
        raise InputError(f"build {_PEER}, and give --set ik_llama.program=PATH/TO/llama-bench")
    rig.aliases[program] = "llama-bench"
    return program


def _run(rig: Rig, settings: Table, log: Log) -> None:
    prompt, new = rig.prompts.of_length(settings["tokens"]), settings["new"]
    ours = partial(rig.ours, prompt, new, warm=True)
    arms = [Arm(OURS, ours(options={"backend": "native"}))]
    if kernels.bfloat16_instructions():
        arms.append(Arm(_FLOAT32, ours(options={"backend": "native", "dtype": "float32"})))
    peer = partial(IkLlamaJob, program=_program(rig), gguf=str(rig.gguf()), threads=rig.threads)
    for flags in settings["tries"]:
        arms.append(Arm(f"{_PEER} {flags}".strip(), peer(prompt=prompt, new=new, flags=flags)))
    rig.run(arms, settings, log)


def _report(page: Page, title: str, logged: Logged) -> list[Section]:
    (results, settings), (key, unit, table) = logged, _PHASES[page]
    tries = [arm for arm in results if arm.name.startswith(_PEER)]
    best, ours = max(tries, key=lambda arm: arm.median(key) or 0), results[OURS].series(key)
    commits = ", ".join(sorted({f"`{run['commit']}`" for run in best.runs}))
    text = (
        f"A prompt of {settings['tokens']} tokens, and {settings['new']} new. {_PEER} at {commits} "
        f"has the same bfloat16 weights and {best.job['threads']} threads. Its `llama-bench` uses "
        "as many random tokens, and does not sample."
    )
    ratios = [
        Ratio(f"{page.title()} speed over {_PEER}'s fastest", paired(ours, best.series(key))),
        Ratio("The default's speed over float32's", paired(ours, results[_FLOAT32].series(key))),
    ]
    chart = arms_chart(list(results), key, unit)
    return [Section(page, title, [text, table(results)], ratios, chart)]


def _experiment(page: Page, suffix: str, where: str) -> Experiment:
    name, title = f"ik-{page.lower()}{suffix}", f"Granite beside {_PEER}{where}"
    summary = f"Granite in memory: {page.lower()} beside {_PEER}, which you build{where}"
    report, needs = partial(_report, page, title), [_program, Rig.gguf]
    return Experiment(name, summary, page, _run, report, needs, by_default=False)


# The second pair keeps the logs of a CPU with many cores and AMX apart from the first's.
EXPERIMENTS = [
    _experiment(page, suffix, where)
    for suffix, where in (("", ""), ("-server", ", on a server's CPU"))
    for page in _PHASES
]

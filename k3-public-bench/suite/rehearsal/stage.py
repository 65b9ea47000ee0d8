"""What a stage of the rehearsal is given: the checkpoint, its drives, engines and the log."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import psutil

from deltafin_pipe import Drive, Engine, InputError, Result
from deltafin_pipe.engine.engine import core_of
from deltafin_pipe.planning import limits
from deltafin_pipe.tools.bench.log import Log
from deltafin_pipe.util.units import parse_rate, parse_size
from suite import environment
from suite.config import Table
from suite.parts import Experiment, Logged, Section, record
from suite.rehearsal import card, cores
from suite.rehearsal.checkpoint import Checkpoint
from suite.rehearsal.describe import described
from suite.rig import Rig


class Stage:
    """`settings` are the `rehearsal` table of record.toml, with the stage's own table over it."""

    def __init__(self, rig: Rig, settings: Table, log: Log) -> None:
        self.settings, self.log = rig.config["rehearsal"] | settings, log
        if self.settings["copy"] not in ("fast", "kernel"):
            raise InputError(f"rehearsal.copy is {self.settings['copy']}: use fast or kernel")
        shape = tuple(self.settings[key] for key in ("model", "preset", "layers", "read_s"))
        self.checkpoint = rig.in_scratch(shape, lambda root: Checkpoint(root, *shape))
        self.family, self._gpu = self.checkpoint.family, card.describe()
        self._options = rig.config["engine"] | self.settings.get("engine", {})
        readers = [drive.readers for drive in self.drives()]
        shared = {key: self.settings[key] for key in rig.config["rehearsal"]}
        log.write("rehearsal", **shared, **self.checkpoint.facts, gpu=self._gpu, readers=readers)

    def variables(self) -> dict[str, str]:
        found = {"DELTAFIN_PIPE_HOME": str(self.checkpoint.root / "home")}  # no earlier run's usage
        fast = self.settings["copy"] == "fast"
        return found | ({"LD_PRELOAD": str(self.checkpoint.fast_copy)} if fast else {})

    def drives(self) -> list[Drive]:
        """With a reader for each core that is not the engine's."""
        rates = list(map(parse_rate, self.settings["limits"]))
        counts = cores.reader_counts(rates, self.settings["engine_cores"])
        size = parse_size(self.settings["read_size"])
        return [
            Drive(self.checkpoint.mirror(n), readers=readers, limit=rates[n], read_size=size)
            for n, readers in enumerate(counts)
        ]

    def pin(self) -> None:
        """Call it once an engine has loaded."""
        cores.pin(self.drives(), self.settings["engine_cores"], self.settings["cpu_multiplies"])

    def card_held_to(self, budget: int) -> AbstractContextManager[Callable[[], int]]:
        """See `card.held_to`. Without a card, as when a stage is tried out, it does nothing."""
        return card.held_to(budget) if self._gpu else nullcontext(lambda: 0)

    def trace(self, label: str = "") -> Path | None:
        if not (folder := self.settings["traces"]):
            return None
        return Path(folder, f"{self.settings['name']}{label and f'-{label}'}.json")

    @contextmanager
    def engine(self, label: str = "", **options: Any) -> Iterator[Engine]:
        """A loaded engine on the drives. A stage with several gives each a `label`."""
        usual = {"backend": self.settings["backend"], "context": 256, "draft": "off"}
        if self.settings["cpu_multiplies"]:
            usual["threads"] = min(self.settings["engine_cores"], limits.usable_cores())
        options = usual | {"trace": self.trace(label)} | options | self._options
        others = set(psutil.Process().children(recursive=True))
        with Engine(self.checkpoint.folder, self.drives(), **options) as engine:
            engine.load()
            core_of(engine).stop_summing()  # it would read beside another engine's timings
            self.pin()
            children = set(psutil.Process().children(recursive=True)) - others
            yield engine
        psutil.wait_procs(children, 60)  # the next plan counts on the memory that they give back

    def ids(self, count: int, seed: int) -> list[int]:
        return random.Random(seed).choices(range(self.family.vocab_size - 256), k=count)

    def generate(
        self, engine: Engine, arm: str, prompt: Sequence[int], max_new: int, **options: Any
    ) -> Result:
        """Logs one run of that arm."""
        result = engine.generate(prompt, max_new=max_new, ignore_eos=True, **options)
        figures = {key: result.stats[key] for key in ("ttft_s", "steady_tok_s")}
        figures |= {"ids": result.ids, "logits_sha256": result.logits_sha256}
        record(self.log, arm, prompt_tokens=len(prompt), **figures, stats=result.stats)
        return result

    def compile(self, engine: Engine, arm: str = "short") -> None:
        """One short request, always the same, so that its logits can be compared too."""
        self.generate(engine, arm, self.ids(1, 0), 4)


def stage(
    name: str, summary: str, run: Callable[[Stage], None], report: Callable[[Logged], list[Section]]
) -> Experiment:
    """An experiment of the rehearsal. Its sections get the set-up and its basis from the log."""

    def prepare_and_run(rig: Rig, settings: Table, log: Log) -> None:
        prepared = Stage(rig, settings | {"name": name}, log)
        with environment.changed(prepared.variables()):
            run(prepared)

    def report_described(logged: Logged) -> list[Section]:
        return [described(section, logged) for section in report(logged)]

    return Experiment(name, summary, "GPU", prepare_and_run, report_described, by_default=False)

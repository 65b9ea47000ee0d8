"""Rehearse all of Kimi K3 on an NVIDIA GPU, with rate-limited memory in place of drives.

    python k3-public-bench/gpu/rehearse.py --log k3-public-bench/gpu/my-card.jsonl

Allow 15 minutes, 16 cores and 100 GB of host memory, half of it in --folder. Threads copy faster
from a tmpfs mounted with huge=always. Each measurement is added to the log as it ends, and
report.py turns a log into a page.
"""

import ctypes
import json
import mmap
import os
import platform
import random
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import metadata
from itertools import cycle
from pathlib import Path
from typing import Any

import click
import cores
import psutil

from deltafin_pipe import DeltafinError, Drive, Engine
from deltafin_pipe.checkpoint.model import open_model
from deltafin_pipe.planning.readers_alone import readers_alone
from deltafin_pipe.readers.formats.deltafin import EXPERTS

RATES = (13.6e9, 7.1e9, 7.1e9, 5.7e9)
PROMPTS = (512, 64, 2048, 8192)
CACHED_PER_LAYER = 48  # a size for which real K3's hit rate is known
SMALL_CARD = 80e9
STAGES = ("striped", "readers", "decode", "prefill", "cached", "ladder", "small-card")
SHORT = {"prompt": 1, "max_new": 9}  # the request whose digest is compared between set-ups


@dataclass
class Rehearsal:
    folder: Path
    log: Path
    preset: str
    backend: str
    seconds: float
    read_size: int

    def drives(self, name: str, count: int = len(RATES), kept: int = 0) -> list[Drive]:
        """The first `count`, with a reader for each core that is not `kept`."""
        counts, size = cores.reader_counts(RATES[:count], kept), self.read_size
        return [
            Drive(self.folder / f"{name}{n}", readers=readers, limit=RATES[n], read_size=size)
            for n, readers in enumerate(counts)
        ]

    def record(self, kind: str, **facts: Any) -> None:
        with self.log.open("a") as file:
            print(json.dumps({"kind": kind, **facts}), file=file)
        stats = facts.get("stats", {})
        shown = {k: v for k, v in facts.items() if isinstance(v, int | float | str)}
        print(kind, shown, {k: stats[k] for k in ("ttft_s", "steady_tok_s") if k in stats})

    def describe_machine(self) -> None:
        cpu = next(x for x in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in x)
        self.record(
            "machine",
            gpu=nvidia_smi("name"),
            gpu_memory=nvidia_smi("memory.total"),
            driver=nvidia_smi("driver_version"),
            cpu=cpu.partition(":")[2].strip(),
            cores=len(os.sched_getaffinity(0)),
            memory=psutil.virtual_memory().total,
            python=platform.python_version(),
            mlx=metadata.version("mlx"),
            preset=self.preset,
            rates=RATES,
            readers=cores.reader_counts(RATES, cores.FOR_ENGINE),
            read_size=self.read_size,
            file_system=file_system(self.folder),
        )

    def synth(self, *options: str, name: str = "mirror") -> None:
        """One checkpoint, and three more folders of hard links to it."""
        self.clear()
        first = self.folder / f"{name}0"
        summary = command("synth", first, "--preset", self.preset, *options)
        for number in range(1, len(RATES)):
            subprocess.run(["cp", "-al", first, self.folder / f"{name}{number}"], check=True)
        self.family = open_model(first).family
        del summary["folder"]
        layout = self.family.layout
        summary["expert_bytes"] = layout.expert_bytes
        token_bytes = len(layout.experts.layers) * self.family.top_k * layout.expert_bytes
        self.record("synth", options=options, token_bytes=token_bytes, **summary)

    def clear(self) -> None:
        for path in self.folder.iterdir():
            shutil.rmtree(path)

    # Reads alone

    def plain_copy(self) -> None:
        files = sorted((self.folder / "mirror0" / EXPERTS).iterdir())
        threads, size = len(os.sched_getaffinity(0)), files[0].stat().st_size

        together = threading.Barrier(threads)

        def copy(seed: int) -> float:
            # Four buffers a thread are about as large as the ring.
            buffers, rng, total = [mmap.mmap(-1, size) for _ in range(4)], random.Random(seed), 0
            for buffer in buffers:
                buffer.write(bytes(size))
            together.wait()
            began = time.monotonic()
            for buffer in cycle(buffers):
                with rng.choice(files).open("rb", buffering=0) as file:
                    total += file.readinto(buffer)
                if time.monotonic() - began > self.seconds:
                    break
            return total / (time.monotonic() - began)

        with ThreadPoolExecutor(threads) as pool:
            self.record("copy", threads=threads, rate=sum(pool.map(copy, range(threads))))

    def read(self, store: str, name: str, count: int = len(RATES)) -> None:
        drives = self.drives(name, count, cores.FOR_ROUTER)
        experts, rng = self.family.layout.experts, random.Random(0)

        def layers(count: int) -> Iterator[tuple[int, list[int]]]:
            for layer in cycle(experts.layers):
                yield layer, rng.sample(range(experts.per_layer), count)

        with readers_alone(open_model(drives[0].path, drives)) as readers:
            readers.read(layers(experts.per_layer), 0)  # touches the ring's pages
            cores.pin(drives, cores.FOR_ROUTER)
            for at_once in (self.family.top_k, experts.per_layer):
                reading = readers.read(layers(at_once), self.seconds)
                facts = {"store": store, "drives": count, "experts": at_once}
                self.record("readers", **facts, rate=reading.rate, **reading._asdict())

    def striped(self) -> None:
        self.synth("--layers", "2", name="shards")
        self.read("shards", "shards")
        drives = self.drives("stripe")
        for drive in drives:
            drive.path.mkdir()
        options = [f"--drive={drive.path},limit={drive.limit:.0f}B/s" for drive in drives]
        command("place", self.folder / "shards0", *options)
        self.read("striped", "stripe")

    # The whole engine

    def compile_kernels(self) -> None:
        """MLX keeps what it compiles. A small model meets the same kernels sooner."""
        began, model = time.monotonic(), self.folder / "warm-up"
        command("synth", model, "--preset", "small" if self.preset == "small" else "medium")
        with Engine(model, backend=self.backend, cache=0) as engine:
            for length in (1, 300):
                engine.generate(list(range(length)), max_new=2)
        shutil.rmtree(model)
        self.record("compile", seconds=time.monotonic() - began)

    @contextmanager
    def engine(self, count: int = len(RATES), **settings: Any) -> Iterator[Engine]:
        settings = {"backend": self.backend, "cache": 0, "context": 256} | settings
        drives = self.drives("mirror", count, cores.FOR_ENGINE)
        with Engine(drives[0].path, drives, **settings) as engine:
            engine.generate([0], max_new=1)  # loads the trunk and the kernels
            cores.pin(drives, cores.FOR_ENGINE)
            children = psutil.Process().children(recursive=True)
            yield engine
        psutil.wait_procs(children, 60)  # the next plan counts on the memory that they give back

    def generate(self, engine: Engine, kind: str, prompt: int, max_new: int, **facts: Any) -> None:
        ids = random.Random(prompt).choices(range(self.family.vocab_size - 256), k=prompt)
        result = engine.generate(ids, max_new=max_new, ignore_eos=True)
        for drive in result.stats["drives"]:
            drive["path"] = Path(drive["path"]).name
        facts |= {"ids": result.ids, "digest": result.logits_sha256, "stats": result.stats}
        self.record(kind, prompt=prompt, **facts)

    def run(self, stages: Sequence[str], prompts: Sequence[int], tokens: int) -> None:
        self.describe_machine()
        if "striped" in stages:
            self.striped()
        if "prefill" in stages:
            self.compile_kernels()
        if set(stages) - {"striped"}:
            self.synth("--linked")
        if "readers" in stages:
            self.plain_copy()
            for count in range(len(RATES), 0, -1):
                self.read("linked", "mirror", count)
        if {"prefill", "decode"} & set(stages):
            with self.engine(context=max(*prompts, tokens) + 16) as engine:
                self.generate(engine, "short", **SHORT, setup="4 drives")
                if "decode" in stages:
                    self.generate(engine, "decode", 6, tokens, setup="no cache")
                for prompt in prompts if "prefill" in stages else ():
                    self.generate(engine, "prefill", prompt, 1)
        if "cached" in stages:
            layout = self.family.layout
            slots = CACHED_PER_LAYER * len(layout.experts.layers)
            with self.engine(cache=slots * layout.slot_bytes) as engine:
                self.generate(engine, "decode", 6, tokens, setup="cache")
                self.generate(engine, "short", **SHORT, setup="4 drives, warm cache")
        if "ladder" in stages:
            for count in range(len(RATES) - 1, 0, -1):
                with self.engine(count) as engine:
                    setup = f"{count} drive{'s' * (count > 1)}"
                    self.generate(engine, "short", **SHORT, setup=setup)
        if "small-card" in stages:
            with card_filled_to(SMALL_CARD), self.engine(predict=False) as engine:
                setup = f"4 drives, {SMALL_CARD / 1e9:.0f} GB of the card, no prediction"
                self.generate(engine, "short", **SHORT, setup=setup)


def command(*words: object) -> Any:
    line = [sys.executable, "-m", "deltafin_pipe", *map(str, words), "--json"]
    done = subprocess.run(line, stdout=subprocess.PIPE, check=False)
    if done.returncode:
        raise click.ClickException(f"`deltafin-pipe {words[0]}` failed")
    return json.loads(done.stdout)


def file_system(folder: Path) -> str:
    mounts = [m for m in psutil.disk_partitions(all=True) if folder.is_relative_to(m.mountpoint)]
    mount = max(reversed(mounts), key=lambda mount: len(mount.mountpoint))
    return f"{mount.fstype}{' with huge pages' if 'huge=always' in mount.opts else ''}"


def nvidia_smi(field: str) -> str | None:
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    return subprocess.check_output(query, text=True).splitlines()[0]


@contextmanager
def card_filled_to(free: float) -> Iterator[None]:
    """Hold all of the GPU's memory but `free` bytes, as another program might."""
    from deltafin_pipe.compute.backends.mlx.cuda.driver import Driver

    driver, now, total, address = Driver(), ctypes.c_size_t(), ctypes.c_size_t(), ctypes.c_uint64()
    driver.call("cuMemGetInfo_v2", ctypes.byref(now), ctypes.byref(total))
    size = ctypes.c_size_t(max(1, now.value - int(free)))
    driver.call("cuMemAlloc_v2", ctypes.byref(address), size)
    try:
        yield
    finally:
        driver.call("cuMemFree_v2", address)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--log", type=click.Path(dir_okay=False, path_type=Path), required=True)
@click.option(
    "--folder",
    type=click.Path(exists=True, file_okay=False),
    default="/dev/shm",
    help="A memory-backed folder.",
)
@click.option("--stage", "stages", type=click.Choice(STAGES), multiple=True, default=STAGES)
@click.option("--prompt", "prompts", type=click.IntRange(1), multiple=True, default=PROMPTS)
@click.option("--tokens", type=click.IntRange(2, 240), default=128, help="To decode.")
@click.option("--seconds", default=2.0, help="For each measurement of reads alone.")
@click.option("--read-size", default=4 << 20, help="In bytes, as for a drive.")
@click.option("--preset", default="k3", help="A smaller one tries the script out.")
@click.option("--backend", default="auto")
def main(
    log: Path, folder: str, stages: Sequence[str], prompts: Sequence[int], tokens: int, **how: Any
) -> None:
    with tempfile.TemporaryDirectory(dir=folder, prefix="rehearsal-") as work:
        os.environ["DELTAFIN_PIPE_HOME"] = f"{work}/home"  # no tuning or usage of the user's
        Path(work, "drives").mkdir()
        try:
            Rehearsal(Path(work, "drives"), log, **how).run(stages, prompts, tokens)
        except DeltafinError as error:
            raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()

"""ik_llama.cpp, through the llama-bench program of a build that the user has made."""

import subprocess
from collections.abc import Mapping

import msgspec

from deltafin_pipe.tools.bench.jobs import Figures, ProgramJob
from deltafin_pipe.util.errors import EngineError


class _Test(msgspec.Struct):
    samples_ns: list[int]
    build_commit: str


class IkLlamaJob(ProgramJob, frozen=True, kw_only=True, tag="ik_llama.cpp"):
    program: str  # its llama-bench
    gguf: str
    prompt: list[int]  # only its length counts
    new: int
    threads: int
    flags: str = ""  # more of the program's

    def measure(self, environment: Mapping[str, str]) -> Figures:
        """Times the prefill if the job has one new token, and otherwise the decode after it.

        The program chooses its own random tokens. It runs twice, so that its buffers are warm.
        """
        tokens, steps = len(self.prompt), self.new - 1
        test = f"-p 0 -gp {tokens},{steps}" if steps else f"-p {tokens}"
        options = f"-t {self.threads} -n 0 {test} -r 2 -o json {self.flags}"
        command = [self.program, "-m", self.gguf, *options.split()]
        done = subprocess.run(command, capture_output=True, env=environment)
        try:
            (found,) = msgspec.json.decode(done.stdout, type=tuple[_Test])
        except msgspec.DecodeError:
            said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise EngineError(
                f"{self.program} did not time one test, and ended with status {done.returncode} "
                f"({said}): check that it is ik_llama.cpp's llama-bench, and its flags"
            ) from None
        seconds = found.samples_ns[-1] / 1e9
        figures: Figures = {"prompt_tokens": tokens, "commit": found.build_commit}
        if steps:
            return figures | {"decode_s": seconds, "steady_tok_s": steps / seconds}
        return figures | {"ttft_s": seconds, "prefill_tok_s": tokens / seconds}

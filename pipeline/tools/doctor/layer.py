"""One layer at K3's true widths: how long it takes here, and whether a GPU computes it right."""

from pathlib import Path

import msgspec

from deltafin_pipe.compute.backends.hardware import NATIVE, Hardware
from deltafin_pipe.engine.engine import Engine, core_of
from deltafin_pipe.planning import limits
from deltafin_pipe.planning.measuring.layer_time import LayerTime
from deltafin_pipe.tools.doctor import trial
from deltafin_pipe.tools.doctor.findings import REPORT, Finding, failure
from deltafin_pipe.tools.synth.presets import k3_config
from deltafin_pipe.tools.synth.writer import write_checkpoint
from deltafin_pipe.util.errors import DeltafinError, InputError

CHECK = "K3 layer"
# A KDA layer, as three in four are, with only the 16 experts that a token uses: 1.6 GB.
CONFIG = k3_config(
    num_hidden_layers=1, first_k_dense_replace=0, num_experts=16, vocab_size=trial.VOCABULARY
) | {"vision_config": None}
_CPU_ROWS, _GPU_ROWS = 64, 512
_COMPARED_ROWS = 12
_REPEATS = 3


def check_layer(hardware: Hardware, folder: Path) -> tuple[dict[bool, LayerTime], Finding]:
    """Call within `trial.scratch_folder`. The times are keyed by whether the trunk was packed."""
    model, times, answers = folder / "layer", {}, {}
    rows = _GPU_ROWS if hardware.profile.gpu else _CPU_ROWS
    try:
        write_checkpoint(model, CONFIG)
        for packed in (False, True):
            with trial.running(model, hardware, pack="on" if packed else "off") as engine:
                answers[packed] = [trial.answer(engine, trial.prompt(_COMPARED_ROWS))]
                times[packed] = _time(engine, rows)
        difference = None
        # The native backend has no reference at this size: MLX on a CPU would take minutes.
        if hardware.backend != NATIVE.backend:
            with trial.running(model, NATIVE) as reference:
                difference = trial.compare(answers[False], hardware.dtype, reference)
    except (InputError, OSError) as error:  # too little room, which is no fault of the backend
        cause = failure(CHECK, error).detail
        remedy = "free 3 GB of memory, and 2 GB in TMPDIR"
        return {}, Finding(CHECK, "warn", f"it was not timed, since {cause}", remedy)
    except DeltafinError as error:
        return {}, failure(CHECK, error)

    figures = msgspec.to_builtins({"plain": times[False], "packed": times[True]})
    if difference:
        figures[difference.dtype] = difference.figures
        if not difference.is_rounding:
            detail = f"{hardware.backend} differs from native by {difference}"
            return {}, Finding(CHECK, "fail", detail, REPORT, figures)
    if not trial.are_identical(answers[False], answers[True]):
        return {}, Finding(CHECK, "fail", "the logits change with a packed trunk", REPORT, figures)
    detail = (
        f"a token takes {times[False].decode_s * 1e3:.1f} ms ({times[True].decode_s * 1e3:.1f} "
        f"packed), and a prefill of {rows} takes {times[False].prefill_s:.2f} s"
    )
    return times, Finding(CHECK, "ok", detail, None, figures)


def _time(engine: Engine, rows: int) -> LayerTime:
    """The best of a few runs, of which the first also compiles a GPU's kernels."""
    runs = [
        engine.generate(trial.prompt(rows), max_new=trial.NEW_TOKENS, ignore_eos=True).stats
        for _ in range(_REPEATS)
    ]
    decode_s = 1 / max(stats["steady_tok_s"] for stats in runs)
    prefill_s = min(stats["ttft_s"] for stats in runs)
    family = core_of(engine).model.family
    expert = family.expert_form
    forms = [weight.form for weight in family.layout.trunk.values() if weight.role == "matrix"]
    forms += [expert.gate, expert.up, expert.down] * family.top_k
    return LayerTime(
        decode_s=decode_s,
        prefill_s=prefill_s,
        rows=rows,
        bandwidth=sum(form.nbytes for form in forms) / decode_s,
        flops=2 * rows * sum(form.rows * form.cols for form in forms) / prefill_s,
        cores=limits.usable_cores(),
    )

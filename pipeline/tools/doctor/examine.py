"""Running every check that applies. One that fails does not stop the others."""

import platform
from collections.abc import Iterator, Sequence
from contextlib import suppress

import psutil

from deltafin_pipe.compute.backends.hardware import NATIVE, Hardware
from deltafin_pipe.planning import limits
from deltafin_pipe.planning.measuring import layer_time
from deltafin_pipe.planning.projection import choice
from deltafin_pipe.planning.tuning_file import with_tuning
from deltafin_pipe.readers.drives import Drive
from deltafin_pipe.tools.doctor import card, gpu, layer, mac, proof, storage, system, trial
from deltafin_pipe.tools.doctor.findings import Finding, failure
from deltafin_pipe.util.errors import InputError

_USUAL_RING = 1 << 30


def examine(
    name: str | None,
    drives: Sequence[Drive],
    *,
    backend: str = "auto",
    dtype: str = "auto",
    trunk: str = "exact",
    memory: int | None = None,
    quick: bool = False,
) -> Iterator[Finding]:
    model, findings = storage.check_model(name, [d for d in drives if d.path.is_dir()])
    yield from findings
    if model:
        with suppress(InputError):  # the tuning check reports it
            model = with_tuning(model)
        drives = list({drive.path: drive for drive in (*drives, *model.drives)}.values())
    yield from storage.check_drives(drives, model)
    yield storage.check_tuning(drives)
    yield system.check_open_files(drives)

    yield system.check_wheels()
    probed, finding = system.check_backend(backend, dtype)
    yield finding
    hardware = probed.hardware if probed else None
    if backend != NATIVE.backend and not (hardware and hardware.profile.gpu):
        yield from filter(None, [card.check_for_a_card()])

    ring = _USUAL_RING
    if model and hardware:
        unused = None
        if choice.may_leave_card(hardware, backend, dtype):
            unused = card.check_card_is_faster(model, hardware, memory, trunk)
            yield from filter(None, [unused])
        plan, finding = system.check_memory(model, NATIVE if unused else hardware, memory, trunk)
        yield finding
        if plan:
            ring = plan.slots * model.family.layout.slot_bytes
    yield system.check_shared_memory(ring)

    if probed and probed.hardware.profile.wired:
        yield mac.check_aliasing(bool(probed.aliases))
        size = sum(model.family.layout.range_sizes()) if model else 0
        limit, ram = probed.hardware.device_bytes or 0, psutil.virtual_memory().total
        yield mac.check_wired_limit(limit, ram, size, limits.wired_memory())
    if model and platform.system() == "Darwin":
        for drive, files in zip(model.drives, model.placement.files, strict=True):
            yield mac.check_spotlight(drive.path, files)
    if hardware and not quick:
        if hardware.profile.gpu:
            yield gpu.check_gpu_kernels(hardware)
        yield from _try_backend(hardware)


def _try_backend(hardware: Hardware) -> Iterator[Finding]:
    # Yield outside the block: `scratch_folder` changes the environment and the log's level.
    with trial.scratch_folder() as folder:
        findings = list(proof.prove(hardware, folder))
    yield from findings
    if hardware.profile.slow or any(finding.status == "fail" for finding in findings):
        return
    with trial.scratch_folder() as folder:
        times, finding = layer.check_layer(hardware, folder)
    yield finding
    try:
        for packed, measured in times.items():
            layer_time.save(hardware, packed, measured)
    except OSError as error:
        yield failure(layer.CHECK, error)._replace(status="warn")

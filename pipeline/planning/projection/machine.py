"""The backend and the memory to plan for: this machine's, or those that the user describes."""

from deltafin_pipe.compute.backends.hardware import Hardware, hardware_for
from deltafin_pipe.planning import limits
from deltafin_pipe.planning.measuring.probe import probe
from deltafin_pipe.planning.memory.plan import default_budget, usable_memory
from deltafin_pipe.util.errors import InputError
from deltafin_pipe.util.units import format_size

_LARGE_MAC = 96 * 2**30


def choose_backend(device: str, backend: str, dtype: str) -> Hardware:
    """The backend and dtype that the engine would choose on `device`. "auto" is this machine."""
    if device == "auto":
        return probe(backend, dtype).hardware
    return hardware_for(device, backend, dtype)


def with_memory(hardware: Hardware, ram: int | None, gpu_memory: int | None) -> Hardware:
    """Sets how much memory the GPU may use."""
    if gpu_memory is not None:
        if not gpu_memory:
            raise InputError("--gpu-memory is 0: give a size, like 24GiB")
        if not hardware.profile.gpu:
            raise InputError("--gpu-memory needs a GPU: add --device metal or --device cuda")
        if hardware.integrated:
            raise InputError("this GPU works in the host's memory: give --ram, not --gpu-memory")
        return hardware._replace(device_bytes=gpu_memory)
    if hardware.profile.card and hardware.device_bytes is None:
        raise InputError("--device cuda needs the card's memory: add it, like --gpu-memory 24GiB")
    if hardware.profile.wired and ram is not None:
        # Metal's default working set, as reported for Macs of 128 and of 64 GB.
        return hardware._replace(device_bytes=int(ram * (0.84 if ram > _LARGE_MAC else 0.81)))
    return hardware


def choose_budget(hardware: Hardware, memory: int | None, ram: int | None) -> int:
    """`memory`, even if it is more than is free here, or else the default budget for `ram`."""
    if memory is not None:
        if ram is not None and memory > ram:
            raise InputError(
                f"--memory {format_size(memory)} is more than the machine's {format_size(ram)}: "
                "lower it, or raise --ram"
            )
        return memory
    if ram is None:
        available = limits.available_memory()
    else:
        # As a run counts it: an eighth is left to the system, and so is what macOS has wired.
        available = ram * 7 // 8 - (_usually_wired(ram) if hardware.profile.wired else 0)
    return default_budget(usable_memory(max(0, available), hardware))


def _usually_wired(ram: int) -> int:
    return max(1_500_000_000, ram // 32)

"""What a run was measured on, and whether the card was disturbed meanwhile."""

import contextlib
import hashlib
import os
import platform
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from time import monotonic, process_time, sleep
from typing import Any

import numpy as np
import psutil
import pynvml

from warpbook.runtime.memory import free_gpu_bytes

PACKAGE = Path(__file__).parents[2]
_RECORDED = (
    *("warpbook", "numpy", "pandas", "papermill", "cuda-core", "cuda-cccl", "nvidia-cublas"),
    *("cupy", "cupy-cuda12x", "cupy-cuda13x", "torch", "triton", "flashlib", "pyclblast"),
    *("faiss", "faiss-cpu", "faiss-gpu", "scikit-learn", "fbgemm-gpu", "distributed"),
)
_SLOWDOWNS = 0xEC  # NVML's reasons: power cap, hardware slowdown, heat (twice) and power brake
_LANE_GB_PER_S = {1: 0.25, 2: 0.5, 3: 0.985, 4: 1.969, 5: 3.938, 6: 7.563}  # by generation of PCIe
_TICK_S, _LONGEST_SPIN_TICKS = 0.01, 30  # some systems count a process's time no more finely


def hardware(xp: Any) -> dict[str, Any]:
    host = {"cpu": _cpu_name(), "cpu_cores": os.cpu_count(), "system": platform.system()}
    if xp is np:
        return {"device": "cpu", "name": host["cpu"], **host}
    runtime = xp.cuda.runtime
    card = runtime.getDeviceProperties(runtime.getDevice())
    described = {
        "device": "cuda",
        "name": card["name"].decode(),
        "compute_capability": f"{card['major']}.{card['minor']}",
        "multiprocessors": card["multiProcessorCount"],
        "memory_gb": round(card["totalGlobalMem"] / 1e9, 1),
        "cuda": "{}.{}".format(*divmod(runtime.runtimeGetVersion() // 10, 100)),
    }
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        described["driver"] = pynvml.nvmlSystemGetDriverVersion()
    if held_to := os.environ.get("WARPBOOK_ARCH"):
        described["held_to_arch"] = held_to
    return described | host


def _cpu_name() -> str:
    with contextlib.suppress(OSError, IndexError):
        return str(re.findall(r"model name\s*: *(.*)", Path("/proc/cpuinfo").read_text("utf-8"))[0]).strip()
    return platform.processor() or platform.machine()


def software() -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for name in _RECORDED:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    digest = hashlib.sha256()
    for path in sorted(PACKAGE.rglob("*")):
        if path.suffix in (".py", ".cu", ".cuh"):
            digest.update(path.relative_to(PACKAGE).as_posix().encode() + path.read_bytes())
    return {"versions": versions, "commit": _commit(), "source_hash": digest.hexdigest()[:16]}


def _commit() -> str | None:
    if given := os.environ.get("WARPBOOK_COMMIT"):
        return given
    if PACKAGE.parent.name != "lib" or not (PACKAGE.parents[1] / ".git").exists():
        return None  # installed: a repository above us would be somebody else's
    try:
        command = ["git", "-C", str(PACKAGE), "rev-parse", "HEAD"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def link_gb_per_s(cupy: Any) -> float:
    """The rate of the card's PCIe link in one direction, or 0 if NVML does not know it."""
    with contextlib.suppress(pynvml.NVMLError):
        card = _nvml_card(cupy)
        lane = _LANE_GB_PER_S.get(pynvml.nvmlDeviceGetMaxPcieLinkGeneration(card), 0)
        return float(lane * pynvml.nvmlDeviceGetMaxPcieLinkWidth(card))
    return 0


def memory_gb_per_s(cupy: Any) -> float:
    """The rate of the memory's pins, which move two bits in each cycle, or 0 if NVML does not know it."""
    with contextlib.suppress(pynvml.NVMLError):
        card = _nvml_card(cupy)
        megahertz = pynvml.nvmlDeviceGetMaxClockInfo(card, pynvml.NVML_CLOCK_MEM)
        return float(2 * megahertz * pynvml.nvmlDeviceGetMemoryBusWidth(card) / 8e3)
    return 0


def teracycles_per_s(cupy: Any) -> float:
    """Of all multiprocessors together at their highest clock, or 0 if NVML does not know it."""
    with contextlib.suppress(pynvml.NVMLError):
        megahertz = pynvml.nvmlDeviceGetMaxClockInfo(_nvml_card(cupy), pynvml.NVML_CLOCK_SM)
        return float(megahertz * cupy.cuda.Device().attributes["MultiProcessorCount"] / 1e6)
    return 0


def _nvml_card(cupy: Any) -> Any:
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByPciBusId(cupy.cuda.Device().pci_bus_id)


def free_bytes(xp: Any) -> int:
    return int(psutil.virtual_memory().available) if xp is np else free_gpu_bytes()


def release_cached_memory(xp: Any) -> None:
    """What PyTorch caches is lost to CuPy, and the reverse. Both give it back once it is a fair part of the card."""
    if xp is np:
        return
    free, total = xp.cuda.runtime.memGetInfo()
    if free < 0.7 * total:
        xp.get_default_memory_pool().free_all_blocks()
        if "torch" in sys.modules:
            sys.modules["torch"].cuda.empty_cache()


def wait_for_idle_threads() -> None:
    """A CPU library's threads spin for a while after their work, and slow our launches and copies meanwhile."""
    for _ in range(_LONGEST_SPIN_TICKS):
        before = process_time()
        sleep(_TICK_S)
        if process_time() - before < _TICK_S / 2:
            return


class Monitor:
    """Asks NVML whether the card is slowed down or shared. Without NVML it reports nothing."""

    def __init__(self, xp: Any) -> None:
        self._card = None
        self._asked, self._found = 0.0, set[str]()
        if xp is not np:
            with contextlib.suppress(pynvml.NVMLError):
                self._card = _nvml_card(xp)

    def disturbances(self) -> set[str]:
        # Asking takes longer than a sample, and NVML's own readings are no fresher than this.
        if self._card is not None and monotonic() - self._asked > 0.05:
            self._found = self._ask()
            self._asked = monotonic()
        return self._found

    def _ask(self) -> set[str]:
        found = set()
        with contextlib.suppress(pynvml.NVMLError):
            if pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(self._card) & _SLOWDOWNS:
                clock = pynvml.nvmlDeviceGetClockInfo(self._card, pynvml.NVML_CLOCK_SM)
                # Tensor cores at full load brush the power cap on any card; that is its normal state.
                if clock < 0.9 * pynvml.nvmlDeviceGetMaxClockInfo(self._card, pynvml.NVML_CLOCK_SM):
                    found.add("throttled")
        with contextlib.suppress(pynvml.NVMLError):
            # By count, since in a container NVML's process ids are not ours.
            if len(pynvml.nvmlDeviceGetComputeRunningProcesses(self._card)) > 1:
                found.add("shared")
        return found

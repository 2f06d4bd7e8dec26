"""Whether the GPU packages are recent enough and fit each other, and the command that installs those that do."""

import re
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

# As in pyproject.toml. CuPy 14.0 refuses kernel structs of 64 bytes or more, and cuda-core changed its calls before 1.
OLDEST_CUPY = "14.2"
OLDEST_CUDA_CORE = "1.2"
CUDA_MAJORS = (12, 13)


def outdated(cupy_version: str) -> str | None:
    """Why the imported CuPy or the installed cuda-core cannot be used, and how to mend it; None if they can."""
    found = {"CuPy": (cupy_version, OLDEST_CUPY), "cuda-core": (_version("cuda-core"), OLDEST_CUDA_CORE)}
    problems = [
        f"{name} is {version}, and warpbook needs {oldest} or later" if version else f"{name} is not installed"
        for name, (version, oldest) in found.items()
        if not version or _release(version) < _release(oldest)
    ]
    return f"{'; '.join(problems)}: {hint()}" if problems else None


def mismatch() -> str | None:
    """What is wrong if CuPy and PyTorch are built for different CUDAs. Our kernels still run then, but not cuBLAS."""
    wanted = _torch_cuda()
    if wanted and (others := [major for major in _cupy_wheels() if major != wanted]):
        return f"PyTorch is built for CUDA {wanted} and CuPy for CUDA {others[0]}, so cuBLAS may not load: {hint()}"
    return None


def hint() -> str:
    """What to install. The CUDA version follows PyTorch's, else CuPy's, else the driver's."""
    wheels, torch_cuda = _cupy_wheels(), _torch_cuda()
    if not wheels and _version("cupy"):  # conda's name for it
        cupy, cuda_core = f'"cupy>={OLDEST_CUPY}" cuda-bindings', f'"cuda-core=={OLDEST_CUDA_CORE}.*"'
        return f"run `conda install -c conda-forge {cupy} && pip install {cuda_core}`"
    major = torch_cuda or min(wheels, default=None)
    if major is None:
        return "install warpbook's extra `cu12` or `cu13`, whichever matches the CUDA version that nvidia-smi shows"
    packages = f'"cupy-cuda{major}x[ctk]>={OLDEST_CUPY}" "cuda-core[cu{major}]>={OLDEST_CUDA_CORE}"'
    if torch_cuda and (torch := _version("torch")):
        packages += f' "torch=={torch}"'  # so that pip keeps the CUDA libraries that PyTorch pins
    command = f"pip install {packages}"
    if set(wheels) - {major}:  # the wheels share one folder, so removing one damages the other
        command = f"pip uninstall -y {' '.join(f'cupy-cuda{wheel}x' for wheel in wheels)} && {command}"
    decider = "PyTorch" if torch_cuda else "CuPy"
    return f"run `{command}` and restart Python (warpbook's extra `cu{major}`, as your {decider} is for CUDA {major})"


def _torch_cuda() -> int | None:
    """The CUDA that PyTorch is built for. Importing it would take seconds, so its version.py is read as text."""
    if torch := sys.modules.get("torch"):
        version = str(torch.version.cuda)
    elif (spec := find_spec("torch")) and spec.origin and (file := Path(spec.origin).with_name("version.py")).exists():
        version = "".join(re.findall(r"(?m)^cuda\b.*=\s*['\"]([\d.]+)", file.read_text()))
    else:
        return None
    return next((major for major in CUDA_MAJORS if version.startswith(f"{major}.")), None)


def _cupy_wheels() -> list[int]:
    return [major for major in CUDA_MAJORS if _version(f"cupy-cuda{major}x")]


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]

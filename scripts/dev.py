"""Installs this checkout into .venv, then runs an example or the tests. It needs only Python 3.11 or later.

python3 scripts/dev.py example
python3 scripts/dev.py test [pytest's options]
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def run(*command, **options):
    return subprocess.run([str(word) for word in command], cwd=ROOT, **options)


def gpu_platform():
    """The extra of the CuPy provider that suits this machine's driver, if there is one."""
    if shutil.which("nvidia-smi"):
        report = run("nvidia-smi", capture_output=True, text=True).stdout
        version = re.search(r"CUDA[\w ]* Version: *(\d+)", report)
        if version and int(version[1]) >= 12:
            return f"cuda{min(int(version[1]), 13)}"
    return "rocm" if shutil.which("hipconfig") and Path("/dev/kfd").exists() else None


def pip_install(*folders):
    editables = [word for folder in folders for word in ("--editable", folder)]
    return run(PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *editables).returncode == 0


def install(core):
    """Every command names the core's folder, so that pip never looks `hipgraph` up in a registry."""
    is_ready = PYTHON.exists() and run(PYTHON, "-c", "import pip", capture_output=True).returncode == 0
    if not is_ready and run(sys.executable, "-m", "venv", VENV).returncode:
        sys.exit(f"cannot make {VENV}")
    platform = gpu_platform()
    providers = ["./plugins/opencl", *([f"./plugins/cupy[{platform}]"] if platform else [])]
    print(f"installing {', '.join([core, *providers])} into {VENV}", flush=True)
    while not pip_install(core, *providers):
        if not providers:
            sys.exit("cannot install hipgraph")
        print(f"trying again without {providers.pop()}", flush=True)


def main():
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("hipgraph needs Python 3.11 or later")
    if sys.argv[1:] == ["example"]:
        install(".[examples]")
        return run(PYTHON, "examples/quickstart.py").returncode
    if sys.argv[1:2] == ["test"]:
        install(".[test]")
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # each core has a worker, and idle threads of BLAS would spin
        return run(PYTHON, "-m", "pytest", "--quiet", "-n", "auto", "--maxprocesses", 8, *sys.argv[2:]).returncode
    sys.exit(__doc__)


if __name__ == "__main__":
    sys.exit(main())

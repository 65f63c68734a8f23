"""Makes sure that a kernel can run here, by installing the system's PoCL if the embedded one does not work."""

import os
import shutil
import subprocess
import sys

from ckw.runtime.devices import install_command

PROBE = "import ckw, sys\ntry: ckw.context()\nexcept ckw.DeviceError as error: sys.exit(str(error))"


def failure() -> str | None:
    """Why no kernel runs, if none does. A broken driver may crash its process, so this asks a child."""
    child = subprocess.run([sys.executable, "-c", PROBE], capture_output=True, text=True)
    return (child.stderr.strip() or f"the driver crashed with status {child.returncode}") if child.returncode else None


def privileges() -> list[str] | None:
    """What to put before an installer so that it runs without a prompt, or None if nothing will do."""
    if os.geteuid() == 0:
        return []
    allowed = shutil.which("sudo") and subprocess.run(["sudo", "-n", "true"], capture_output=True).returncode == 0
    return ["sudo", "-n"] if allowed else None


def main() -> str | None:
    if (reason := failure()) is None or os.environ.get("PYOPENCL_CTX"):
        return reason
    command = install_command()
    needs_root = not command.startswith(("brew", "conda"))
    prefix = privileges() if needs_root else []
    if prefix is not None and not command.startswith("conda"):
        print(f"No OpenCL device works here yet. Running: {command}", flush=True)
        refresh = ["apt-get update"] if command.startswith("apt-get") else []
        for step in [*refresh, command]:
            subprocess.run([*prefix, "env", "DEBIAN_FRONTEND=noninteractive", *step.split()], stdin=subprocess.DEVNULL)
        if (reason := failure()) is None:
            return None
    return f"{reason}\n\nRun this, then try again:\n  {'sudo ' * needs_root}{command}"


if __name__ == "__main__":
    sys.exit(main())

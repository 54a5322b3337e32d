"""Compiled programs kept from run to run: private, bounded, and never a cause of failure."""

import contextlib
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

import jax

MAX_CACHE_BYTES = 2**28
_COMPLAINT = re.compile(r"Error (reading|writing) persistent compilation cache entry for '(.*?)'")


@contextlib.contextmanager
def kept_programs() -> Iterator[None]:
    """JAX only warns of a damaged entry, and never replaces it, so it is deleted afterwards."""
    folder = None
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        folder = _private_folder()
        jax.config.update("jax_compilation_cache_dir", folder and str(folder))
    # Programs are small, and JAX would keep only those that take a second to compile.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    try:
        with warnings.catch_warnings(record=True) as seen:
            warnings.filterwarnings("always", _COMPLAINT.pattern)
            yield
    finally:
        damaged = set()
        for warning in seen:
            if match := _COMPLAINT.match(str(warning.message)):
                damaged.add(match[2])
            else:
                warnings.showwarning(
                    warning.message, warning.category, warning.filename, warning.lineno
                )
        with contextlib.suppress(OSError):
            if used := jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
                _tidy(Path(used), damaged, bounded=folder is not None)


def _private_folder() -> Path | None:
    """JAX runs what the folder holds, so one that others could have written to is emptied."""
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jmmd")
        folder.mkdir(0o700, parents=True, exist_ok=True)
        status = folder.stat()
        if os.name == "posix":
            if status.st_uid != os.getuid():
                return None
            if status.st_mode & 0o022:
                for entry in folder.glob("*-cache"):
                    entry.unlink()
            folder.chmod(status.st_mode & 0o700)
    except (OSError, RuntimeError):
        return None
    return folder


def _tidy(folder: Path, damaged: set[str], bounded: bool) -> None:
    """Keep the newest entries. JAX's own bound needs another package."""
    total = 0
    for entry in sorted(folder.glob("*-cache"), key=lambda entry: -entry.stat().st_mtime):
        total += entry.stat().st_size
        if entry.name.rsplit("-", 2)[0] in damaged or (bounded and total > MAX_CACHE_BYTES):
            entry.unlink()

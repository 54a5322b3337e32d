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
    """Use JAX's persistent cache, and then delete damaged entries, which JAX never replaces."""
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
    """The cache's folder, or None. JAX runs its files, so it is emptied if others could write."""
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
    """Delete damaged entries, and old ones if `bounded`. JAX's bound needs another package."""
    bytes_so_far = 0
    for entry in sorted(folder.glob("*-cache"), key=lambda entry: -entry.stat().st_mtime):
        bytes_so_far += entry.stat().st_size
        if entry.name.rsplit("-", 2)[0] in damaged or (bounded and bytes_so_far > MAX_CACHE_BYTES):
            entry.unlink()

import os
import warnings

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

from jmmd._cli import cache, commands, main

pytestmark = pytest.mark.filterwarnings("error")


def compile_afresh():
    jax.config.update("jax_compilation_cache_dir", None)
    compilation_cache.reset_cache()
    with cache.kept_programs():
        assert jax.jit(lambda v: v + 1)(1) == 2
    compilation_cache.reset_cache()


def test_a_cut_off_entry_is_replaced_in_silence(tmp_path):
    compile_afresh()
    (entry,) = (tmp_path / "jmmd").glob("*lambda*")
    assert entry.parent.stat().st_mode & 0o777 == 0o700
    entry.write_bytes(entry.read_bytes()[:20])
    compile_afresh()
    compile_afresh()
    assert entry.stat().st_size > 20


def test_a_folder_that_cannot_be_made_is_done_without(tmp_path):
    (tmp_path / "jmmd").write_text("kept")
    compile_afresh()
    assert (tmp_path / "jmmd").read_text() == "kept"


def test_the_oldest_entries_go_and_an_open_folder_is_not_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 25)
    (folder := tmp_path / "jmmd").mkdir(0o700)
    for age, name in enumerate(["f-1-cache", "f-2-cache", "f-3-cache", "notes"]):
        (folder / name).write_bytes(bytes(10))
        os.utime(folder / name, (100 - age, 100 - age))
    for mode, left in ((0o755, {"f-1-cache", "f-2-cache", "notes"}), (0o777, {"notes"})):
        jax.config.update("jax_compilation_cache_dir", None)
        folder.chmod(mode)
        with cache.kept_programs():
            assert folder.stat().st_mode & 0o777 == 0o700
        assert set(os.listdir(folder)) == left


def test_other_warnings_are_passed_on():
    with pytest.warns(UserWarning, match="other"), cache.kept_programs():
        warnings.warn("other", stacklevel=1)


def test_an_unforeseen_error_is_not_taken_for_drift(monkeypatch, capsys):
    monkeypatch.setattr(commands, "run", lambda _: {}["key"])
    assert main(["demo"]) == 2 and "unexpected KeyError" in capsys.readouterr().err

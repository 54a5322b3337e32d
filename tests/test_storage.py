import errno
import json
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import KERNELS, KEY, RBF, layer, normals, same_trees

import jmmd

X, Y = normals()


def test_everything_comes_back_as_it_was(tmp_path):
    value = {
        "kernels": [kernel for kernel, _ in KERNELS.values()],
        "half": jmmd.Deep(layer, {"w": jnp.ones(3, jnp.bfloat16)}, RBF),
        "result": jmmd.permutation_test(KEY, X, Y, num_permutations=99),
        "total": jmmd.Accumulator(RBF, dim=6, capacity=48).update(X, Y),
        "tuner": (jmmd.Tuner(optax.adam(0.1)).init(RBF), None, float("inf")),
    }
    jmmd.save(tmp_path / "all", value)
    found = jmmd.load(tmp_path / "all", apply_fn=layer)
    assert jax.tree.structure(found) == jax.tree.structure(value)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(value), strict=True):
        assert type(a) is type(b) or np.ndim(a) == 0
        assert np.asarray(a).dtype == np.asarray(b).dtype and np.array_equal(a, b)
    with pytest.raises(ValueError, match="Give its function as apply_fn"):
        jmmd.load(tmp_path / "all", apply_fn=[layer])
    assert [path.name for path in tmp_path.iterdir()] == ["all"]


def test_any_damage_is_refused_or_harmless(tmp_path):
    path, kernel = tmp_path / "k", jmmd.RBF(np.arange(1.0, 7))
    jmmd.save(path, kernel)
    whole = path.read_bytes()
    flipped = (whole[:i] + bytes([whole[i] ^ 0x55]) + whole[i + 1 :] for i in range(len(whole)))
    for damaged in (b"", whole[:-30], whole[:200], *flipped):
        path.write_bytes(damaged)
        try:
            same_trees(jmmd.load(path), kernel, 0, 0)
        except ValueError as error:
            assert f"{path}'. It is damaged" in str(error)


def test_a_later_version_is_named(tmp_path):
    np.savez(tmp_path / "new", jmmd=np.frombuffer(json.dumps({"version": 99}).encode(), np.uint8))
    with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
        jmmd.load(tmp_path / "new.npz")


def test_nothing_is_lost(tmp_path, monkeypatch):
    path = tmp_path / "data.npz"
    np.savez(path, X)
    with pytest.raises(FileExistsError, match="another name"):
        jmmd.save(path, RBF)
    assert zipfile.ZipFile(path).namelist() == ["arr_0.npy"]
    jmmd.save(path := tmp_path / "kernel", RBF)
    with pytest.raises(TypeError, match="cannot be saved"):
        jmmd.save(path, [RBF, print])
    monkeypatch.setattr("os.fsync", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        jmmd.save(path, jmmd.RBF(9.0))
    assert jmmd.load(path).sigma == 2 and len(list(tmp_path.iterdir())) == 2


def test_states_stored_in_format_2_go_on():
    stored = jmmd.load(Path(__file__).with_name("release") / "format2" / "states.jmmd")
    for total in stored["totals"]:
        same_trees(total.update(X[9:]).estimate(), jmmd.mmd2_with_stderr(X, Y, total.kernel))
    same_trees(stored["monitor"].update(X[:, :1] + 3)[1], stored["info"])


@pytest.mark.parametrize(
    "array",
    [np.array(["a"], object), np.zeros(2, "f4,i4"), np.ma.array([1, 2], mask=[False, True])],
    ids=["objects", "records", "masked"],
)
def test_what_would_not_come_back_leaves_the_earlier_file(tmp_path, array):
    jmmd.save(path := tmp_path / "state", {np.int64(1): 2, np.str_("a"): 3})
    with pytest.raises(TypeError, match="cannot be saved"):
        jmmd.save(path, {"names": array})
    assert jmmd.load(path) == {1: 2, "a": 3}


def test_a_private_file_stays_private_and_a_missing_folder_is_named(tmp_path):
    (path := tmp_path / "state").touch(0o600)
    jmmd.save(path, RBF)
    assert path.stat().st_mode & 0o777 == 0o600
    with pytest.raises(FileNotFoundError, match="jobs does not exist"):
        jmmd.save(tmp_path / "jobs" / "state", RBF)


def test_drafts_of_a_killed_save_are_cleared_and_nothing_else(tmp_path, monkeypatch):
    path, others = tmp_path / "a[1]", [".a[1].20240101", ".a1.0123abcd.draft"]
    for name in others:
        (tmp_path / name).touch()
    with monkeypatch.context() as killed:
        killed.setattr("os.replace", lambda *_: None)
        killed.setattr("pathlib.Path.unlink", lambda *_, **__: None)
        jmmd.save(path, 1)
    assert len(list(tmp_path.iterdir())) == 3 and not path.exists()
    jmmd.save(path, 2)
    assert {file.name for file in tmp_path.iterdir()} == {path.name, *others}


def test_a_save_outlives_another_that_clears_its_draft(tmp_path, monkeypatch):
    def another_save(_):
        monkeypatch.undo()
        jmmd.save(tmp_path / "state", "earlier")

    monkeypatch.setattr("os.fsync", another_save)
    jmmd.save(tmp_path / "state", "later")
    assert jmmd.load(tmp_path / "state") == "later" and len(list(tmp_path.iterdir())) == 1


def test_a_failed_write_names_the_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    jmmd.save(path := tmp_path / "state", 1)
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match=f"No space left.*Nothing was saved.*{path}") as caught:
        jmmd.save(path, 2)
    assert caught.value.errno == errno.ENOSPC
    assert jmmd.load(path) == 1 and list(tmp_path.iterdir()) == [path]


def test_only_a_random_key_raises_the_format(tmp_path):
    named = RBF._replace(generator=1)  # a field of a user's kernel, as it might be
    for value, version in (named, 2), ({"key": [KEY]}, 3):
        jmmd.save(tmp_path / "state", value)
        with np.load(tmp_path / "state") as arrays:
            assert json.loads(arrays["jmmd"].tobytes())["version"] == version
    assert jmmd.load(tmp_path / "state")["key"][0] == KEY

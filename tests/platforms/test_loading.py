"""A library that cannot be loaded gives an error with its remedy."""

import ctypes
import sys

import pytest
from _deepwheel.native import loading


@pytest.mark.by_system
def test_a_missing_or_damaged_file(tmp_path):
    with pytest.raises(RuntimeError, match=r"is missing.*Reinstall"):
        loading.load(path := tmp_path / "deepwheel.dll")
    path.write_bytes(b"MZ" + bytes(999))
    with pytest.raises(RuntimeError, match=r"is damaged.*Reinstall"):
        loading.load(path)


@pytest.mark.parametrize(
    ("code", "remedy"), [(4551, "Smart App Control"), (225, "quarantine"), (5, "read and execute")]
)
def test_a_blocked_file(code, remedy, tmp_path, monkeypatch):
    def refuse(_):
        (error := OSError("refused")).winerror = code
        raise OSError("as PyInstaller wraps it") from error

    monkeypatch.setattr(ctypes, "CDLL", refuse)
    with pytest.raises(RuntimeError, match=remedy):
        loading.load(tmp_path)


@pytest.mark.by_system
@pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")
def test_dialogs_are_off_while_it_loads(tmp_path, monkeypatch):
    mode = ctypes.WinDLL("kernel32").GetThreadErrorMode
    before = mode()
    monkeypatch.setattr(ctypes, "CDLL", lambda _: mode())
    assert (loading.load(tmp_path), mode()) == (0x8001, before)

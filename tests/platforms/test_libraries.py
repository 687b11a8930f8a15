"""What the libraries that ship need from the system, and what they offer."""

import re
import sys

import pefile
import pytest
from elftools.elf.elffile import ELFFile

from deepwheel import __version__
from tools import native, windows_dll
from tools.paths import BUILD, ROOT
from tools.targets import LINUX, LINUX_ARM, WINDOWS

HEADERS = "".join(path.read_text() for path in ROOT.glob("include/*.h"))
API = set(re.findall(r"^DW_API .*?(dw_\w+)\(", HEADERS, re.M))


@pytest.mark.parametrize(
    "target",
    [LINUX, pytest.param(LINUX_ARM, marks=pytest.mark.slow(group="arm"))],
    ids=lambda target: target.name,
)
def test_linux_needs_only_glibc_2_17(target):
    with native.zig(target, BUILD).library().open("rb") as file:
        elf = ELFFile(file)
        needed = [tag.needed for tag in elf.get_section_by_name(".dynamic").iter_tags("DT_NEEDED")]
        versions = [
            tuple(map(int, version.name.removeprefix("GLIBC_").split(".")))
            for _, versions in elf.get_section_by_name(".gnu.version_r").iter_versions()
            for version in versions
        ]
        symbols = elf.get_section_by_name(".dynsym").iter_symbols()
        exported = {symbol.name for symbol in symbols if symbol["st_shndx"] != "SHN_UNDEF"}
    assert [name for name in needed if not re.match(r"lib(c|m|dl|pthread)\.|ld-linux", name)] == []
    assert max(versions) <= (2, 17)
    assert exported == API


@pytest.mark.rerun  # That stage builds the DLL.
def test_windows_needs_only_the_kernel_and_its_c_runtime():
    dll = pefile.PE(data=native.zig(WINDOWS, BUILD).library().read_bytes())
    needed = {entry.dll.decode().lower() for entry in dll.DIRECTORY_ENTRY_IMPORT}
    assert {name for name in needed if not name.startswith("api-ms-win-crt-")} == {"kernel32.dll"}
    assert {symbol.name.decode() for symbol in dll.DIRECTORY_ENTRY_EXPORT.symbols} == API


@pytest.mark.rerun
def test_the_dll_has_version_information():
    dll = pefile.PE(data=native.zig(WINDOWS, BUILD).library().read_bytes())
    [fixed], [strings] = dll.VS_FIXEDFILEINFO, dll.FileInfo[0][0].StringTable
    numbers = (*divmod(fixed.FileVersionMS, 1 << 16), fixed.FileVersionLS >> 16)
    assert ".".join(map(str, numbers)) == strings.entries[b"FileVersion"].decode() == __version__


def test_a_signing_command_changes_a_copy(tmp_path, monkeypatch):
    (dll := tmp_path / "my $dll" / "deepwheel.dll").parent.mkdir()
    dll.write_text("code")
    assert windows_dll.signed(dll) == dll
    script = "import sys; open(sys.argv[1], 'a').write(' signed')"
    monkeypatch.setenv(windows_dll.SIGN_VARIABLE, f'"{sys.executable}" -c "{script}"')
    assert (windows_dll.signed(dll).read_text(), dll.read_text()) == ("code signed", "code")
    for command, message in (("pass", "in place"), ("exit(3)", "status 3")):
        monkeypatch.setenv(windows_dll.SIGN_VARIABLE, f'"{sys.executable}" -c "{command}"')
        with pytest.raises(SystemExit, match=message):
            windows_dll.signed(dll)

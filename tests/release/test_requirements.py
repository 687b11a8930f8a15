"""Reading an app's requirements, and choosing the release that fits them."""

import random

import pytest
from packaging.markers import default_environment
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from deepwheel.release import matrix, requirements
from deepwheel.release.errors import ReleaseError

from ..support.installs import NEWEST, OLDEST

WINDOWS = {**default_environment(), "sys_platform": "win32", "platform_system": "Windows"}
WHEEL = "https://example.invalid/v1/deepspeed-0.14.0%2Bcuda118-cp311-cp311-win_amd64.whl"


def read(folder, text, **how):
    (path := folder / "requirements.txt").write_bytes(text.encode(**how))
    return requirements.read([str(path)], WINDOWS)


def release_of(found):
    return matrix.find_release(str(found.releases)).version


@pytest.mark.parametrize(
    ("line", "release", "is_replaced"),
    [
        ("", NEWEST, False),
        ("deepspeed", NEWEST, False),
        ("DeepSpeed == 0.17.1  # IndexTTS", "0.17.1", False),
        ("deepspeed==0.17", "0.17.0", False),
        ("deepspeed>=0.18.6,\\\n  <0.19", "0.18.9", False),
        ("deepspeed~=0.15.1\ndeepspeed!=0.15.4", "0.15.3", False),
        ("deepspeed==0.16.*", "0.16.9", False),
        ("deepspeed==0.15.1; sys_platform == 'linux'\ndeepspeed<0.15; os_name != 'x'", "0.14.5", 0),
        ("deepspeed==0.15.1; platform_system != 'Windows'", NEWEST, False),
        ("deepspeed==0.17.1 --hash=sha256:00", "0.17.1", False),
        ("deepspeed==0.14.0+cu121", "0.14.0", True),
        (WHEEL, "0.14.0", True),
        (f"{WHEEL}#sha256=00 ; sys_platform == 'win32'", "0.14.0", True),
        (f"{WHEEL}; sys_platform == 'linux'", NEWEST, False),
        (f"deepspeed @ {WHEEL}?download=true", "0.14.0", True),
        ("./wheels/DeepSpeed-0.13.1+cu121-cp311-cp311-win_amd64.whl", "0.13.1", True),
        (r"C:\wheels\deepspeed-0.13.1-cp311-cp311-win_amd64.whl;os_name!='x'", "0.13.1", True),
        ("https://example.invalid/deepspeed-0.12.6.tar.gz", "0.12.6", True),
    ],
)
def test_deepspeed_is_taken_out(tmp_path, line, release, is_replaced):
    others = ["deepspeed-mii==0.3", "mii @ git+https://example.invalid/DeepSpeed-MII", "-e ./app"]
    found = read(tmp_path, "\n".join([others[0], line, *others[1:]]))
    assert (release_of(found), bool(found.replaced), found.others) == (release, is_replaced, others)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_notepad_saves_it(tmp_path, encoding):
    found = read(tmp_path, "deepspeed[autotuning]==0.17.5\r\n\r\ntqdm\r\n", encoding=encoding)
    assert (release_of(found), found.extras, found.others) == ("0.17.5", {"autotuning"}, ["tqdm"])


def test_includes_constraints_and_folders_are_relative_to_their_file(tmp_path, monkeypatch):
    (more := tmp_path / "mon é dossier" / "wheels").mkdir(parents=True)
    more.with_name("base.txt").write_text("-c pins.txt\n-f wheels\ndeepspeed>=0.17\nsix==${SIX}")
    more.with_name("pins.txt").write_text("deepspeed<0.18\nnumpy<2")
    monkeypatch.setenv("SIX", "1.16")
    found = read(tmp_path, '--pre\n-r "mon é dossier/base.txt"', encoding="utf-8-sig")
    assert (release_of(found), found.others) == ("0.17.6", ["six==1.16"])
    assert (found.constraints, found.options) == (["numpy<2"], ["--pre", f"-f {more.as_uri()}"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("git+https://me:secret@example.invalid/DeepSpeed.git@main", r"\*\*\*\*@.*with a pin"),
        ("-e git+https://example.invalid/fork#egg=deepspeed", "with a pin"),
        ("deepspeed @ https://example.invalid/fork/archive/main.zip", "with a pin"),
        (f"{WHEEL} ; windows", "Repair line 1"),
        ("-r absent.txt", "Cannot read.*absent.txt"),
        ("-r requirements.txt", "loop|references itself"),
        ("--no-such-option", "Invalid requirement"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    with pytest.raises(ReleaseError, match=message):
        read(tmp_path, line)


@pytest.mark.parametrize(
    ("typed", "nearest"),
    [
        (">=9", NEWEST),
        ("deepspeed<0.10", OLDEST),
        (">0.17.6,<0.18", "0.17.6"),
        ("==0.10.*", OLDEST),
        ("~=0.12.7", "0.12.6"),
    ],
)
def test_a_range_that_nothing_fits_names_the_nearest(refused, typed, nearest):
    assert f"The nearest is {nearest}." in refused("install", typed)


@pytest.mark.parametrize("seed", range(20))
def test_the_newest_in_a_range_is_chosen(seed):
    versions = sorted(Version(each.version) for each in matrix.TRIED)
    low, high = sorted(random.Random(seed).sample(range(len(versions)), 2))
    typed = f"DeepSpeed >={versions[low]}, <{versions[high]}"
    assert Version(matrix.find_release(typed).version) == versions[high - 1]
    assert len(matrix.fitting(SpecifierSet(typed[9:]))) == high - low

"""Outputs appear whole or not at all, wherever a full disk or a kill strikes."""

import errno
import itertools
import os
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
from visits import experiment_for, saved, visits

import fedpriv
from fedpriv.errors import InputError, RunError
from fedpriv.paths import settle, unused_path, whole

resource = pytest.importorskip("resource")

NEW = {"a": "1", "kept/b": "2", "kept/deep/c": "3", "other/d": "4"}
OLD = {"a": "old", "kept/stale": "old", "kept/mine": "mine"}


def tree(folder):
    """Hidden files are included, so nothing may be left over."""
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def encoded(files):
    return {name: text.encode() for name, text in files.items()}


def was_killed(work, step):
    """Does the work in a child, which is killed before its change of files with that number."""
    if not (child := os.fork()):
        steps = itertools.count()

        def counted(change):
            def call(*arguments, **keywords):
                if next(steps) == step:
                    os.kill(os.getpid(), signal.SIGKILL)
                return change(*arguments, **keywords)

            return call

        try:
            for name in ("mkdir", "replace", "unlink", "rmdir", "fsync"):
                setattr(os, name, counted(getattr(os, name)))
            work()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return bool(status)


@contextmanager
def room_for(size):
    """The kernel then fails each write past that size of a file, as on a full disk."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


@pytest.mark.filterwarnings("ignore:This process:DeprecationWarning")
@pytest.mark.parametrize("old", [None, OLD], ids=["new folder", "renewed folder"])
def test_a_kill_at_any_step_leaves_the_old_state_or_the_new(old):
    out, seen = Path("top/out"), set()
    before = encoded(old or {})
    after = encoded(NEW | ({"kept/mine": "mine"} if old else {}))

    def write():
        with whole(out, replacing=[out / "a", out / "kept/stale"] if old else []) as new:
            fill(new, NEW)

    for step in itertools.count(0, 2):
        shutil.rmtree("top", ignore_errors=True)
        Path("top").mkdir()
        fill(out, old or {})
        if not was_killed(write, step):
            break
        if not old:
            assert tree(out) in (before, after)
        settle(out)
        assert tree(out) in (before, after)
        seen.add(is_new := tree(out) == after)
        if not is_new:
            write()
        assert tree("top") == {f"out/{name}": text for name, text in after.items()}
    assert seen == {False, True}


def test_folders_that_are_volumes_get_copies_and_keep_a_private_mode(monkeypatch):
    rename = os.replace

    def within_one_volume(source, target):
        if ("/new/" in str(source)) != ("/new/" in str(target)):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        rename(source, target)

    Path("out/kept").mkdir(parents=True)
    monkeypatch.setattr(os, "replace", within_one_volume)
    with whole(Path("out")) as new:
        fill(new, NEW)
        (new / "kept").chmod(0o700)
        (new / "kept/b").chmod(0o600)
    assert tree("out") == encoded(NEW)
    assert [Path(p).stat().st_mode & 0o777 for p in ("out/kept", "out/kept/b")] == [0o700, 0o600]


def test_a_file_that_arrives_meanwhile_is_not_overwritten():
    with pytest.raises(InputError, match="never overwritten"), whole(Path("out")) as new:
        new.write_text("new")
        Path("out").write_text("theirs")
    assert tree(".") == {"out": b"theirs"}


def test_an_output_under_way_is_left_to_its_writer():
    with whole(Path("out")) as new:
        new.write_text("first")
        assert unused_path(Path(), "out") == Path("out-2")
        with pytest.raises(InputError, match="Another process"), whole(Path("out")):
            pass
    assert tree(".") == {"out": b"first"}


def test_a_journal_in_a_copied_folder_deletes_nothing(monkeypatch):
    fill(Path("theirs"), {"a": "old"})
    fill(Path(), {"mine": "mine"})
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("fedpriv.paths._WorkFolder.finish", lambda _: 1 / 0)
        with whole(Path("theirs"), replacing=[Path("theirs/a"), Path("mine")]) as new:
            fill(new, NEW)
    shutil.copytree("theirs", "copy")
    settle(Path("copy"))
    assert (tree("copy"), Path("mine").read_text()) == ({"a": b"old"}, "mine")


def test_a_place_that_cannot_be_used_is_bad_input_and_a_failed_write_is_not():
    Path("file").touch()
    for place in ("file", "file/below"):
        with pytest.raises(InputError, match=place), whole(Path(place)):
            pass
    with pytest.raises(RunError, match="Input/output"), whole(Path("deep/out")):
        raise OSError(errno.EIO, "Input/output error")
    assert os.listdir() == ["file"]  # noqa: PTH208


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    rows = saved(visits(60), folder / "rows.csv")
    experiment = experiment_for(path=str(rows), label="outcome", client_column="hospital")
    fedpriv.run(experiment | {"rounds": 1}, out=folder / "run")
    return folder


SITES = "deployment --set data={name='synthetic-classes',clients=3}"


@pytest.mark.parametrize(
    "line",
    [
        "predict IN/run IN/rows.csv --out out",
        "attack IN/run --attack inversion --set attacks.0.clients=1 --out out",
        "forget IN/run --client 0 --out out",
        "keygen out",
        "data inspect IN/rows.csv --out out",
        "new rule my-rule --out out",
        f"deploy init {SITES} --out out",
    ],
    ids=lambda line: line.split()[0],
)
def test_a_full_disk_leaves_nothing_and_the_same_command_then_works(command, inputs, line):
    arguments = [word.replace("IN/", f"{inputs}/") for word in line.split()]
    with room_for(100):
        failed = command(*arguments)
    assert (failed.status, "no room" in failed.err) == (1, True)
    assert not list(Path().iterdir())
    assert command(*arguments).status == 0
    assert {path.name for path in Path().iterdir()} <= {"out", "out.pub"}
    assert Path("out").is_file() or tree("out")


def test_a_full_disk_leaves_a_deployment_as_it_was_and_the_next_run_can_be_written(command):
    line = f"deploy init {SITES} --out out".split()
    command(*line)
    before = tree("out")
    with room_for(20_000):
        assert command(*line, "--next").status == 1
    assert tree("out") == before
    assert command(*line, "--next").status == 0
    assert tree("out").keys() == before.keys()
    assert tree("out/site-0/app") == tree("out/server/app")
    assert tree("out")["site-0/site.toml"] != before["site-0/site.toml"]

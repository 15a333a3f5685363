"""No failure loses a stored record, or makes a partial one look whole."""

import errno
import gzip
import io
import itertools
import os
import sys
import threading
import warnings

import fsspec
import pytest
import zoo

import varpath as vp
from varpath._json import storage

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX files")
OLD = [{"step": step} for step in range(100)]
OLD_BYTES = "".join(f"{vp.to_json(record)}\n" for record in OLD).encode()


class Faults:
    """Counts calls, and makes one of them fail, or every one from there on."""

    def __init__(self, at, error, lasting):
        self.at, self.error, self.lasting, self.count = at, error, lasting, 0

    def tick(self):
        self.count += 1
        if self.count == self.at or (self.lasting and self.count > self.at):
            raise self.error()

    def wrap(self, function):
        return lambda *args, **options: self.tick() or function(*args, **options)


class FailingFile:
    """A file whose every call may fail. A write that fails has written half."""

    def __init__(self, stream, faults):
        self.stream, self.faults = stream, faults

    def __getattr__(self, name):
        return self.faults.wrap(getattr(self.stream, name))

    def write(self, data):
        half = self.stream.write(data[:3])
        self.faults.tick()
        return half + self.stream.write(data[3:])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stream.close()


def each_failure(error, lasting):
    """Yield faults for the first call, the second, and so on, until a run meets none."""
    for at in itertools.count(1):
        faults = Faults(at, error, lasting)
        yield faults
        if faults.count < at:
            assert at > 2
            return


def read_log(file):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*cut short", vp.VarpathWarning)
        return vp.read_jsonl(file)


def succeeds(call):
    try:
        call()
    except OSError:
        return False
    return True


@pytest.mark.filterwarnings("ignore:.*removed a last record")  # If taking it back failed too.
@pytest.mark.parametrize("lasting", [False, True])
@pytest.mark.parametrize("record", [{"step": 100}, 1.2345e-7])
def test_a_failure_at_each_local_call(tmp_path, record, lasting):
    import fcntl

    real_open = open
    log, document = tmp_path / "log.jsonl", tmp_path / "doc.json"
    for write, file in ((vp.append_jsonl, log), (vp.write_json, document)):
        for faults in each_failure(lambda: OSError(errno.EIO, "injected"), lasting):
            log.write_bytes(OLD_BYTES)
            document.write_text('"old"')
            with pytest.MonkeyPatch.context() as patch:
                opener = faults.wrap(
                    lambda *a, faults=faults, **k: FailingFile(real_open(*a, **k), faults)
                )
                patch.setattr(storage, "open", opener, raising=False)
                for name in ("stat", "chmod", "fsync", "replace", "remove"):
                    patch.setattr(os, name, faults.wrap(getattr(os, name)))
                patch.setattr(fcntl, "flock", faults.wrap(fcntl.flock))
                done = succeeds(lambda write=write, file=file: write(file, record))
            assert vp.read_json(document) == (record if done and file == document else "old")
            added = [record] * (done and file == log)
            assert read_log(log) == OLD + added
            vp.append_jsonl(log, "next")
            assert read_log(log) == [*OLD, *added, "next"]


class Flaky(fsspec.AbstractFileSystem):
    """A driver that truncates a file before it writes, and overwrites when asked to append."""

    protocol, cachable = "flaky", False
    files, faults = None, None

    def info(self, path, **_):
        self.faults.tick()
        if path not in self.files:
            raise FileNotFoundError(path)
        return {"name": path, "size": len(self.files[path]), "type": "file"}

    def _open(self, path, mode="rb", **_):
        self.faults.tick()
        if mode == "rb":
            size = self.info(path)["size"]
            return type("Reader", (io.BytesIO,), {"size": size})(self.files[path])
        self.files[path] = b""

        def write(data):
            self.files[path] += data
            return len(data)

        writer = type("Writer", (), {"write": staticmethod(write), "close": lambda _: None})
        return FailingFile(writer(), self.faults)


@pytest.fixture
def flaky(monkeypatch, tmp_path):
    fsspec.register_implementation("flaky", Flaky, clobber=True)
    monkeypatch.setattr(Flaky, "files", {})
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return Flaky


@pytest.mark.parametrize("write", [vp.append_jsonl, vp.write_json])
def test_a_timeout_at_each_call_of_a_driver(flaky, write):
    for faults in each_failure(TimeoutError, lasting=False):
        flaky.files["log"], flaky.faults = OLD_BYTES, faults
        done = succeeds(lambda: write("flaky://log", 1.2345e-7))
        flaky.faults = Faults(0, None, False)
        kept = [] if done and write is vp.write_json else OLD
        assert read_log("flaky://log") == kept + [1.2345e-7] * done


@pytest.mark.parametrize("write", [vp.append_jsonl, vp.write_json])
def test_a_driver_whose_error_does_not_say_that_a_file_is_missing_writes_nothing(
    flaky, monkeypatch, write
):
    def unclear(*_, **__):
        raise OSError("NtStatus 0xc0000034")

    flaky.files["log"], flaky.faults = OLD_BYTES, Faults(0, None, False)
    monkeypatch.setattr(flaky, "cat_file", unclear)
    with pytest.raises(OSError, match="NtStatus"):
        write("flaky://log", 1)
    assert flaky.files == {"log": OLD_BYTES}


def test_what_cannot_be_put_back_is_kept_on_this_machine(flaky, tmp_path):
    for faults in each_failure(TimeoutError, lasting=True):
        flaky.files["log"], flaky.faults = OLD_BYTES, faults
        try:
            vp.append_jsonl("flaky://log", 1)
        except TimeoutError as error:
            notes = getattr(error, "__notes__", [])
        else:
            notes = []
        if not flaky.files["log"].startswith(OLD_BYTES):
            (copy,) = (file for file in tmp_path.iterdir() if str(file) in notes[0])
            assert copy.read_bytes() == OLD_BYTES


def test_a_file_system_that_refuses_locks_and_modes(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOTSUP, "not supported")

    for name in ("fcntl.flock", "os.chmod", "os.fsync"):
        monkeypatch.setattr(name, refuse)
    for value in (1, 2):
        vp.write_json(tmp_path / "a", value)
        vp.append_jsonl(tmp_path / "b", value)
    assert (vp.read_json(tmp_path / "a"), vp.read_jsonl(tmp_path / "b")) == (2, [1, 2])


def test_redirected_output_and_pipes_are_written_to(tmp_path):
    code = (
        "import varpath as vp; print('before'); vp.write_json('/dev/stdout', [1]); "
        "vp.append_jsonl('/dev/fd/1', [2]); print('after')"
    )
    expected = "before\n[1]\n[2]\nafter\n"
    assert zoo.python("-c", code) == expected
    redirect = "import os; os.dup2(os.open('job.out', os.O_WRONLY | os.O_CREAT), 1); "
    zoo.python("-c", redirect + code, cwd=tmp_path)
    assert (tmp_path / "job.out").read_text() == expected
    os.mkfifo(tmp_path / "pipe")
    writer = threading.Thread(target=vp.append_jsonl, args=(tmp_path / "pipe", [3]))
    writer.start()
    assert vp.read_jsonl(tmp_path / "pipe") == [[3]]
    writer.join()


def test_a_copy_of_the_descriptor_as_a_fork_makes_does_not_keep_the_lock(tmp_path, monkeypatch):
    import fcntl

    copies, flock = [], fcntl.flock
    monkeypatch.setattr(
        fcntl, "flock", lambda f, how: copies.append(os.dup(f.fileno())) or flock(f, how)
    )
    vp.append_jsonl(tmp_path / "log", 1)
    with open(tmp_path / "log") as stream:
        flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
    assert copies
    for copy in copies:
        os.close(copy)


def test_reading_while_large_records_are_appended_gives_no_warning(tmp_path):
    log, record = tmp_path / "log", "x" * 3_000_000
    log.touch()
    writer = threading.Thread(target=lambda: [vp.append_jsonl(log, record) for _ in range(25)])
    writer.start()
    while writer.is_alive():
        assert all(each == record for each in vp.read_jsonl(log))
    assert len(vp.read_jsonl(log)) == 25


@pytest.mark.parametrize("torn", [b"1", b"1.2", b"1.2345e-7"])
def test_a_number_with_no_line_end_is_never_read_as_whole(tmp_path, torn):
    (tmp_path / "log").write_bytes(b"5\n" + torn)
    for expected in ([5], [5, 6]):
        with pytest.warns(vp.VarpathWarning, match="line 2: skipped"):
            assert vp.read_jsonl(tmp_path / "log") == expected
        vp.append_jsonl(tmp_path / "log", 6)


@pytest.mark.parametrize(
    "data",
    [
        gzip.compress(b"[1]\n"),
        b"BZh9",
        "[1]\n".encode("utf-16"),
        b"step,loss\n",
        b'{\n  "a": 1\n}\n',
        b'{"a": "' + b"x" * 5000 + b'",\n  "b": 2\n}\n',
        b'{"a": [' + b"1, " * 20_000 + b'1],\n"b": 2}',
        b'["a",\n  2\n]\n',
    ],
    ids=range(8),
)
def test_appending_to_what_is_no_log_changes_nothing(tmp_path, data):
    for url in (f"file://{tmp_path}/log.gz", f"memory://{tmp_path}/log.gz"):
        system, path = fsspec.core.url_to_fs(url)
        system.pipe_file(path, data)
        with pytest.raises(vp.FormatError, match="cannot append to .*log.gz"):
            vp.append_jsonl(url, [2])
        assert system.cat_file(path) == data


@pytest.mark.parametrize("write", [vp.write_json, vp.append_jsonl])
def test_a_folders_name_makes_no_file(tmp_path, write):
    with pytest.raises(vp.VarpathError, match="names a folder"):
        write(f"{tmp_path}/results/", 1)
    assert not os.listdir(tmp_path)


def test_chained_urls_and_auto_mkdir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url, options = (
        f"simplecache::memory:/{tmp_path}/a.json",
        {"simplecache": {"cache_storage": "c"}},
    )
    for value in (1, 2):
        vp.write_json(url, value, storage_options=options)
        vp.append_jsonl(f"{url}l", value, storage_options=options)
        assert vp.read_json(url, storage_options=options) == value
        assert vp.read_jsonl(f"{url}l", storage_options=options)[-1] == value
    assert vp.read_jsonl(f"memory:/{tmp_path}/a.jsonl") == [1, 2]
    assert os.listdir() == ["c"]
    vp.write_json(f"file://{tmp_path}/new/a.json", 3, storage_options={"auto_mkdir": True})
    assert vp.read_json("new/a.json") == 3


@pytest.mark.parametrize("scheme", ["file", "memory"])
def test_zeros_after_a_whole_record_do_not_cost_the_record(tmp_path, scheme):
    url = f"{scheme}://{tmp_path}/log"
    system, path = fsspec.core.url_to_fs(url)
    system.pipe_file(path, b'{"a":1}\n{"b":2}\0\0')
    with pytest.warns(vp.VarpathWarning, match="cut short"):
        assert vp.read_jsonl(url) == [{"a": 1}, {"b": 2}]
    with warnings.catch_warnings(action="ignore"):
        vp.append_jsonl(url, 3)
        assert vp.read_jsonl(url) == [{"a": 1}, {"b": 2}, 3]
    assert scheme == "memory" or system.cat_file(path) == b'{"a":1}\n{"b":2}\n3\n'

"""URLs, on fsspec's memory file system and on an S3 server that the test starts on loopback."""

import concurrent.futures
import itertools
import os
import sys
import threading

import fsspec
import numpy as np
import pytest
import zoo
from moto.server import ThreadedMotoServer

import varpath as vp
from varpath import var_util

TREE = {"loss": np.float32(0.5), "hits": np.arange(3)}


@pytest.fixture(scope="module")
def s3():
    server = ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }.items():
            patch.setenv(name, value)
        options = {"endpoint_url": endpoint, "key": "dummy", "secret": "dummy"}
        patch.setitem(fsspec.config.conf, "s3", options)  # For calls that take no options.
        fsspec.filesystem("s3", **options).mkdir("bucket")
        yield options
    server.stop()


@pytest.fixture(params=["memory", "s3"])
def place(request):
    options = request.getfixturevalue("s3") if request.param == "s3" else {}
    return f"{request.param}://bucket/{request.node.originalname}.json", options


def test_a_document_round_trips(place):
    url, options = place
    with pytest.raises(FileNotFoundError):
        vp.read_json(url, storage_options=options)
    for tree in ([1] * 100, TREE):
        vp.write_json(url, tree, storage_options=options)
        zoo.assert_same(vp.read_json(url, tree, storage_options=options), tree)
    with pytest.raises(vp.FormatError, match="max_bytes"):
        vp.read_json(url, max_bytes=5, storage_options=options)


def test_a_log_grows_and_recovers_from_a_torn_line(place):
    url, options = place
    vp.append_jsonl(url, [1], storage_options=options)
    system = fsspec.core.url_to_fs(url, **options)[0]
    system.pipe_file(url, system.cat_file(url) + b"[2")
    vp.append_jsonl(url, [3], storage_options=options)
    with pytest.warns(UserWarning, match="line 2"):
        assert vp.read_jsonl(url, storage_options=options) == [[1], [3]]


def test_var_util_takes_urls(place):
    var_util.write_pytree_json_file(place[0], {"pair": (1, 2)})
    assert var_util.read_pytree_json_file(place[0], {"pair": (0, 0)}) == {"pair": (1, 2)}


def test_what_fsspec_cannot_open_names_the_extra(monkeypatch):
    with pytest.raises(vp.VarpathError, match="a scheme that fsspec knows"):
        vp.read_json("unheard-of://x")
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(vp.VarpathError, match="extra `cloud`"):
        vp.read_json("memory://x")


def test_a_read_sees_the_old_document_or_the_new_while_another_client_writes(s3):
    url, documents = "s3://bucket/busy.json", ([0] * 10, [1] * 2000)
    vp.write_json(url, documents[0], storage_options=s3)
    stop = threading.Event()

    def keep_writing():
        for document in itertools.cycle(documents):
            vp.write_json(url, document, storage_options=s3 | {"skip_instance_cache": True})
            if stop.is_set():
                return

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        writer = pool.submit(keep_writing)
        try:
            assert all(vp.read_json(url, storage_options=s3) in documents for _ in range(60))
        finally:
            stop.set()
        writer.result()

"""The real gcsfs, against a stand-in on loopback. It has TLS, since only then does gcsfs turn to gRPC."""

import os
import shutil
import ssl
import subprocess
import sys
from importlib.util import find_spec

import pytest

import torch_tfrecord as tfr
from tests.storage.clouds import Gcs, running

pytestmark = pytest.mark.slow

PROGRAM = """
import sys, fsspec, torch_tfrecord as tfr

own = {"token": "anon", "endpoint_url": sys.argv[1], "project": "none"}
for url, options in [("gs://b/d/t-*", own), ("simplecache::gcs://b/d", {"gcs": own})]:
    dataset = tfr.TFRecordDataset(url, storage_options=options, with_keys=True)
    for workers in 0, 2, 2:
        forked = {"num_workers": workers, "multiprocessing_context": "fork", "timeout": 60} if workers else {}
        batches = tfr.DataLoader(dataset, 10, **forked)
        assert sorted(n for batch in batches for n in batch["id"].tolist()) == list(range(40))
    print(next(iter(dataset))["_key"])
assert fsspec.get_filesystem_class("gs") is sys.modules["gcsfs"].GCSFileSystem
"""


@pytest.mark.skipif(not (find_spec("gcsfs") and shutil.which("openssl")), reason="gcsfs or openssl is not installed")
def test_forked_workers_read_after_the_parent_has(tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    making = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*making.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    tfr.write_shards(tmp_path / "d/t", ({"id": n} for n in range(40)), num_shards=4)
    # Nothing leads gcsfs to a proxy, to credentials or to Google's metadata server.
    variables = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    variables |= {"HOME": str(tmp_path), "SSL_CERT_FILE": str(certificate), "NO_GCE_CHECK": "true", "DO_NOT_TRACK": "1"}
    with running(Gcs, tls) as server:
        server.files |= {f"d/{path.name}": path.read_bytes() for path in (tmp_path / "d").iterdir()}
        command = [sys.executable, "-c", PROGRAM, f"https://127.0.0.1:{server.server_port}"]
        result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr[-3000:]
    assert result.stdout.split()[0] == "gs://b/d/t-00000-of-00004:0"

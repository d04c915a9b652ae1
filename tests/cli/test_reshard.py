import torch_tfrecord as tfr


def test_reshard_shuffles_into_so_many_shards(run, tmp_path):
    payloads = [b"%03d" % number for number in range(100)]
    files, out = tfr.write_shards(tmp_path / "in", payloads, records_per_shard=60), tmp_path / "out" / "a"
    flags = "--num-shards", 3, "--shuffle", "--seed", 5, "--compression", "gzip"
    assert run("reshard", *files, out, *flags).out.startswith(f"{out}-*: 100 records in 3 shards")
    found = list(tfr.read_records(out.parent))
    assert found == list(tfr.read_records(tfr.reshard(files, tmp_path / "b", shuffle=True, seed=5))) != payloads
    written = run("reshard", out.parent, tmp_path / "c", "--records-per-shard", 100, "--json").json
    assert written == {"shards": [f"{tmp_path}/c-00000-of-00001"], "records": 100, "bytes": 1900}


def test_a_forgotten_prefix_costs_no_shard(run, tmp_path):
    files = tfr.write_shards(tmp_path / "in", [b"a", b"b"], records_per_shard=1)
    assert "among the input" in run("reshard", *files, tmp_path / "in").error
    assert "is a file" in run("reshard", *files).error
    assert list(tfr.read_records(tmp_path)) == [b"a", b"b"]

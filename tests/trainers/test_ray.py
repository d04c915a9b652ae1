import contextlib
import os
import runpy
import tempfile
from unittest import mock

import torch_tfrecord as tfr
from tests.test_docs import script
from tests.trainers import harness
from tests.writing.test_parts import assert_four_parts

pytestmark = harness.needs("ray")

# Left to itself, Ray finds its address by routing to a public one, reports usage, and asks cloud metadata servers.
STAY_LOCAL = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on every system, this makes 127.0.0.1 the node's address
    "RAY_USAGE_STATS_ENABLED": "0",
    # With these set, it never asks a metadata server about TPUs.
    "TPU_ACCELERATOR_TYPE": "none",
    "TPU_NAME": "none",
    "TPU_TOPOLOGY": "none",
    "TPU_WORKER_ID": "0",
}
# Without this file in the home folder it asks which cloud it is in, even with usage reports and the dashboard off.
CLUSTER_FILE = "ray_bootstrap_config.yaml", "provider: {type: local}\n"


@contextlib.contextmanager
def local_cluster():
    import ray

    # Sockets go under this folder, and pytest's own paths are too long for them.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short:
        ray.init(
            "local",
            num_cpus=2,
            num_gpus=0,
            resources={"TPU": 0},
            object_store_memory=100 * 2**20,
            include_dashboard=False,
            _node_ip_address="127.0.0.1",
            _temp_dir=short,
        )
        try:
            yield
        finally:
            ray.shutdown()


def run_locally(folder, function):
    (folder / CLUSTER_FILE[0]).write_text(CLUSTER_FILE[1])
    patience = {"RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "300", "RAY_worker_register_timeout_seconds": "300"}
    harness.run(folder, harness.calling(function), fresh=True, HOME=str(folder), **STAY_LOCAL, **patience)


def check_the_state_under_a_prepared_loader(files):
    import ray.train.torch

    loader, resumed = (tfr.DataLoader(tfr.TFRecordDataset(files, min_after_dequeue=9), 20) for _ in range(2))
    prepared = ray.train.torch.prepare_data_loader(loader)
    states, batches = zip(*((loader.state_dict(), harness.numbers_in(batch["x"])) for batch in prepared), strict=True)
    for step, state in enumerate(states[:-1], 1):
        resumed.load_state_dict(state)
        assert tuple(harness.numbers_in(batch["x"]) for batch in resumed) == batches[step:]
    assert [state["epoch"] for state in states] == [0, 0, 1]


def run_recipe():
    import ray.train.torch

    class SpiedTrainer(ray.train.torch.TorchTrainer):
        def __init__(self, train, **options):
            def spied():
                with harness.spy(log):
                    train()
                check_the_state_under_a_prepared_loader(files)

            super().__init__(spied, **options)

    log, files = os.path.abspath("seen"), os.path.abspath("data/val-*")
    with local_cluster(), mock.patch("ray.train.torch.TorchTrainer", SpiedTrainer):
        runpy.run_path("ray_train.py", run_name="__main__")


def test_the_recipe_splits_a_dataset_that_was_made_on_the_driver(tmp_path):
    harness.set_up(tmp_path, "ray_train.py")
    run_locally(tmp_path, run_recipe)
    harness.assert_whole_epochs(harness.seen(tmp_path / "seen"), 2)


def write_parts():
    with local_cluster():
        runpy.run_path("ray_write_parts.py", run_name="__main__")


def test_parts_from_tasks_read_back_as_one_dataset(tmp_path):
    for recipe in "write_parts.py", "ray_write_parts.py":
        (tmp_path / recipe).write_text(script(recipe))
    run_locally(tmp_path, write_parts)
    assert_four_parts(tmp_path)

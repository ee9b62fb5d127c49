import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    shared = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [sys.executable, "-m", "tests.compat.worker", str(folder)]
    with ExitStack() as stack:
        workers = []
        for rank in "01":
            environment = shared | {"RANK": rank, "LOCAL_RANK": rank}
            workers.append(stack.enter_context(subprocess.Popen(command, env=environment)))
            stack.callback(workers[-1].kill)
        assert [worker.wait(timeout=300) for worker in workers] == [0, 0]
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in "01"]


def test_the_metric_weighs_the_tokens_of_both_processes(seen):
    pytest.importorskip("torchmetrics")
    assert [each["metric"] for each in seen] == pytest.approx([(2 * 32**3) ** (1 / 4)] * 2)


def test_both_processes_log_the_whole_texts_figure(seen):
    for each in seen:
        assert [step for step, _ in each["figures"]] == [0, 2, 4, 5]
        assert each["figures"][-1][1] == pytest.approx(each["expected"], rel=1e-4)


def test_data_parallel_losses_are_the_same_as_without_the_callback(seen):
    for each in seen:
        plain, watched = each["losses"]
        assert (each["wrapper"], len(plain)) == ("DistributedDataParallel", 5)
        assert watched == plain

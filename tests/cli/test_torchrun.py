"""The command under the real torchrun."""

import json
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests import processes, tiny
from tests.storage.corpus import TEXTS, assert_whole


@pytest.fixture
def score(tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps(TEXTS))
    return ["-m", "ppl", "score", tiny.save(tmp_path / "model"), str(tmp_path / "rows.json")]


def torchrun(nodes, each, command, environment=None):
    """Each node's exit status, standard output and standard error."""
    shape = [f"--nnodes={nodes}", f"--nproc-per-node={each}"]
    place = ["--master-addr=127.0.0.1", f"--master-port={processes.free_port()}"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        started = []
        for node in range(nodes):
            line = [
                sys.executable,
                "-m",
                "torch.distributed.run",
                *shape,
                *place,
                f"--node-rank={node}",
                *command,
            ]
            started.append(
                stack.enter_context(
                    subprocess.Popen(line, env=environment or processes.environment(), **pipes)
                )
            )
            stack.callback(started[-1].terminate)
        outputs = [process.communicate(timeout=processes.PATIENCE) for process in started]
    return [(process.returncode, *output) for process, output in zip(started, outputs, strict=True)]


def test_two_nodes_share_a_run_and_one_process_prints(tmp_path, score):
    first, second = torchrun(2, 1, [*score, "--json", "--out", str(tmp_path / "run")])
    assert (first[0], second[0], second[1]) == (0, 0, ""), first[2] + second[2]
    assert_whole(tmp_path / "run", json.loads(first[1]))


def test_an_error_that_all_processes_meet_is_said_once(score):
    ((status, output, errors),) = torchrun(1, 2, [*score, "--window", "1"])
    assert (status != 0, output, errors.count("Error: --window must be")) == (True, "", 1)


@pytest.mark.gpu
def test_gpus_share_a_run(tmp_path, score):
    environment = processes.environment()
    del environment["CUDA_VISIBLE_DEVICES"]
    flags = ["--json", "--distributed", "--out", str(tmp_path / "run")]
    ((status, output, errors),) = torchrun(1, "gpu", [*score, *flags], environment)
    assert status == 0, errors
    assert json.loads(output)["backend"] == "triton"
    assert_whole(tmp_path / "run", json.loads(output))

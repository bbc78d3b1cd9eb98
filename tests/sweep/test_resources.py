"""What a batch script asks for. `test_slurm.py` shows that a real Slurm takes it."""

import pytest

from factual_dpo.bundled import bundled
from factual_dpo.sweep import cluster, queue
from factual_dpo.sweep.plan import read_sweep
from tests.sweep import rig

SITE = """\
gpu* 16 100000 gpu:v100:4(S:0-1)
gpu* 96 1000000 gpu:a100:8(S:0-1)
small 8 40000 gpu:2
uncounted 8 1 gpu:2
"""


@pytest.mark.parametrize(
    ("slurm", "nodes", "expected"),
    [
        ({}, "", {"cpus-per-task=8", "mem=65536M"}),
        ({"gpus": 4}, SITE, {"cpus-per-task=32", "mem=262144M"}),
        ({"gpus": "v100:2"}, SITE, {"cpus-per-task=8", "mem=45000M"}),
        ({"partition": "small"}, SITE, {"cpus-per-task=4", "mem=18000M"}),
        ({"partition": "uncounted"}, SITE, {"cpus-per-task=4"}),
        ({"gpus": 0}, "", {"cpus-per-task=4", "mem=16384M"}),
        ({"options": ["--mem-per-cpu=2G", "--cpus-per-gpu=3"]}, "", {"cpus-per-gpu=3", "mem-per-cpu=2G"}),
        ({"options": ["--qos=high", "--mem=9G"]}, "", {"cpus-per-task=8", "mem=9G"}),
    ],
)
def test_a_run_asks_for_cpus_and_memory_by_gpu(tmp_path, monkeypatch, slurm, nodes, expected):
    monkeypatch.setattr(queue, "call", lambda *_, **__: nodes)
    sweep = read_sweep(rig.write_sweep(tmp_path, slurm=slurm))
    script = cluster.batch_scripts(sweep, cluster.run_resources(sweep, use_cpu=False), [], rig.plan(sweep))["train"]
    asked = [line for line in script.splitlines() if line.startswith(("#SBATCH --cpus", "#SBATCH --mem"))]
    assert {line.removeprefix("#SBATCH --") for line in asked} == expected


def test_the_shipped_script_asks_for_both_by_gpu():
    script = bundled("launch/slurm/multi_node.sbatch").read_text()
    assert "\n#SBATCH --cpus-per-gpu=" in script and "\n#SBATCH --mem-per-gpu=" in script

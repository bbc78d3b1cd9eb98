"""On a real Slurm. The scheduling is tested with the stand-in, and the whole with real training."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import yaml

from factual_dpo.bundled import bundled
from factual_dpo.errors import UserError
from factual_dpo.sweep import cluster
from factual_dpo.sweep.plan import read_sweep
from factual_dpo.sweep.planned_runs import needing_reference
from factual_dpo.sweep.queue import queued_jobs, queued_runs
from factual_dpo.sweep.run import run_sweep
from factual_dpo.sweep.slurm import Submission, submit_array
from factual_dpo.sweep.status import sweep_status
from tests.sweep import rig
from tests.sweep.mock_servers import mock_hub
from tests.sweep.private_slurm import private_slurm, slurm
from tests.sweep.test_repeats import GRID, assert_grid_is_reported, write_unflipped

pytestmark = pytest.mark.slurm


@pytest.fixture(scope="module", autouse=True)
def confined():
    with private_slurm() as has_own_network:
        yield has_own_network


def submit(sweep):
    with pytest.MonkeyPatch.context() as patch:
        rig.use_stand_in(patch.setattr)
        planned = rig.plan(sweep)
        queued = queued_jobs(sweep.folder.jobs_folder)
        names = queued_runs(queued)
        todo = [entry for entry in planned if not entry.folder.finished and entry.run.name not in names]
        references = needing_reference(todo, planned, queued=names)
        return cluster.submit_sweep(sweep, cluster.run_resources(sweep, use_cpu=True), references, todo, queued)


def wait_until_idle(sweep, seconds=60):
    rig.wait_for(lambda: not queued_jobs(sweep.folder.jobs_folder), seconds, pause=0.5)


def states(sweep):
    return [run.state for run in sweep_status(sweep.folder.path)]


def started(sweep):
    return sorted(row["name"].split("/")[1] for row in rig.events(sweep.folder.path, "start"))


@pytest.fixture(scope="module", autouse=True)
def unwarned(confined, tmp_path_factory):
    """A task that meets its time limit with no warning. Its minute passes while the other tests run."""
    settings = {"time": "1", "options": ["--signal=B:URG@1"]}
    sweep = read_sweep(rig.write_sweep(tmp_path_factory.mktemp("unwarned"), lambdas=[0], slurm=settings))
    rig.script(sweep, "dpo", "hold")
    submit(sweep)

    def release():
        rig.wait_for(lambda: started(sweep).count("dpo") >= 2, seconds=150, pause=1)
        rig.script(sweep, "dpo", "")

    threading.Thread(target=release, daemon=True).start()
    return sweep


def test_cancelled_stays_cancelled_nothing_is_queued_twice_and_a_report_follows_failure(tmp_path):
    hostile = tmp_path / 'it\'s 100%j "my" $(touch pwned) #sweep'
    comment = "--comment=a \"b\" #c 'd' \\e"
    settings = {"gpus": 1, "options": [comment], "setup": ['[ "$SLURM_ARRAY_TASK_ID" != 3 ] || no-such-module load']}
    file = rig.write_sweep(tmp_path, output_dir=str(hostile), lambdas=[20, 40], slurm=settings)
    sweep = read_sweep(file)
    rig.script(sweep, "dpo", "hold")
    rig.script(sweep, "lambda-20", "crash")
    first = submit(sweep)
    assert list(first) == ["prepare", "train", "eval", "report"]
    assert states(sweep) == ["queued"] * 4
    assert submit(sweep) == {}
    assert slurm("squeue", "--noheader", f"--jobs={first['eval']}", "--format=%c %m") == "2 3600M"  # half a node
    assert slurm("squeue", "--noheader", f"--jobs={first['eval']}", "--format=%k") == comment.partition("=")[2]
    rig.wait_for(lambda: states(sweep) == ["running", "finished", "failed", "failed"], pause=0.5)
    causes = [run.cause for run in sweep_status(hostile)]
    assert "a library broke" in causes[2]
    assert "no-such-module: command not found" in causes[3]

    # Retrying while one task still runs queues the failed ones only, and moves the one report behind them.
    rig.script(sweep, "lambda-20", "")
    rig.wait_for(lambda: len(queued_runs(queued_jobs(sweep.folder.jobs_folder))) == 1, pause=0.5)
    assert list(submit(sweep)) == ["train", "eval", "report"]
    rig.wait_for(lambda: states(sweep) == ["running", "finished", "finished", "finished"], pause=0.5)
    assert not rig.events(hostile, "eval")

    slurm("scancel", f"{first['train']}_0")
    wait_until_idle(sweep)
    assert states(sweep) == ["stopped", "finished", "finished", "finished"]
    assert "JobState=CANCELLED" in slurm("scontrol", "show", "job", f"{first['train']}_0")
    assert started(sweep) == ["dpo", "lambda-0", "lambda-20", "lambda-20", "lambda-40"]
    order = [row["event"] for row in rig.events(hostile) if row["event"] not in ("start", "end")]
    assert order == ["reference", "eval", "report"]
    assert {(row["offline"], row["gpus"] in ("0", "1")) for row in rig.events(hostile, "start")} == {("1", True)}
    assert not list(tmp_path.rglob("pwned"))


def test_the_last_task_of_an_array_requeues_itself_alone(tmp_path):
    sweep = read_sweep(rig.write_sweep(tmp_path, lambdas=[0]))
    for arm in ("dpo", "lambda-0"):
        rig.script(sweep, arm, "hold")
    array = submit(sweep)["train"]
    rig.wait_for(lambda: len(started(sweep)) == 2, pause=0.5)
    slurm("scancel", "--batch", "--signal=TERM", f"{array}_1")
    rig.wait_for(lambda: len(started(sweep)) == 3, pause=0.5)
    assert started(sweep) == ["dpo", "lambda-0", "lambda-0"]
    assert rig.events(sweep.folder.path, "start")[-1]["step"] > 0
    for arm in ("dpo", "lambda-0"):
        rig.script(sweep, arm, "")
    wait_until_idle(sweep)
    assert states(sweep) == ["finished", "finished"]
    assert len(rig.events(sweep.folder.path, "report")) == 1


def test_a_submission_that_slurm_refuses_leaves_nothing_queued(tmp_path):
    sweep = read_sweep(rig.write_sweep(tmp_path, slurm={"partition": "nowhere"}))
    with pytest.raises(UserError, match="invalid partition"):
        submit(sweep)
    assert not queued_jobs(sweep.folder.jobs_folder)


def test_an_array_of_shards_is_followed_by_its_merge_and_is_not_queued_twice(tmp_path):
    (tmp_path / "cluster.yaml").write_text("slurm:\n  gpus: 0\n  array_limit: 2\n")
    score, merge = ([sys.executable, rig.STAND_IN, stage, str(tmp_path)] for stage in ("score", "merge"))
    for _ in range(2):
        submit_array(score, count=3, settings_file=tmp_path / "cluster.yaml", folder=tmp_path, then=merge)
    rig.wait_for(lambda: not queued_jobs(tmp_path / "jobs"), pause=0.5)
    calls = [f"{row['event']} {row['name']}" for row in rig.events(tmp_path)]
    assert [*sorted(calls[:3]), *calls[3:]] == [*(f"score --shard {task}/3" for task in range(3)), "merge "]


# On a task's first attempt every step takes 5 s, so that it meets the limit on any machine.
SLOW_STEPS = """
import sys, time
if "factual_dpo.train" in sys.orig_argv:
    from torch.optim.optimizer import register_optimizer_step_post_hook
    register_optimizer_step_post_hook(lambda *_: time.sleep(5))
"""


def test_a_real_sweep_finishes_offline_across_a_real_time_limit(tmp_path, tiny_model):
    (tmp_path / "slow").mkdir()
    (tmp_path / "slow/sitecustomize.py").write_text(SLOW_STEPS)
    slow_down = f'[ "$SLURM_ARRAY_TASK_ID/${{SLURM_RESTART_COUNT:-0}}" != 1/0 ] || export PYTHONPATH={tmp_path}/slow'
    recipe = rig.tiny_recipe("lab/tiny", tmp_path) | {"max_steps": 30, "report_to": "wandb"}
    settings = {"time": "2:00", "setup": [slow_down], "options": ["--signal=B:USR1@40"]}
    file = rig.write_sweep(tmp_path, recipe, lambdas=[0], output_dir=str(tmp_path / "my sweep"), slurm=settings)
    sweep = read_sweep(file)

    def command(hub):
        environment = os.environ | {"HF_HOME": str(tmp_path / "hub"), "HF_ENDPOINT": hub.url, "NO_PROXY": "127.0.0.1"}
        line = [sys.executable, "-m", "factual_dpo", "sweep", str(file), "--slurm"]
        return subprocess.run(line, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout

    with mock_hub(tiny_model("qwen3")) as hub:
        assert "Submitted prepare" in command(hub)
        hub.shutdown()  # from here on, a job that asked the Hub would wait for ever
        assert "Nothing was submitted" in command(hub)
        wait_until_idle(sweep, seconds=400)

    assert [(run.state, run.evaluated) for run in sweep_status(sweep.folder.path)] == [("finished", True)] * 2
    cut_off = rig.folder_of(sweep, "lambda-0")
    log = cut_off.log_file.read_text()
    assert log.index("requeueing") < log.index("Resuming from")
    assert [row["step"] for row in cut_off.metrics()] == list(range(1, 31))
    assert cut_off.summary()["reference"]["computed"] == 0
    assert len({log.name for log in cut_off.path.glob("wandb/offline-run-*/*.wandb")}) == 1
    assert (sweep.folder.report_folder / "index.html").exists()


@pytest.mark.parametrize("script", ["the sweep's", "the shipped one"])
def test_one_run_spans_two_nodes(confined, tmp_path, tiny_model, script, monkeypatch):
    if not confined:
        pytest.skip("the ranks' rendezvous listens on every address, so it needs a network namespace")
    recipe = rig.tiny_recipe(tiny_model("qwen3"), tmp_path)
    sweep = read_sweep(rig.write_sweep(tmp_path, recipe, slurm={"nodes": 2, "gpus": 0}))
    entry = rig.plan(sweep)[-1]
    if script == "the sweep's":
        entry.recipe_file.write_text(yaml.safe_dump(recipe | sweep.overrides_for(entry.run)))
        text = cluster.batch_scripts(sweep, cluster.run_resources(sweep, use_cpu=True), [], [entry])["train"]
        entry.folder.path.mkdir(parents=True)
        job = Submission(sweep.folder.jobs_folder).add("train", text)
    else:
        monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        options = ["--parsable", "--gpus-per-node=1", f"--chdir={bundled('')}", f"--output={tmp_path}/job.log"]
        options += ["--cpus-per-gpu=2", "--mem-per-gpu=3G"]  # these nodes are smaller than a site's
        arguments = [tmp_path / "recipe.yaml", entry.folder.path, "--factuality_lambda", "20"]
        job = slurm("sbatch", *options, bundled("launch/slurm/multi_node.sbatch"), *arguments)
    asked = slurm("scontrol", "show", "job", job)
    assert ("MinMemoryNode=1800M" if script == "the sweep's" else "MemPerTres=gres:gpu:3072") in asked
    rig.wait_for(lambda: not slurm("squeue", "--noheader", f"--jobs={job}"), seconds=200, pause=1)
    summary = entry.folder.summary()
    assert (summary["world_size"], summary["wrapper"]) == (2, "DistributedDataParallel")
    assert summary["factuality_lambda"] == 20


def test_a_time_limit_without_a_warning_also_requeues(unwarned):
    wait_until_idle(unwarned, seconds=180)
    assert started(unwarned) == ["dpo", "dpo", "lambda-0"]
    assert states(unwarned) == ["finished", "finished"]
    assert "DUE TO TIME LIMIT" in (unwarned.folder.jobs_folder / "slurm-0001/train-0.log").read_text()
    assert len(rig.events(unwarned.folder.path, "report")) == 1


def test_a_real_grid_is_cancelled_resumes_and_reports(write, tmp_path):
    write_unflipped(tmp_path)
    # All eight tasks start at once, and would end within a second of each other. So half wait for the cancel.
    (hold := tmp_path / "hold").touch()
    wait = f'while [ "${{SLURM_ARRAY_TASK_ID:-0}}" -ge 4 ] && [ -e {hold} ]; do sleep 1; done'
    file = write(lambdas=[0, 20], grid=GRID, slurm={"setup": [wait]})
    sweep = read_sweep(file)
    jobs = run_sweep(file, slurm=True).job_ids
    rig.wait_for(lambda: "finished" in states(sweep), seconds=200, pause=1)
    slurm("scancel", *jobs.values())
    wait_until_idle(sweep)
    assert set(states(sweep)) != {"finished"}
    hold.unlink()
    run_sweep(file, slurm=True)
    wait_until_idle(sweep, seconds=400)
    assert_grid_is_reported(file)
    assert not run_sweep(file, slurm=True).job_ids

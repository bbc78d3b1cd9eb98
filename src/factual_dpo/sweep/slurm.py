"""Handing a chain of batch scripts to Slurm: all of them, or none."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from factual_dpo.console import notice, say
from factual_dpo.data.yaml_files import read_yaml
from factual_dpo.errors import UserError
from factual_dpo.runs.folders import JOBS_FOLDER
from factual_dpo.storage import locked, write_text
from factual_dpo.sweep.queue import call, cluster_has_gpus, queued_jobs, require_slurm, submissions
from factual_dpo.sweep.scripts import Resources, render
from factual_dpo.sweep.settings import MAX_RUNS, SlurmSettings, parse_settings


class Submission:
    def __init__(self, jobs_folder: Path) -> None:
        earlier = submissions(jobs_folder)
        number = int(earlier[-1].name.removeprefix("slurm-")) + 1 if earlier else 1
        self.folder = jobs_folder / f"slurm-{number:04d}"
        self.ids: dict[str, str] = {}  # by stage

    def add(self, stage: str, script: str, *, after: Sequence[str] = (), needs: Sequence[str] = ()) -> str:
        """It starts `after` those jobs have ended in any way. If one that it `needs` fails, it is cancelled."""
        file = self.folder / f"{stage}.sbatch"
        write_text(file, script)
        conditions = [":".join([kind, *jobs]) for kind, jobs in (("afterany", after), ("afterok", needs)) if jobs]
        dependency = [f"--dependency={','.join(conditions)}", "--kill-on-invalid-dep=yes"] if conditions else []
        # Slurm expands `%` anywhere in a log's path, the folder included.
        log = f"{self.folder}/{stage}".replace("%", "%%") + ("-%a.log" if "\n#SBATCH --array=" in script else ".log")
        try:
            reply = call("sbatch", "--parsable", f"--output={log}", *dependency, str(file))
        except UserError as error:
            raise UserError(f"{error}\nSlurm did not take {file}. Check the `slurm` section.") from None
        self.ids[stage] = reply.split()[-1].partition(";")[0]
        return self.ids[stage]


@contextmanager
def submission(jobs_folder: Path) -> Iterator[Submission]:
    chain = Submission(jobs_folder)
    try:
        yield chain
    except BaseException:
        if chain.ids:
            with suppress(UserError):
                call("scancel", *reversed(chain.ids.values()))
                notice("The jobs that were already submitted are cancelled.")
        raise
    say("Submitted " + ", ".join(f"{stage} as job {job}" for stage, job in chain.ids.items()) + ".")
    say(f"Scripts and Slurm's logs are in {chain.folder}. To cancel: scancel {' '.join(reversed(chain.ids.values()))}")


def submit_array(
    command: list[str], *, count: int, settings_file: Path, folder: Path, then: list[str] | None = None
) -> None:
    """Run `command --shard TASK/count` as an array, and `then` once every task has succeeded."""
    values = read_yaml(settings_file)
    if "slurm" not in values:
        raise UserError(f"{settings_file} has no `slurm:` section. Add one, as in a sweep file.")
    slurm = parse_settings(SlurmSettings, values["slurm"] or {}, f"{settings_file}, under `slurm`")
    if not 1 <= count <= MAX_RUNS:
        raise UserError(f"An array has between 1 and {MAX_RUNS:,} tasks, not {count:,}.")
    require_slurm()
    jobs = folder.resolve() / JOBS_FOLDER
    with locked(jobs):
        if queued := queued_jobs(jobs):
            say(f"Job {queued[0].array_id} is already queued or running for {folder}. Nothing was submitted.")
            return
        gpus = Resources(gpus=int(cluster_has_gpus()) if slurm.gpu_count is None else slurm.gpu_count)
        with submission(jobs) as chain:
            script = render("command", "shards", jobs, slurm, gpus, tasks=count, command=command, shards=count)
            array = chain.add("shards", script)
            if then:
                script = render("command", "merge", jobs, slurm, Resources(), command=then, shards=None)
                chain.add("merge", script, needs=[array])

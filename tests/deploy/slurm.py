"""A real Slurm of one node inside a network namespace."""

import contextlib

from cli.harness import background
from deploy.rig import check, hosts, program

CONFIG = """
ClusterName=test
SlurmctldHost=localhost(10.77.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
NodeName=localhost NodeAddr=10.77.0.1 CPUs=2
PartitionName=all Nodes=localhost Default=YES
"""


@contextlib.contextmanager
def cluster(tmp_path):
    """Runs a Slurm command against the test's own cluster."""
    (tmp_path / "slurm.conf").write_text(CONFIG.format(folder=tmp_path))
    # No cgroups are used, and unlike the newer plugin this one then leaves them alone.
    (tmp_path / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (tmp_path / "spool").mkdir()
    env = {"SLURM_CONF": str(tmp_path / "slurm.conf")}
    with hosts(2) as (node, other), contextlib.ExitStack() as stack:
        # Slurm resolves no name on a machine that has only a loopback.
        node.connect(other, "cable", "10.77.0.1", "10.77.0.2")
        # The machine's own name may stand for an address outside the namespace.
        renamed = ["unshare", "--uts", "sh", "-c", 'hostname localhost; exec "$@"', "-"]
        prefix = [*node.prefix, *renamed]
        for daemon in ("slurmctld", "slurmd"):
            command = [*prefix, program(daemon), "-D"]
            stack.enter_context(background(tmp_path, command, **env)).wait_for("started")
        yield lambda *command, **extra: check(*prefix, *command, cwd=tmp_path, **env, **extra)
        check(*prefix, "scancel", "--partition", "all", **env)
        for output in tmp_path.glob("slurm-*.out"):
            print(output.read_text())

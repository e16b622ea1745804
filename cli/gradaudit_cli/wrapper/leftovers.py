"""Reports that no store has taken when the job ends: they go to the spool, and the user is told."""

from collections.abc import Sequence
from pathlib import Path

from gradaudit.options import Options
from gradaudit.report.spool import Spool, deliver_command, spooled_files, spooled_goodbyes
from gradaudit_cli.delivery import Delivery, read_files, remove_file
from gradaudit_cli.render.text import counted
from gradaudit_cli.wrapper.attached import Attached
from gradaudit_cli.wrapper.inbox import Inbox
from gradaudit_cli.wrapper.job import is_alive
from gradaudit_protos.v1.ingest_pb2 import Batch


def spooled_by(folder: Path, ranks: Sequence[Attached]) -> list[Path]:
    # What a live process holds back, it may yet withdraw.
    return [
        path
        for rank in ranks
        for path in spooled_files(folder, [rank.process_id], held=not is_alive(rank.pid))
    ]


def undelivered(folder: Path, ranks: Sequence[Attached], inbox: Inbox) -> list[Path]:
    """The ranks' spool files, after deleting those that an auditor has committed.

    A rank does not wait for the commit as it exits.
    """
    paths = spooled_by(folder, ranks) + spooled_goodbyes(folder, [r.process_id for r in ranks])
    for path, batch in read_files(paths, Delivery()):
        if inbox.is_committed(batch):
            remove_file(path, batch)
            paths.remove(path)
    return paths


def keep(batches: Sequence[Batch], attached: Sequence[Attached], options: Options) -> list[str]:
    """Spool the batches. Return lines that say what was kept, and what was not."""
    failed: set[str] = set()
    failure = ""
    for batch in sorted(batches, key=lambda batch: [each.revision for each in batch.findings]):
        spool = Spool(options.dir, batch.rank.process_id)
        try:
            (spool.put if batch.findings else spool.put_goodbye)(batch)
        except OSError as error:
            failed.update(finding.id for finding in batch.findings)
            failure = error.strerror or str(error)
    waiting = spooled_by(options.dir, attached)
    lines = []
    if lost := failed - {path.stem for path in waiting}:
        lines.append(
            f"{counted(len(lost), 'finding')} not kept, since {options.dir} cannot be written"
            f" ({failure}): only this output and --report have the incidents"
        )
    send = f"send with `{deliver_command(options.dir, options.auditor)}`"
    if waiting:
        lines.append(f"{counted(len(waiting), 'finding')} left in the spool; {send}")
    elif spooled_goodbyes(options.dir, [rank.process_id for rank in attached]):
        lines.append(f"the run's end is left in the spool, with no finding; {send}")
    return lines

"""Where a query looks: an auditor, a database or the embedded store."""

import shlex
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path

from gradaudit.notebook import is_a_notebooks
from gradaudit.options import Options
from gradaudit_auditor.errors import NotFoundError
from gradaudit_auditor.queries import (
    Document,
    Page,
    Queries,
    open_auditor,
    open_database,
    open_files,
)
from gradaudit_cli.client import credentials_from_env
from gradaudit_cli.errors import NoStoreError
from gradaudit_cli.notebooks import notebooks_database
from gradaudit_cli.render.text import counted, say
from gradaudit_cli.run_names import LATEST, select_runs
from gradaudit_cli.store import StoreFiles, checked_files, store_folder

ANSWER_SECONDS = 5.0


@dataclass(frozen=True, kw_only=True)
class Source:
    """At most one of `auditor` and `db` is set."""

    dir: Path
    auditor: str = ""
    db: str = field(default="", repr=False)
    # The runs among which `latest` is looked for.
    name: str = ""

    def open(self) -> Queries:
        if self.auditor:
            credentials = credentials_from_env(reading=True)
            return open_auditor(self.auditor, credentials, timeout=ANSWER_SECONDS)
        if (folder := store_folder(self.db, self.dir)) is None:
            return open_database(self.db)
        if not ((folder / "store").is_dir() or (folder / "spool").is_dir()):
            raise NoStoreError(
                f"there is no store in {folder}: run a job here first, or give --dir, --db or"
                " --auditor"
            )
        return open_files([*self._files.sound, *notebooks_database(folder)])

    @cached_property
    def _files(self) -> StoreFiles:
        folder = None if self.auditor else store_folder(self.db, self.dir)
        return checked_files(folder) if folder else StoreFiles([], {})

    @property
    def job_dir(self) -> Path:
        """Where the records of its jobs are looked for."""
        return store_folder(self.db, self.dir) or self.dir

    def afresh(self) -> "Source":
        """The same source, whose folder is looked through again."""
        return replace(self)

    @property
    def damaged(self) -> bool:
        return bool(self._files.defects)

    def gaps(self) -> list[str]:
        """What a query of the embedded store cannot see, and what to do about it."""
        if self.auditor or (folder := store_folder(self.db, self.dir)) is None:
            return []
        lines = [
            f"{path} {defect}, so its runs are left out; set it aside with"
            f" `{shlex.join(['mv', str(path.absolute()), f'{path.absolute()}.damaged'])}`"
            for path, defect in self._files.defects.items()
        ]
        if any(folder.glob("spool/*/*")):
            from gradaudit.report.spool import deliver_command

            if waiting := self._undelivered(folder):
                lines.append(
                    f"not listed: {counted(waiting, 'finding')} in the spool; once the job has"
                    f" ended, add them with `{deliver_command(folder)}`"
                )
        return lines

    def _undelivered(self, folder: Path) -> int:
        """How many findings wait. Those of a run that reports here are only passing through,
        and those of a notebook are listed."""
        from gradaudit.report.spool import SpoolError, read_spooled, spooled_files

        with open_files(self._files.sound) as queries:
            running = {run["id"] for run in queries.running()}

        def arrives(path: Path) -> bool:
            try:
                rank = read_spooled(path).rank
                return rank.run_id in running or is_a_notebooks(rank.job["script"])
            except (SpoolError, OSError) as error:
                return isinstance(error, FileNotFoundError)

        by_process = (list(own) for _, own in groupby(spooled_files(folder), lambda x: x.parent))
        return sum(len(own) for own in by_process if not arrives(own[0]))

    def incident(self, id: str) -> Document:
        """Find an incident by a prefix of its id, or the newest error or else anything."""
        try:
            return self._incident(id)
        except NotFoundError:
            say(*self.gaps())
            raise

    def _incident(self, id: str) -> Document:
        with self.open() as queries:
            if id.strip().lower() != LATEST:
                return queries.incident(id.strip())
            chosen, page = select_runs(queries, self.name), Page([], "")
            while not page.incidents and page.next_page is not None:
                page = queries.incidents(**chosen, page=page.next_page)
        if not (recent := page.incidents):
            of = f" of a run that matches {self.name!r}" if self.name else ""
            raise NotFoundError(f"there are no incidents{of}")
        of_run = (found for found in recent if found["run_id"] == recent[0]["run_id"])
        return next((found for found in of_run if found["severity"] == "error"), recent[0])

    def flags(self) -> str:
        """What to add to a suggested command so that it looks here too."""
        if self.auditor:
            return f" --auditor {shlex.quote(self.auditor)}"
        if self.db:
            # A URL may hold a password.
            return " --db URL" if "://" in self.db else f" --db {shlex.quote(self.db)}"
        if self.dir.absolute() == Options().dir.absolute():
            return ""
        return f" --dir {shlex.quote(str(self.dir))}"

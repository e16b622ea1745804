"""A finding in a few lines, for a script or notebook that has no wrapper to explain it."""

from gradaudit_protos.v1.ingest_pb2 import Finding, Rank, Site


def explanation(finding: Finding, rank: Rank) -> str:
    cause, evidence = finding.cause, finding.evidence
    who = f" on rank {rank.rank}" if rank.world_size > 1 else ""
    lines = [f"{finding.kind}{who} in step {finding.step}: {finding.summary}"]
    lines += _quoted("at", cause.site, f", in module {cause.module}" if cause.module else "")
    lines += _quoted("saved at", cause.saved_site)
    lines += [f"  {text}" for text in (evidence.why, evidence.fix, *evidence.notes) if text]
    return "\n".join("".join(filter(str.isprintable, line)) for line in lines)


def _quoted(label: str, site: Site, more: str = "") -> list[str]:
    if not site.file:
        return []
    source = site.source[site.line - site.source_start :][:1]
    return [f"  {label} {site.file}:{site.line}{more}", *(f"    {each.strip()}" for each in source)]

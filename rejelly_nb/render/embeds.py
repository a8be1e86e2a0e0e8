"""The progress of `embed`, in words."""

from rejelly_nb.core.events.tree import Span
from rejelly_nb.core.events.types import EMBED_PROGRESS, EmbedProgress
from rejelly_nb.core.values.wording import counted
from rejelly_nb.render.budget import Gauge


def progress_text(progress: EmbedProgress) -> str:
    done, total, reused = progress["done"], progress["total"], progress["reused"]
    text = counted(total, "text") if done == total else f"{done:,} of {counted(total, 'text')}"
    return f"{text}, {reused:,} reused" if reused else text


def embedding_gauge(roots: list[Span]) -> Gauge | None:
    """One gauge for all the calls of a view that are still running."""
    running = (span for root in roots for span in root.tree.embeds if span.end is None)
    reports = [report for span in running if (report := EMBED_PROGRESS.latest_in(span.events))]
    if not reports:
        return None
    done, total = sum(each["done"] for each in reports), sum(each["total"] for each in reports)
    whole = EmbedProgress(done=done, total=total, reused=sum(each["reused"] for each in reports))
    return Gauge.of("Embedding", done, total, progress_text(whole))

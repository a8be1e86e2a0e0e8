from collections.abc import Mapping
from typing import Any, Literal

from rejelly_nb.core.events.spans import check_attributes, current_span, warn
from rejelly_nb.core.runtime.context import in_run


def equip_trace_attr(
    attrs: Mapping[str, Any], target: Literal["agent", "local", "root"] = "agent"
) -> None:
    """Tag this agent's generation, the current span ("local") or the whole run ("root").

    Agent and run tags become `attr.<key>` columns of the usage that follows.

        equip_trace_attr({"customer": "acme"})
    """
    context = in_run("equip_trace_attr")
    checked = check_attributes(attrs)
    if target == "root":
        context.run.root.span.merge(checked)
    elif target == "local":
        (current_span.get() or context.run.span).merge(checked)
    elif target != "agent":
        raise ValueError(f'target must be "agent", "local" or "root", not {target!r}.')
    elif context.draft:
        context.draft.attributes = context.draft.attributes | checked
    else:
        warn('equip_trace_attr has no agent to tag here. Use target="local" or target="root".')

import importlib
import inspect
import re
from pathlib import Path

import pytest

import rejelly_nb
from rejelly_nb import errors

ROOT = Path(__file__).parent.parent
TOP_LEVEL = """
    create_agent run_with reborn prompt_agent prompt_chat tool tool_content call_tool ToolOutput
    UNSET equip_system equip_instruction equip_tool equip_tool_call_loop_middleware equip_memory
    equip_memo equip_resource equip_budget equip_scope equip_trace_attr expect_scope
    expect_resource expect_validator on_stream get_usage_stats record_tool_usage augment_agent
    augment_model augment_tool custom_span instrument last_run usage_frame span_frame cost_summary
    cost_report
    plot_costs reprice map_agent estimate compare is_cancelled cancel_run Chat embed
"""
BY_MODULE = {
    "": TOP_LEVEL,
    ".models": "ModelAdapter OpenAIModel LocalModel Price with_limit "
    "Text Reasoning ToolCallChunk Extra Usage Finish Sent StreamOptions Embeddings BatchLimits",
    ".middleware": "retry timeout require_approval",
    ".policy": "create_agent_policy execute_turn execute_tools execute_validation "
    "execute_validated_turn parse_reply",
    ".tracing": "Run Span Event EventBus get_event_bus dump_snapshot restore_snapshot diff_runs "
    "load_run",
    ".widgets": "TraceWidget BudgetWidget RowsWidget",
    ".templates": "render_prompt",
    ".integrations.mcp": "equip_mcp",
    ".integrations.langchain": "from_langchain_tool",
    ".integrations.otel": "enable_otel",
    ".testing": "MockModel calls_tool streams forbid_real_models assert_replays",
}


def test_the_top_level_has_exactly_these_names():
    assert sorted(rejelly_nb.__all__) == sorted(TOP_LEVEL.split())


@pytest.mark.parametrize("module", BY_MODULE)
def test_each_public_name_is_there_and_in_the_manual(module):
    manual = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/*.md"))
    for name in BY_MODULE[module].split():
        assert hasattr(importlib.import_module(f"rejelly_nb{module}"), name)
        assert re.search(rf"\b{name}\b", manual), name


def test_every_error_is_a_rejelly_error_and_in_the_reference():
    classes = dict(inspect.getmembers(errors, inspect.isclass))
    ours = {name for name, cls in classes.items() if cls.__module__ == errors.__name__}
    assert all(issubclass(classes[name], errors.RejellyError) for name in ours)
    listed = set(re.findall(r"`(\w+Error)`", (ROOT / "docs/errors.md").read_text("utf-8")))
    assert listed - {"TypeError"} == ours


def test_links_in_the_manual_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
                assert anchor in slugs, f"{page.name}: {path}#{anchor}"

"""How providers differ, as data."""

from dataclasses import dataclass
from typing import Literal

Api = Literal["chat", "responses", "messages"]
SchemaMode = Literal["json_schema", "json_object", "prompt"]

CUSTOM = "custom"


@dataclass(frozen=True, slots=True)
class Dialect:
    """What a server accepts. The defaults are safe with one that we know nothing about."""

    api: Api = "chat"
    limit_field: str = "max_tokens"
    schema_mode: SchemaMode = "json_schema"
    schema_with_tools: bool = False  # can a request have both a response format and tools?
    shows_schema: bool = False  # is the schema shown to the model, as well as enforced?
    refused_keywords: frozenset[str] = frozenset()
    short_call_ids: bool = False
    fallback_api: Api | None = None  # for the models that it doesn't serve on `api`
    embedding_texts: int = 2_048  # the most in one request


@dataclass(frozen=True, slots=True)
class Preset:
    """A provider. `path` completes a URL that names only a host; `catalog` is its price list."""

    url: str | None = None
    key_variable: str | None = None
    catalog: str | None = None
    dialect: Dialect = Dialect()
    url_variable: str | None = None
    path: str = ""
    self_hosted: bool = False
    other_key_variable: str | None = None  # read if `key_variable` is not set
    window_setting: str | None = None  # how the server's owner sets its context window
    price_advice: str = ""  # for a model that the price list lacks
    # (header, variable) pairs, sent only with its key.
    header_variables: tuple[tuple[str, str], ...] = ()


_OPENAI_LIMIT = "max_completion_tokens"
RANGE_KEYWORDS = frozenset(
    {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
    | {"minLength", "maxLength", "minItems", "maxItems"}
)

PRESETS = {
    "openai": Preset(
        "https://api.openai.com/v1",
        "OPENAI_API_KEY",
        "openai",
        Dialect("responses", _OPENAI_LIMIT, schema_with_tools=True, shows_schema=True),
        url_variable="OPENAI_BASE_URL",
        header_variables=(
            ("openai-organization", "OPENAI_ORG_ID"),
            ("openai-project", "OPENAI_PROJECT_ID"),
        ),
    ),
    "azure": Preset(
        None,
        "AZURE_OPENAI_API_KEY",
        "azure",
        Dialect(
            "responses",
            _OPENAI_LIMIT,
            schema_with_tools=True,
            shows_schema=True,
            fallback_api="chat",
        ),
        url_variable="AZURE_OPENAI_ENDPOINT",
        path="/openai/v1",
        price_advice="A deployment has a list price only if it is named after its model.",
    ),
    "anthropic": Preset(
        "https://api.anthropic.com/v1",
        "ANTHROPIC_API_KEY",
        "anthropic",
        Dialect(schema_with_tools=True, refused_keywords=RANGE_KEYWORDS),
    ),
    "gemini": Preset(
        "https://generativelanguage.googleapis.com/v1beta/openai",
        "GEMINI_API_KEY",
        "google",
        Dialect(shows_schema=True, embedding_texts=100),
        other_key_variable="GOOGLE_API_KEY",
    ),
    "openrouter": Preset(
        "https://openrouter.ai/api/v1",
        "OPENROUTER_API_KEY",
        "openrouter",
        price_advice="Its rates are at https://openrouter.ai/{model}. With no dollar cap it needs "
        "none, as OpenRouter reports what each call cost.",
    ),
    "deepseek": Preset(
        "https://api.deepseek.com/v1",
        "DEEPSEEK_API_KEY",
        "deepseek",
        Dialect(schema_mode="json_object"),
    ),
    "groq": Preset(
        "https://api.groq.com/openai/v1",
        "GROQ_API_KEY",
        "groq",
        Dialect(limit_field=_OPENAI_LIMIT, shows_schema=True),
    ),
    "mistral": Preset(
        "https://api.mistral.ai/v1",
        "MISTRAL_API_KEY",
        "mistral",
        Dialect(shows_schema=True, short_call_ids=True),
    ),
    "xai": Preset("https://api.x.ai/v1", "XAI_API_KEY", "x-ai", Dialect(shows_schema=True)),
    "ollama": Preset(
        "http://127.0.0.1:11434",
        "OLLAMA_API_KEY",
        dialect=Dialect(embedding_texts=128),  # it has no limit, but may be slow
        url_variable="OLLAMA_HOST",
        window_setting="OLLAMA_CONTEXT_LENGTH",
        path="/v1",
        self_hosted=True,
    ),
    "vllm": Preset(
        "http://127.0.0.1:8000",
        "VLLM_API_KEY",
        url_variable="VLLM_BASE_URL",
        window_setting="--max-model-len",
        path="/v1",
        self_hosted=True,
    ),
}

"""One class per failure, all under `RejellyError`."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any


class RejellyError(Exception):
    """The base of every error that this package raises on purpose."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Default pickling calls `cls(*args)`, which fails for subclasses with their own `__init__`.
        return _rebuild, (type(self), self.args), self.__dict__


def _rebuild(cls: type[RejellyError], args: tuple[Any, ...]) -> RejellyError:
    return cls.__new__(cls, *args)


class MissingExtraError(RejellyError, ImportError):
    """A feature needs a package that is not installed."""

    def __init__(self, feature: str, extra: str) -> None:
        super().__init__(f"{feature} needs the extra rejelly_nb[{extra}]. {_how_to_add(extra)}")


def _how_to_add(extra: str) -> str:
    """Name the extra's own packages, since ours is on no index, and a user may have no clone."""
    installed = import_module("importlib.metadata").distributions(name="rejelly_nb")
    lines = next((each.requires for each in installed), None) or []
    marker = f"; extra == '{extra}'"
    if packages := [f'"{line.removesuffix(marker)}"' for line in lines if line.endswith(marker)]:
        return f"To add it, run: pip install {' '.join(packages)}"
    return f'In your clone of rejelly_nb, run: pip install ".[{extra}]"'


# Misuse of the runtime


class HookError(RejellyError):
    """A hook was used wrongly. Inside a tool this ends the run, as no model can mend it."""


class OutsideAgentError(HookError):
    """A hook was called where no agent is running."""


class AfterPromptAgentError(HookError):
    """A hook that shapes the prompt was called after the prompt, or inside a tool."""


class PromptAgentAlreadyCalledError(HookError):
    """A generation prompted its model twice."""


class InvalidPromptRuntimeError(HookError):
    """A policy's runtime was used after the policy ended, or from another agent."""


class RunEndedError(HookError):
    """A task or thread started work after the agent or tool call that owned it had ended."""


class MissingAwaitError(HookError):
    """A prompt, or the call of a sub-agent, was never awaited."""


class NotAFunctionError(HookError, TypeError):
    """A callback or middleware can't be called in the way that it will be."""


class NotJsonError(HookError, TypeError):
    """A value for memory, a memo, the scope or an attribute is not a JSON value."""


class DuplicateToolNameError(HookError):
    """Two tools of one generation share a name."""


class ToolDefinitionError(HookError, TypeError):
    """A function can't be described to a model as a tool."""


class LoopMissingToolOutputError(HookError):
    """Loop middleware left a tool call without an output."""


class ResourceNotFoundError(HookError):
    """No ancestor exposes the resource, and the run has no such provider."""


class ExpectScopeError(HookError):
    """The scope does not match the type given to `expect_scope`."""


class PromptTemplateError(HookError):
    """A `%%prompt` template is malformed, or names something that does not exist."""


class InvalidContentError(RejellyError, TypeError):
    """An instruction, message or tool result holds something that a model can't be sent."""


class InvalidMessageHistoryError(RejellyError, ValueError):
    """A chat history is empty or malformed, or its tool calls and replies don't pair up."""


class ChatError(RejellyError):
    """A conversation was asked for something that it can't do, such as to undo a missing turn."""


class InvalidSchemaError(RejellyError, TypeError):
    """The type asked of a model has no JSON schema."""


class ReturnTypeError(RejellyError, TypeError):
    """An `%%agent` cell returned another type than its first line promises."""


class AgentExitError(RejellyError):
    """An agent called `sys.exit` in a task of its own, which would have stopped the event loop."""


# Limits


class BudgetError(RejellyError):
    """A cap stopped a request before it was sent."""


class BudgetExceededError(BudgetError):
    """What is left under a cap does not cover the next call.

    `kind` is "usd", "tokens" or "calls"; `limit` and `spent` are in that unit.
    """

    def __init__(self, message: str, kind: str = "usd", limit: float = 0, spent: float = 0) -> None:
        super().__init__(message)
        self.kind, self.limit, self.spent = kind, limit, spent


class UnpricedModelError(BudgetError):
    """A dollar cap can't hold for a model whose price is unknown."""


class AmbiguousCapError(BudgetError):
    """A thread with no run called an agent while several runs with caps were open."""


class UnrecordedSpendError(BudgetError):
    """A job's cap can't hold across restarts, because the store can't be written."""


class MaxDepthExceededError(RejellyError):
    """Agents are nested too deeply."""


class MaxRebornsExceededError(RejellyError):
    """An agent asked for more generations than `max_reborns` allows."""


class TurnBudgetExceededError(RejellyError):
    """A policy asked for more turns than `max_turn_steps` allows."""


class ToolLoopExceededError(RejellyError):
    """The model still asked for tools on the last allowed turn."""


class AttemptsExhaustedError(RejellyError):
    """Every answer was rejected. `last_failure_type` is "parse", "schema" or "validator"."""

    def __init__(
        self,
        attempts: int,
        issues: Sequence[str],
        last_failure_type: str,
        last_data: Any,
        last_raw_text: str,
    ) -> None:
        tried = "1 attempt" if attempts == 1 else f"{attempts} attempts"
        super().__init__(
            f"No valid answer in {tried}. The last was rejected: "
            f"{'; '.join(issues)}\nClarify the prompt, loosen the type or raise max_retries."
        )
        self.attempts, self.issues = attempts, list(issues)
        self.last_failure_type = last_failure_type
        self.last_data, self.last_raw_text = last_data, last_raw_text


# Tools


class ToolArgumentsError(RejellyError, ValueError):
    """A tool's arguments don't fit its parameters."""


class ToolThreadError(RejellyError):
    """A sync tool used an object that belongs to another thread."""


class ApprovalDeniedError(RejellyError):
    """A tool call under `require_approval` was not approved."""


class ExternalToolError(RejellyError):
    """An MCP or LangChain tool reported that it failed."""


class McpServerError(RejellyError):
    """An MCP server could not be reached, did not answer in time, or refused a request."""


class McpToolNotFoundError(HookError):
    """`equip_mcp` was asked for a tool that the server does not have."""


class CallTimeoutError(RejellyError, TimeoutError):
    """A tool or agent under the `timeout` middleware took too long."""


# Models


class ModelConfigError(RejellyError):
    """A model can't be used as it is set up, so every call to it would fail."""


class NoModelError(ModelConfigError):
    """No model was chosen."""


class RealModelForbiddenError(ModelConfigError):
    """A real model was called under `forbid_real_models`."""


class ModelError(RejellyError):
    """A model call failed.

    An adapter says what should follow: `retries` is how many more attempts are worth making,
    `retry_after` the seconds to wait in place of the usual back-off, and `billable` whether the
    provider may charge for the attempt even though nothing came back.
    """

    def __init__(
        self,
        message: str,
        *,
        status: int | None = None,
        retries: int = 0,
        retry_after: float | None = None,
        billable: bool = False,
    ) -> None:
        super().__init__(message)
        self.status, self.retries = status, retries
        self.retry_after, self.billable = retry_after, billable


class OutputTruncatedError(ModelError):
    """The reply hit a token limit or the size limit, so it is no answer."""


class RefusalError(ModelError):
    """The model refused, or a content filter stopped its reply."""


class ToolChoiceError(ModelError):
    """The server ignored `tool_choice`."""


# Stored data


class SnapshotError(RejellyError, ValueError):
    """A snapshot is malformed, or names a span that the run does not have."""


class UncheckedToolError(SnapshotError):
    """A snapshot can't tell whether the data that a tool reads has changed."""


class StoreError(RejellyError, OSError):
    """A store that was named in `stores=` is missing, or can't be read."""


class TraceFileError(RejellyError, ValueError):
    """A file is not a whole trace. The message names the line."""


class RunNotFoundError(RejellyError, LookupError):
    """There is no such run."""


# Model servers


class ApiKeyError(ModelError, ModelConfigError):
    """The key is missing, or the server refused it."""


class UnknownModelError(ModelError, ModelConfigError):
    """The provider, or its server, has no such model."""


class QuotaExceededError(ModelError, ModelConfigError):
    """The account with the provider has no credit left, or has reached a spend or daily limit."""


class ServerUnreachableError(ModelError, ModelConfigError):
    """No model server answers at the URL."""


class ContextOverflowError(ModelError):
    """The prompt does not fit the model's context window, or a plan's limit on one request."""


class RateLimitError(ModelError):
    """The server, or `with_limit`, allows no more requests for now.

    `progress` is how many calls the server has answered. While it grows, a call is only waiting
    for its turn, and its attempts don't count against `retries`.
    """

    progress = 0


class RequestAdjustedError(ModelError):
    """The server refused one feature of a request, so the next attempt does without it."""


class StreamStalledError(ModelError):
    """The server sent no part of its reply for longer than the model's `timeout`."""


# Jobs


class JobInputError(RejellyError, ValueError):
    """The data of a job, or one row of it, doesn't fit the agent's parameters."""


class ResumeError(RejellyError):
    """A job was begun with tool results that may no longer hold, so it needs `resume=`."""

    @classmethod
    def since(cls, cause: str) -> "ResumeError":
        return cls(
            f"This job was begun earlier, and {cause}. Pass resume=True to keep the finished "
            "rows, or resume=False to run the tools again for every row."
        )


class NoBatchApiError(ModelConfigError):
    """A job with `batch=True` has a model, or a server, that takes no batches."""


class BatchError(RejellyError):
    """Rows are in a batch that must be picked up or cancelled first, or that can't be found."""


class PilotError(RejellyError):
    """An estimate's pilot did not give enough to go on."""


class ClusterError(RejellyError):
    """A job can't run on this Dask cluster."""


class WorkerLostError(RejellyError):
    """The Dask worker that ran a row died."""

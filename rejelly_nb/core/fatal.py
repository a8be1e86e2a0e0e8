"""Which errors end a run, rather than going back to the model or being retried."""

from rejelly_nb.errors import (
    BudgetError,
    HookError,
    MaxDepthExceededError,
    ModelConfigError,
    ToolThreadError,
)

_FATAL = (BudgetError, HookError, MaxDepthExceededError, ModelConfigError, ToolThreadError)
_MARK = "_rejelly_fatal"


def mark_fatal(error: Exception) -> Exception:
    setattr(error, _MARK, True)
    return error


def is_fatal(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return any(map(is_fatal, error.exceptions))
    if not isinstance(error, Exception | SystemExit):
        return True
    return isinstance(error, _FATAL) or hasattr(error, _MARK)

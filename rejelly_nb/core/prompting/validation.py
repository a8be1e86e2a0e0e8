"""Judging an answer, and asking again when it fails."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from rejelly_nb.core.events.spans import current_span
from rejelly_nb.core.events.types import ACCEPTED, REJECTED, AcceptedData, RejectedData
from rejelly_nb.core.llm.answer import Validation
from rejelly_nb.core.llm.messages import Message, ToolCall, copy_messages
from rejelly_nb.core.llm.options import StreamOptions
from rejelly_nb.core.middleware import settle
from rejelly_nb.core.prompting.policy import PromptRuntime, PromptState, check_runtime
from rejelly_nb.core.prompting.turn import make_options, take_turn, to_answer_type, use_step
from rejelly_nb.core.values.json import clean_text, is_numpy_scalar
from rejelly_nb.errors import AttemptsExhaustedError, HookError


def parse_reply(text: str, schema: Any) -> Validation:
    """Read a reply as a type, without the agent's validators: for a turn that is not the answer.

    verdict = parse_reply((await execute_turn(runtime, schema=Plan)).text, Plan)
    """
    if not isinstance(text, str):
        raise TypeError(f"parse_reply takes text, such as turn.text, not {type(text).__name__}.")
    answer = to_answer_type(schema)
    return answer.read(text) if answer else Validation(text)


async def execute_validation(
    runtime: PromptRuntime, text: str, *, schema: Any = None
) -> Validation:
    """Read a reply as the schema, then run every validator on it.

    verdict = await execute_validation(runtime, turn.text, schema=Plan)
    """
    check_runtime(runtime)
    context, prompt = runtime.context(), runtime.prompt
    prompt.validated = True
    verdict = parse_reply(text, schema)
    if verdict.success and prompt.draft.validators:
        results = [await settle(check(verdict.data)) for check in prompt.draft.validators]
        if issues := tuple(filter(None, map(_issue_of, results))):
            verdict = Validation(verdict.data, issues, "validator")
    span = current_span.get() or context.run.span
    if failure := verdict.failure_type:
        rejected = RejectedData(turn=prompt.turns, failure_type=failure, issues=[*verdict.issues])
        rejected["booked"] = _reject_usage(prompt, text)
        span.emit(REJECTED, rejected)
    else:
        span.emit(ACCEPTED, AcceptedData(turn=prompt.turns))
        if prompt.exchange:
            prompt.exchange.note_accepted(text, verdict.data)
    return verdict


def _reject_usage(prompt: PromptState, text: str) -> list[list[Any]]:
    """Mark the usage of the reply that had this text, or else of the latest one."""
    if not (answers := prompt.answers):
        return []
    # An equal text ranks first, then one that holds this text, and then the latest.
    ranks = [(answer == text, text in answer, at) for at, (answer, _) in enumerate(answers)]
    _, records = answers.pop(max(ranks)[-1])
    answered = [record for record in records if record["outcome"] == "accepted"]
    for record in answered:
        record["outcome"] = "rejected"
    return [[record["time"], record["request"]] for record in answered]


def _issue_of(result: Any) -> str | None:
    verdict = result.item() if is_numpy_scalar(result) else result
    if verdict is True or verdict is None:
        return None
    if verdict is False or isinstance(verdict, str):
        return clean_text(verdict or "The answer was rejected.")
    raise HookError(  # a list of faults is truthy, so it must not count as a pass
        f"A validator returned {result!r:.60}. Return True or None to accept the answer, and a "
        "string or False to reject it."
    )


@dataclass(slots=True)
class ValidatedTurn:
    """Either `tool_calls` or the validated `data`. `delta` has the rejected attempts too."""

    delta: list[Message]
    tool_calls: tuple[ToolCall, ...] = ()
    data: Any = None


async def execute_validated_turn(
    runtime: PromptRuntime,
    *,
    tool_choice: str | None = None,
    additional_options: Mapping[str, Any] | None = None,
    schema: Any = None,
    will_resend: bool = False,
) -> ValidatedTurn:
    """Ask until the model calls tools or gives a valid answer. The retries use no extra step.

    result = await execute_validated_turn(runtime, schema=Plan)
    """
    options = make_options(runtime, to_answer_type(schema), tool_choice, additional_options)
    options.will_resend = will_resend
    turn = await take_validated_turn(runtime, options, schema)
    return replace(turn, delta=copy_messages(turn.delta))


async def take_validated_turn(
    runtime: PromptRuntime, options: StreamOptions, schema: Any
) -> ValidatedTurn:
    """As with `take_turn`, the messages are not copies."""
    answer = to_answer_type(schema)
    use_step(runtime)
    delta: list[Message] = []
    keys = []
    while True:
        turn = await take_turn(runtime, options, answer)
        delta.append(turn.message)
        if turn.tool_calls:
            return ValidatedTurn(delta, turn.tool_calls)
        verdict = await execute_validation(runtime, turn.text, schema=schema)
        if verdict.failure_type is None:
            return ValidatedTurn(delta, data=verdict.data)
        keys.append(turn.key)
        if len(keys) > runtime.max_retries:
            if replay := runtime.context().run.replay:
                replay.discard(keys)
            raise AttemptsExhaustedError(
                len(keys), verdict.issues, verdict.failure_type, verdict.data, turn.text
            )
        faults = "".join(f"\n- {issue}" for issue in verdict.issues)
        ask = "Reply again with corrected JSON only." if answer else "Reply again, corrected."
        correction = clean_text(f"That answer was rejected:{faults}\n{ask}")
        delta.append({"role": "user", "content": correction})
        runtime.prompt.corrections |= {correction}
        runtime = runtime.extend(delta[-2:])
        options = replace(
            options,
            answer_now=verdict.failure_type != "validator",
            corrections=runtime.prompt.corrections,
        )

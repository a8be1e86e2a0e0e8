from rejelly_nb.core.middleware import check_function
from rejelly_nb.core.runtime.context import in_run, open_draft
from rejelly_nb.core.runtime.streams import Consumer, Streams


def on_stream(consumer: Consumer, await_on_end: bool = True) -> None:
    """Follow this generation's turns as they stream.

    The generation waits for the consumer to finish; with `await_on_end=False` it doesn't, and the
    consumer is cancelled when the agent ends.

        async def echo(events):
            async for event in events:
                if event.type == "text":
                    print(event.delta, end="")

        on_stream(echo)
    """
    draft = open_draft("on_stream")
    check_function("A stream consumer", consumer)
    draft.streams = draft.streams or Streams()
    task = draft.streams.start(consumer, await_on_end)
    tasks = in_run("on_stream").children.tasks
    tasks.add(task)
    task.add_done_callback(tasks.discard)

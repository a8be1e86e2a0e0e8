from rejelly_nb import create_agent, last_run, reborn
from rejelly_nb.testing import calls_tool
from tests.core.support import asker, tool_replies


@create_agent
async def shout(text: str):
    return text.upper()


class Desk:
    helper = shout

    def __init__(self, name):
        self.name = name

    @create_agent
    async def greet(self, guest: str):
        return f"{self.name} greets {guest}" if guest else reborn(guest="you")

    @classmethod
    @create_agent
    async def kind(cls):
        return cls.__name__


async def test_a_method_is_bound_to_its_object():
    ada, bob = Desk("Ada"), Desk("Bob")
    assert [await ada.greet(""), await bob.greet("Cy")] == ["Ada greets you", "Bob greets Cy"]
    assert last_run().trace.find("agent")[0].data["arguments"] == {"guest": "Cy"}
    assert await ada.greet.fork(id="other")("Cy") == await Desk.greet(ada, "Cy")
    assert await Desk.kind() == "Desk"


def test_a_method_runs_without_await():
    assert Desk("Ada").greet.run_sync("Cy") == "Ada greets Cy"


async def test_a_method_is_a_tool_without_its_self(model):
    model.sequence(calls_tool("greet", guest="Cy"))
    await asker.fork(model=model)(tools=[Desk("Ada").greet])
    assert tool_replies(model) == ["Ada greets Cy"]


async def test_an_agent_that_a_class_only_holds_is_not_bound():
    assert await Desk("Ada").helper("hi") == "HI"

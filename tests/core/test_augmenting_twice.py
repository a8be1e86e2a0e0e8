from rejelly_nb import augment_agent, augment_model, augment_tool, call_tool
from tests.core.support import asker


async def test_the_new_layer_is_outermost_for_agents_tools_and_models(model):
    entered = []

    def layer(name):
        async def note(ctx, next):
            entered.append(name)
            return await next()

        return note

    def model_layer(name):
        async def note(ctx, next):
            entered.append(name)
            async for event in next():
                yield event

        return note

    def twice(augment, inner, make):
        return augment(augment(inner, [make("old")]), [make("new")])

    def look():
        return "seen"

    await twice(augment_agent, asker.fork(model=model), layer)()
    await call_tool(twice(augment_tool, look, layer))
    await asker.fork(model=twice(augment_model, model, model_layer))()
    assert entered == ["new", "old"] * 3

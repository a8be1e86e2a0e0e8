def test_a_widgets_message_between_two_cells_leaves_the_second_its_output(kernel):
    """The message is handled a few passes of the loop after the first cell stops blocking."""
    client = kernel.client
    for passes in [*range(8)] * 4:
        kernel.start(f"time.sleep(0.02)\nfor _ in range({passes}): await asyncio.sleep(0)")
        kernel.start("await asyncio.sleep(0.005)\nprint('mine', end='')")
        client.shell_channel.send(client.session.msg("comm_msg", {"comm_id": "gone", "data": {}}))
        printed = kernel.wait_for(lambda result: result.stdout).messages[-1]
        assert printed["parent_header"]["msg_id"] == kernel._id
        assert kernel.finish(10).ok

"""A Chat Completions provider that keeps its own bill, which is the truth that a cap must respect.

A prompt is an `order(...)`, which says how long its reply is and what goes wrong with it. The
provider bills all that it writes as soon as it is asked, whether or not that arrives.
"""

import json
from collections import Counter

from rejelly_nb.models import Price
from tests.support.openai_server import Raw, chunk

PRICE = Price(input=2, output=10)
ANSWER = '{"team": "billing"}'


def order(number, tokens=8, hidden=False, counted=True, breaks=False, text=""):
    """`hidden` tokens are reasoning that is never sent. If it `breaks`, it does so once."""
    return json.dumps([number, tokens, hidden, counted, breaks, text], ensure_ascii=False)


def count_tokens(text):
    """Four Latin letters make a token, and other scripts take a token for two bytes."""
    return len(text.encode()) // (4 if text.isascii() else 2) + 8


class Provider:
    def __init__(self, pace=0.002):
        self.pace = pace
        self.nano_usd = 0
        self.asked = Counter()

    @property
    def usd(self):
        return self.nano_usd / 1e9

    def __call__(self, request):
        chunks, breaks = self.write(request.prompt, request.limit)
        return Raw(chunks, "drop" if breaks else "end", self.pace)

    def write(self, prompt, limit):
        """The chunks that are sent, and whether the connection then breaks."""
        number, tokens, hidden, counted, breaks, text = json.loads(prompt)
        read, written = count_tokens(prompt), min(tokens, limit or tokens)
        self.nano_usd += 1000 * (read * PRICE.input + written * PRICE.output)
        self.asked[number] += 1
        shown = "" if hidden else ("思" if not text.isascii() else "hmm ") * written
        chunks = [chunk({"reasoning_content": shown})]
        if breaks and self.asked[number] == 1:
            return chunks, True
        is_whole = written == tokens
        chunks.append(chunk({"content": ANSWER * is_whole}, "stop" if is_whole else "length"))
        if counted:
            chunks[-1]["usage"] = {"prompt_tokens": read, "completion_tokens": written}
        return [*chunks, "[DONE]"], False

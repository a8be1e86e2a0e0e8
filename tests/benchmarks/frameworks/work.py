"""What every framework is asked to do, and how its answer is checked."""

from dataclasses import dataclass

SYSTEM, QUESTION, MODEL, KEY = "Answer briefly.", "Begin.", "gpt-5-mini", "benchmark-key-0123456789"
MOST_TURNS = 100
sums = []


async def add(a: int, b: int) -> int:
    """Add two numbers."""
    sums.append(a + b)
    return a + b


def arguments(step):
    return f'{{"a":{step},"b":1}}'


def words(count):
    return [f"t{n} " for n in range(count)]


@dataclass(frozen=True)
class Work:
    """`tools` calls, then a reply of `words` words or `items` JSON items, a chunk at a time."""

    tools: int = 0
    words: int = 20
    items: int = 0
    wait_ms: int = 0
    pace_ms: int = 0
    over_http: bool = True
    at_once: int = 1

    @property
    def text(self):
        return "".join(words(self.words))

    @property
    def functions(self):
        return [add] * bool(self.tools)

    def url(self, port):
        script = self.tools, self.words, self.items, self.wait_ms, self.pace_ms
        return f"http://127.0.0.1:{port}/{'-'.join(map(str, script))}/v1"

    def check(self, answer):
        assert sums == list(range(1, self.tools + 1)), sums
        sums.clear()
        if self.items:
            assert [item.id for item in answer.items] == list(range(self.items))
        else:
            assert answer.strip() == self.text.strip(), answer[:100]


WORKLOADS = {
    "turn": Work(),
    "tools10": Work(tools=10),
    "tools50": Work(tools=50),
    "concurrent": Work(wait_ms=200, at_once=1000),
    "burst": Work(words=5000),
    "paced": Work(words=1000, pace_ms=1),
    "inprocess": Work(tools=10, over_http=False),
    "json200": Work(items=200),
    "json2000": Work(items=2000),
}

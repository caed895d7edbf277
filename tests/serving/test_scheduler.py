"""The scheduler against a cache of plain Python, in which each entry says what text it is for."""

from collections import deque

from hypothesis import given, settings
from hypothesis import strategies as st

from pipeactor.serving.engine.scheduler import DECODE_SIZES, PREFILL_SIZES, Generation, Scheduler


class Stages:
    """Runs steps in order, some time after they were scheduled."""

    def __init__(self, scheduler, depth=2):
        self.scheduler, self.depth = scheduler, depth
        self.cache, self.flying, self.ends, self.steps = {}, deque(), {}, []

    def add(self, prompt, count, scored=False):
        text = Generation(list(prompt), 0 if scored else len(prompt) - 1)
        self.ends[text] = len(prompt) + count
        self.scheduler.add(text)
        return text

    def remove(self, text):
        del self.ends[text]
        self.scheduler.remove(text)

    def turn(self):
        while len(self.flying) < self.depth and (step := self.scheduler.schedule()):
            assert 0 < len(step.tokens) <= (PREFILL_SIZES if step.is_prefill else DECODE_SIZES)[-1]
            self.steps.append(step)
            rows = [(text, at, list(text.pages)) for text, at in step.tokens]
            self.flying.append((step.is_prefill, rows))
        assert self.flying or not self.ends, "nothing runs, though some text is unfinished"
        if self.flying:
            self._run(*self.flying.popleft())

    def _run(self, is_prefill, rows):
        size = self.scheduler.page_size
        for text, at, pages in rows:
            self.cache[pages[at // size], at % size] = text.tokens[: at + 1]
        for text, at, pages in rows:
            for i in range(at + 1):
                assert self.cache[pages[i // size], i % size] == text.tokens[: i + 1]
            if not is_prefill and at == text.wanted and text in self.ends:
                text.wanted += 1
                text.tokens += [sum(text.tokens) % 2] * (text.wanted == len(text.tokens))
                if text.wanted + 1 == self.ends[text]:
                    self.remove(text)

    def lose(self):
        self.cache.clear()
        self.flying.clear()
        self.scheduler.forget_cache()

    def finish(self):
        for _ in range(5000):
            if not self.ends:
                return
            self.turn()
        raise AssertionError("it never ends")


PROMPT = st.builds(
    lambda n, end: [0] * n + end,
    st.integers(0, 35),
    st.lists(st.integers(0, 1), min_size=1, max_size=5),
)
EVENT = st.one_of(
    st.tuples(PROMPT, st.integers(1, 24), st.booleans()),
    st.sampled_from(["lose", "leave"]),
    st.integers(1, 9),
)


@settings(max_examples=150)
@given(
    st.lists(EVENT, min_size=6, max_size=25),
    st.sampled_from([1, 4, 16]),
    st.integers(1, 3),
    st.integers(1, 6),
)
def test_every_token_sees_its_own_text_and_every_text_ends(events, page_size, depth, most):
    stages = Stages(scheduler := Scheduler(64 // page_size, page_size, most, depth), depth)
    for event in events:
        if event == "lose":
            stages.lose()
        elif event == "leave":
            for text in list(stages.ends)[:1]:
                stages.remove(text)
        elif isinstance(event, int):
            for _ in range(event):
                stages.turn()
        else:
            stages.add(*event)
        assert len(scheduler.running) <= most
    stages.finish()
    assert scheduler.pool.in_use == 0 and scheduler.pool.available() == scheduler.pool.size


def test_pages_follow_the_tokens_and_a_shared_prompt_is_read_once():
    stages = Stages(scheduler := Scheduler(100, 4, 8, 2))
    texts = [stages.add(range(41), 9) for _ in range(3)]
    while len(scheduler.running) < 3:
        stages.turn()
    assert scheduler.pool.in_use == 10 + 3
    stages.finish()
    assert [text.reused for text in texts] == [0, 40, 40]
    next_turn = stages.add([*texts[0].tokens, 7, 7], 1)
    stages.finish()
    assert next_turn.reused == 48


def test_the_newest_is_preempted_and_the_least_recently_used_is_evicted():
    stages = Stages(scheduler := Scheduler(8, 4, 8, 1), depth=1)
    old, new = stages.add([1] * 5, 20), stages.add([2] * 5, 20)
    while not scheduler.preemptions:
        stages.turn()
    assert (scheduler.running, list(scheduler.waiting)) == ([old], [new])
    stages.finish()
    assert len(old.tokens) == len(new.tokens) == 25
    again = [stages.add(text.tokens[:9], 1) for text in (new, old)]
    stages.finish()
    assert again[0].reused == 8 and again[1].reused < 8


def test_a_long_prompt_stalls_nobody_and_each_stage_gets_a_share():
    stages = Stages(Scheduler(200, 16, 32, 2))
    for token in range(16):
        stages.add([token], 40)
    for _ in range(4):
        stages.turn()
    assert [len(step.tokens) for step in stages.steps] == [8] * 5
    stages.add([99] * 1000, 1)
    for _ in range(8):
        stages.turn()
    assert [step.is_prefill for step in stages.steps[5:]] == [True, False] * 4

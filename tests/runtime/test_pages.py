import random

import pytest

from placement.plan import PAGE_TOKENS
from runtime.pages import PagePool, PageTable


def filled(pool, tokens):
    table = PageTable(pool)
    table.fork(tokens)
    cached = table.length
    table.reserve(len(tokens) - cached)
    table.advance(tokens, len(tokens))
    return table, cached


@pytest.mark.parametrize("seed", range(20))
def test_pages_never_leak_or_alias(seed):
    dice, pool, sequences = random.Random(seed), PagePool(12), {}
    memory = {}  # (page, slot) -> the whole prefix that was written there
    stems = [[dice.randrange(3) for _ in range(150)] for _ in range(3)]
    for _ in range(200):
        action = dice.random()
        if action < 0.25 or not sequences:
            tokens = dice.choice(stems)[: dice.randrange(150)] + [dice.randrange(3) for _ in range(60)]
            sequences[table := PageTable(pool)] = tokens
            table.fork(tokens)
        elif action < 0.8:
            table, tokens = dice.choice(list(sequences.items()))
            count = dice.randint(0, len(tokens) - table.length)
            if table.missing_pages(count) <= pool.available:
                table.reserve(count)
                kept = table.length + dice.randint(0, count)  # the rest is a rejected draft
                for position in range(table.length, table.length + count):
                    slot = table.pages[position // PAGE_TOKENS], position % PAGE_TOKENS
                    memory[slot] = tokens[: position + 1] if position < kept else None
                table.advance(tokens, kept)
        elif action < 0.98:
            (table := dice.choice(list(sequences))).clear()
            del sequences[table]
        else:
            pool.forget()
        for table, tokens in sequences.items():
            for position in range(0, table.length, 7):
                slot = table.pages[position // PAGE_TOKENS], position % PAGE_TOKENS
                assert memory[slot] == tokens[: position + 1]
        assert pool.available == 12 - len({page for table in sequences for page in table.pages})


def test_a_page_is_shared_only_after_the_same_beginning():
    pool, page = PagePool(8), [7] * PAGE_TOKENS
    first, _ = filled(pool, [1] * PAGE_TOKENS + page)
    assert filled(pool, [2] * PAGE_TOKENS + page)[1] == 0
    second, cached = filled(pool, [1] * PAGE_TOKENS + page + [3])
    assert (cached, second.pages[:2]) == (2 * PAGE_TOKENS, first.pages)


def test_the_cache_loses_the_end_of_its_least_recently_used_text_first():
    pool, old, recent = PagePool(4), [1] * 2 * PAGE_TOKENS, [2] * 2 * PAGE_TOKENS
    for tokens in (recent, old, recent):
        filled(pool, tokens)[0].clear()
    filled(pool, [3])
    assert [filled(pool, tokens)[1] for tokens in (recent, old[:PAGE_TOKENS])] == [64, 32]

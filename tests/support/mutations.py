"""Valid JSON with one value replaced, which reaches deeper into a parser than random JSON."""

import copy

from hypothesis import strategies as st

_ODD = st.sampled_from(
    [None, True, -1, 0, 1, 2**62, 10**400, 0.5, 1e300, "", "\x1b[2J\n", "\ud800", [], [[]], {}]
)


def _paths(value, path=()):
    yield path
    if isinstance(value, (dict, list)):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from _paths(value[key], (*path, key))


def mutations(valid):
    def mutate(path, odd):
        root = parent = [copy.deepcopy(valid)]
        *route, last = (0, *path)
        for key in route:
            parent = parent[key]
        parent[last] = odd
        return root[0]

    return st.builds(mutate, st.sampled_from(list(_paths(valid))), _ODD)

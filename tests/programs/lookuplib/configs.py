from functools import lru_cache


@lru_cache
def get_config(m):
    return {"BLOCK": 16, "NUM_KSPLIT": 1, "mode": "exact"}, False


def plain_config(m):
    return {"inner": {"BLOCK": 16}}


@lru_cache
def cached(m):
    return plain_config(m)["inner"]


def no_config(m):
    return None

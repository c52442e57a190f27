"""The decorator that `export --into` writes into a library, as text. It knows Triton's insides, and nothing of ours.

It leaves the autotuner's `configs` alone, and narrows what `prune_configs` has returned. So the hook still hears of
the whole list, and a kernel keeps its name and its winners. `torch.compile` asks only `early_config_prune`.
"""

# A fingerprint leaves out decorators with "autotune" in their names, so this one makes no winner stale.
DECORATOR, TABLE = "_autotune_shortlist", "_SHORTLISTS"
BEST, WRONG = "best", "wrong"

SOURCE = '''\
def _autotune_shortlist(kernel):
    """On the GPUs above, time only the best configs. Where none is allowed and fits, time all but the wrong ones."""
    import copy
    import math

    import torch

    tuner = kernel
    while not hasattr(tuner, "prune_configs") and hasattr(tuner, "fn"):
        tuner = tuner.fn
    if not hasattr(tuner, "prune_configs"):
        return kernel
    table = _SHORTLISTS.get(tuner.base_fn.__qualname__, {})
    prune = tuner.early_config_prune or (lambda configs, args, /, **kwargs: configs)
    fields = ("num_warps", "num_stages", "num_ctas", "maxnreg")
    on_amd = ("waves_per_eu", "matrix_instr_nonkdim", "kpack")

    def gpus():  # asked at a launch, so that an import does not start CUDA
        name = "cpu"
        if torch.cuda.is_available():
            gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
            arch = gpu.gcnArchName.split(":")[0] if torch.version.hip else f"sm{gpu.major}{gpu.minor}"
            name = f"{arch}-{gpu.multi_processor_count}"
        return [each for each in table if each == name or each.startswith(name + "-")]

    def tile(values):
        return {name: value for name, value in values.items() if name not in fields + on_amd}

    def has(config, values):
        return all(config.all_kwargs().get(name) == value for name, value in values.items())

    def best(gpu, configs):  # copies, which keep their hooks and whatever else a row can't say
        found = []
        for row in table[gpu]["best"]:
            for config in [copy.copy(each) for each in configs if has(each, tile(row))]:
                config.kwargs = {**tile(config.kwargs), **{name: row[name] for name in on_amd if name in row}}
                vars(config).update({name: row.get(name) for name in fields})
                found.append(config)
        return [config for place, config in enumerate(found) if config not in found[:place]]

    def right(configs):
        wrong = [row for gpu in gpus() for row in table[gpu].get("wrong", ())]
        return [config for config in configs if not any(has(config, row) for row in wrong)]

    def permitted(ours, configs, allowed, args, kwargs):
        tiles = [tile(config.kwargs) for config in allowed]
        kept = [config.all_kwargs() for config in [*allowed, *prune([*configs, *ours], args, **kwargs)]]
        return [config for config in right(ours) if tile(config.kwargs) in tiles and config.all_kwargs() in kept]

    def fits(config, kwargs):
        kwargs = {**kwargs, **config.all_kwargs(), "warmup": True}
        try:
            if config.pre_hook:
                config.pre_hook({**tuner.nargs, **kwargs})
            compiled = tuner.fn.run(*tuner.nargs.values(), **kwargs)
            return compiled is None or bool(compiled[1, 1, 1])  # this loads it, with no launch
        except Exception:
            return False

    def prune_configs(kwargs):
        allowed = type(tuner).prune_configs(tuner, kwargs)
        if "warmup" not in kwargs or not gpus() or len(set(map(id, allowed))) < 2:  # no launch, or no choice
            return allowed
        ours = [config for gpu in gpus() for config in best(gpu, allowed)]
        ours = permitted(ours, tuner.configs, allowed, tuner.nargs, kwargs)
        ours = [config for config in ours if fits(config, kwargs)] or right(allowed) or allowed
        # Triton skips its resets if it has one config to choose from.
        return ours * 2 if len(ours) == 1 and (tuner.reset_to_zero or tuner.user_defined_pre_hook) else ours

    def size(config):
        return math.prod([value for value in config.all_kwargs().values() if type(value) is int and value > 0])

    def prune_for_torch_compile(configs, args, /, **kwargs):
        allowed = prune(configs, args, **kwargs)
        if not torch.compiler.is_compiling() or not gpus() or len(allowed) < 2:
            return allowed
        ours = permitted([config for gpu in gpus() for config in made[gpu]], configs, allowed, args, kwargs)
        allowed = right(allowed) or allowed
        spare = sorted(allowed, key=size)[0]  # in case none of ours fits
        return [*[each for each in ours if each.all_kwargs() != spare.all_kwargs()], spare] if ours else allowed

    tuner.prune_configs = prune_configs
    # Given a pruner, torch.compile drops resets, rounds top_k down to nothing, and fails on configs that it has edited.
    is_edited = hasattr(tuner.fn, "values") or set(fields) & set(tuner.arg_names)
    is_edited = is_edited or any(None in (config.num_warps, config.num_stages) for config in tuner.configs)
    if not (tuner.reset_to_zero or tuner.restore_value or tuner.perf_model or is_edited):
        made = {gpu: best(gpu, tuner.configs) for gpu in table}  # it takes no config that is made while it traces
        tuner.early_config_prune = prune_for_torch_compile
    return kernel
'''

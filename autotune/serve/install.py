"""`install`: a program's own Triton kernels get the winners of `autotune run -- COMMAND`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import compress
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from autotune.db.location import StorePath, store_path
from autotune.errors import summarise
from autotune.launches import hook
from autotune.launches.compiling import is_misfit, load
from autotune.launches.kernel import LAUNCH_OPTIONS, Kernel
from autotune.launches.launch import Launch, dtype_of
from autotune.serve import memo
from autotune.serve.choice import Choice, first_that_compiles
from autotune.serve.failures import Verdict
from autotune.serve.kernel_choice import LaunchDemand
from autotune.serve.kernel_results import captured_names, stores_for, warn_once
from autotune.tasks.triton_kernel import PLAIN, identify, is_text_for_object, plain, stored_text, without_unset_options

_DTYPE = attrgetter("dtype")


def install(db: StorePath = None) -> None:
    """Serve stored winners to every `@triton.autotune` and `@triton.jit` kernel, whether defined yet or not.

    A launch with no winner for its key and its present code behaves as it would without this. So does a key that an
    autotuner has already met. `db` names the store; by default it is `$AUTOTUNE_DB`, else the one in your data folder.
    """
    with memo.lock:
        _server.db = store_path(db) if db else _server.db
        families = captured_names(store_path(_server.db))
    _server.hears_autotuners = bool(families)
    _server.hears_plain_kernels = any(family.endswith(PLAIN) for family in families)
    hook.listen(_server)


class _WinnerServer(hook.Listener):
    """Answers autotuners' misses. Kernels that never miss get a `run` of their own, but only if they have winners."""

    hears_misses = True
    db: Path | None = None

    def missed(self, launch: Launch) -> Any | None:
        return None if launch.triton.chooses_for_itself else _winner_for(launch, stores_for(self.db))

    def wrap(self, kernel: Kernel, run: hook.Run) -> hook.Run:
        if kernel.chooses_for_itself or len(kernel.configs) > 1:
            return run
        if identify(kernel.launched).family not in captured_names(store := store_path(self.db)):
            return run
        return (_PlainOverride if kernel.is_plain else _OnlyConfigOverride)(kernel, run, store).run


_server = _WinnerServer()


def _winner_for(launch: Launch, stores: Sequence[Path]) -> Any | None:
    """For an autotuner: the best `triton.Config` for this key that is allowed and fits."""
    return _first_that_loads(launch, lambda: LaunchDemand(launch, stores).configs("exact"), launch.load)


def _first_that_loads(launch: Launch, configs: Callable[[], Iterable[Any]], load: Callable[[Any], None]) -> Any | None:
    try:
        found = first_that_compiles(configs(), load)
    except Exception as error:  # if it is the program's own, Triton is about to meet it too
        if not is_misfit(error):
            warn_once(f"{identify(launch.launched).family} runs without its stored winner: {summarise(error)}")
        return None
    return found and found[0]


def _remember(choices: dict[Any, Any], key: Any, choice: Any) -> Any:
    if len(choices) >= memo.MOST_ANSWERS:
        choices.clear()
    choices[key] = choice
    return choice


class _OnlyConfigOverride:
    """Triton never tunes an autotuner that has one config, but other launch options may be faster."""

    def __init__(self, kernel: Kernel, run: hook.Run, store: Path) -> None:
        self._kernel, self._run, self._store = kernel, run, store
        self._choices: dict[tuple[Any, ...], tuple[Any, Any]] = {}

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        kernel = self._kernel
        given = dict(zip(kernel.parameters, args), **kwargs)  # noqa: B905
        key = (*map(given.get, kernel.key_names), *[getattr(each, "dtype", None) for each in given.values()])
        config, options = self._choices.get(key) or self._choose(key, args, kwargs)
        if config is None or len(kernel.configs) != 1:
            return self._run(*args, **kwargs)
        return kernel.run_with(config, options, given, args, kwargs)

    def _choose(self, key: tuple[Any, ...], args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
        config = _winner_for(Launch.of(self._kernel.launched, args, kwargs, self._kernel.configs), [self._store])
        return _remember(self._choices, key, (config, config and config.all_kwargs()))


class _Changes(NamedTuple):
    """The arguments and options that a winner replaces in a plain launch."""

    by_position: dict[int, Any]
    by_name: dict[str, Any]


class _KeyForm(NamedTuple):
    """For the launches whose arguments have the same names and types: which of them make up the key, and how."""

    is_scalar: list[bool]
    is_tensor: list[bool]
    others: list[tuple[int, Callable[[Any], Any]]]
    choices: dict[tuple[Any, ...], _Changes]


class _PlainDemand(LaunchDemand):
    """A plain launch has no list of configs. A winner fits it if its grid will follow the winner's tiles."""

    def fit(self, offer: Choice) -> _Changes | None:
        launch = self.launch
        given, stored = {**launch.kwargs, **launch.arguments}, without_unset_options(offer.config)
        new = {name: v for name, v in stored.items() if name not in given or repr(plain(given[name])) != repr(v)}
        grid_follows = new.keys() <= set(LAUNCH_OPTIONS) or (callable(launch.grid) and hook.is_written_as_a_launch())
        if not grid_follows or any(map(is_text_for_object, new.values())):
            return None
        places = {name: place for place, name in enumerate(launch.positional)}
        return _Changes({places[name]: new.pop(name) for name in list(new) if name in places}, new)

    def failure_here(self, offer: Choice, fitted: Any) -> Verdict | None:
        return self.barred.get(stored_text(offer.config))


class _PlainOverride:
    """A winner's constants and options replace those of a `@triton.jit` launch with exactly its key."""

    def __init__(self, kernel: Kernel, run: hook.Run, store: Path) -> None:
        self._kernel, self._run, self._store = kernel, run, store
        self._forms: dict[tuple[Any, ...], _KeyForm] = {}

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        values = (*args, *kwargs.values())
        kinds = (*map(type, values), *kwargs)
        is_scalar, is_tensor, others, choices = self._forms.get(kinds) or self._form(kinds, values, kwargs)
        key = (*compress(values, is_scalar), *map(_DTYPE, compress(values, is_tensor)))
        for place, describe in others:
            key += (describe(values[place]),)
        by_position, by_name = choices.get(key) or _remember(choices, key, self._choose(args, kwargs))
        kwargs.update(by_name)
        return self._run(*(map(by_position.get, range(len(args)), args) if by_position else args), **kwargs)

    def _form(self, kinds: tuple[Any, ...], values: Sequence[Any], kwargs: Mapping[str, Any]) -> _KeyForm:
        kernel, form = self._kernel, _KeyForm([], [], [], {})
        names = [*list(kernel.parameters)[: len(values) - len(kwargs)], *kwargs]
        for place, (name, value) in enumerate(zip(names, values, strict=False)):
            is_constant = name in kernel.constexprs or (name != "grid" and name not in kernel.parameters)
            form.is_scalar.append(isinstance(value, int | str | None) or (is_constant and isinstance(value, float)))
            form.is_tensor.append(hasattr(value, "dtype") and not is_constant)
            if not (form.is_scalar[-1] or form.is_tensor[-1] or isinstance(value, float) or name == "grid"):
                form.others.append((place, (lambda value: repr(plain(value))) if is_constant else dtype_of))
        return self._forms.setdefault(kinds, form)

    def _choose(self, args: Sequence[Any], kwargs: dict[str, Any]) -> _Changes:
        def load_with(changes: _Changes) -> None:
            changed = map(changes.by_position.get, range(len(args)), args)
            load(self._run(*changed, **kwargs | changes.by_name | {"warmup": True}))

        launch = Launch.of(self._kernel.launched, args, kwargs)
        found = _first_that_loads(launch, lambda: _PlainDemand(launch, [self._store]).configs("exact"), load_with)
        return found or _Changes({}, {})

"""What the instruments need to know about RL libraries. Each adapter registers its own.

    register(Library(packages=("toy",), inner_env_attributes=("wrapped",)))

All of it is plain data, since it is also sent to env workers.
"""

from __future__ import annotations

from typing import Any, NamedTuple


class PoolClass(NamedTuple):
    """A vector env whose envs live in worker processes. It has the attributes `processes` and `closed`."""

    name: str  #: as "package.Class"
    pipes: str  #: the attribute with a pipe to each worker
    state: str  #: the path of attributes that says whether answers are awaited
    idle_state: object  #: its value when none are
    #: The methods that use the pipes. After an error in one of the first kind, answers may be left in them.
    stepping_methods: tuple[str, ...]
    other_methods: tuple[str, ...]


class Library(NamedTuple):
    packages: tuple[str, ...] = ()  #: whose versions are recorded with the run
    #: Whether they hold a training loop. Where the user's code only starts it, the line to look at is the library's.
    has_training_loop: bool = False
    inner_env_attributes: tuple[str, ...] = ()  #: where its wrappers keep the env that they wrap
    env_list_attributes: tuple[str, ...] = ()  #: where its vector envs keep the envs that they step in turn
    #: Layers, as "package.Class", that change rewards or end episodes early. Returns are summed inside them.
    reward_changers: tuple[str, ...] = ()
    #: Layers that record returns for the library's own logs. Ours are summed at the same layer, so that they agree.
    return_recorders: tuple[str, ...] = ()
    pools: tuple[PoolClass, ...] = ()
    #: A child process that runs one of these, as "module.function", is measured in another way, and is no member.
    worker_functions: tuple[str, ...] = ()


# Libraries are loaded for the whole process.
registered: list[Library] = []
_known: dict[str, tuple[Any, ...]] = {}


def register(library: Library) -> None:
    if library not in registered:
        registered.append(library)
        _known.clear()


def known(field: str) -> tuple[Any, ...]:
    """The entries of one field of `Library`, from all libraries."""
    if field not in _known:
        entries = [entry for library in registered for entry in getattr(library, field)]
        _known[field] = tuple(dict.fromkeys(entries))
    return _known[field]


def training_packages() -> frozenset[str]:
    return frozenset(package for library in registered if library.has_training_loop for package in library.packages)


def class_names(value: object) -> list[str]:
    """Those of its class and of that class's bases, as "package.Class"."""
    return [f"{str(cls.__module__).partition('.')[0]}.{cls.__name__}" for cls in type(value).__mro__]

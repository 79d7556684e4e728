import pytest

from rlprof_tracking.analysis.compare.grouping import group_seeds
from rlprof_tracking.report.labels import short_labels

TWO_GROUPS = [[0, 1, 2], [3, 4, 5]]


def groups_of(name, **settings):
    """Of three seeds each of `before` and `after`. The patterns take {side}, {seed} and a number {n} of the run."""
    fields = [{"side": side, "seed": n % 3, "n": n} for n, side in enumerate(["before"] * 3 + ["after"] * 3)]
    own = [{key: pattern.format(**each) for key, pattern in settings.items()} for each in fields]
    return group_seeds([name.format(**each) for each in fields], own)


@pytest.mark.parametrize("seeds", [{}, {"seed": "{seed}"}, {"seed": "{n}"}])
@pytest.mark.parametrize(
    "name",
    [
        "{side}-s{seed}-02195{n}",
        "{side}_seed{seed}_021954",
        "CartPole-v1__ppo_{side}__{seed}__179859706{n}",
        "2026-03-1{n}_09-15-0{n}_{side}_run{seed}",
        "{side}-20260310-09150{n}",
        "{side}-s{seed}-4f9c2e{n}b",
        "Mar10_09-15-0{n}_node7-{side}",
    ],
)
def test_dates_and_ids_in_names_leave_the_groups_whole(name, seeds):
    grouping = groups_of(name, **seeds)
    assert [members for _, members in grouping] == TWO_GROUPS
    assert ["before" in grouping[0][0], "after" in grouping[1][0]] == [True, True]


@pytest.mark.parametrize("key", ["output_dir", "tag/where", "wandb_run_id"])
def test_a_setting_that_only_says_which_run_it_is_makes_no_group(key):
    grouping = groups_of("20260310-09150{n}-abcdef", seed="{seed}", lr="{side}", **{key: "out/{side}/179859706{n}"})
    assert grouping == [("lr=before", TWO_GROUPS[0]), ("lr=after", TWO_GROUPS[1])]
    assert [members for _, members in groups_of("{side}-s{seed}", **{key: "{n}"})] == TWO_GROUPS


@pytest.mark.parametrize(("key", "values"), [("lr", [0.1, 0.2, 0.3]), ("arch", ["r18", "r34", "r50"])])
def test_a_choice_that_differs_in_every_run_is_what_is_compared(key, values):
    settings = [{key: value, "seed": n, "tag/trial": str(n)} for n, value in enumerate(values)]
    assert len(group_seeds(["trial0", "trial1", "trial2"], settings)) == 3


def test_sizes_in_names_are_no_time_stamps():
    names = [f"buffer-{size}-s{seed}" for size in (100_000, 131_072, 500_000) for seed in (0, 1)]
    assert [name for name, _ in group_seeds(names, [{}] * 6)] == ["buffer-100000", "buffer-131072", "buffer-500000"]


@pytest.mark.parametrize("key", ["git_commit", "tag/commit"])
def test_commits_name_the_groups_only_where_the_user_has_not(key):
    settings = [{key: commit, "seed": seed} for commit in ("3fa9c01e", "b77d2c54") for seed in (0, 1)]
    named = group_seeds(["before-s0", "before-s1", "after-s0", "after-s1"], settings)
    assert named == [("before", [0, 1]), ("after", [2, 3])]
    unnamed = group_seeds([f"20260310-09150{n}-abcdef" for n in range(4)], settings)
    assert [(name[-8:], members) for name, members in unnamed] == [("3fa9c01e", [0, 1]), ("b77d2c54", [2, 3])]


@pytest.mark.parametrize(
    "pattern",
    [
        "HalfCheetah-v4__ppo_continuous_action_{side}_with_norm__{seed}__17985970{seed}{n}",
        "experiment{seed}_of_many_that_have_long_names_{side}_and_more_words_at_the_end_{n}",
        "CartPole-v1__ppo_{side}__{seed}__179859706{n}",
    ],
)
def test_a_short_label_keeps_the_word_that_differs(pattern):
    sides = {
        pattern.format(side=side, seed=n % 2, n=n): side for n, side in enumerate(["old_code", "old_code", "new"] * 2)
    }
    labels = short_labels(sides, 36)
    assert [side in labels[name] for name, side in sides.items()] == [True] * 6
    assert len(set(labels.values())) == 6

import gzip
import json
from collections import Counter
from itertools import accumulate

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rlprof_tracking.analysis.arrays import profile_env_wrappers, track_gpu_utilization

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
names = st.sampled_from(["env", "Mise à jour", "a, b; c", "start", "42", "# step"])


@st.composite
def saved(draw, header, rows):
    """The table as someone might have saved it."""
    separator, mark = draw(st.sampled_from([(",", "."), (", ", "."), ("\t", "."), (";", ","), (";", ".")]))
    order = draw(st.permutations(range(len(header))))
    case = draw(st.sampled_from([str, str.upper, str.title]))

    def spell(cell):
        text = f"{cell:.2f}".replace(".", mark) if isinstance(cell, float) else str(cell)
        return f'"{text}"' if separator[0] in text else text

    lines = [separator.join(spell(row[at]) for at in order) for row in [list(map(case, header)), *rows]]
    for extra in draw(st.lists(st.sampled_from(["", separator * (len(header) - 1), lines[0]]), max_size=1)):
        lines.insert(draw(st.integers(1, len(lines))), extra)
    lines = draw(st.sampled_from([[], ["GPU utilization, run 7"], ["[night run]", ""]])) + lines
    newline = draw(st.sampled_from(["\n", "\r\n"]))
    text = newline.join(lines) + draw(st.sampled_from([newline, ""]))
    data = text.encode(draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])))
    return gzip.compress(data) if draw(st.booleans()) else data


quarters = st.integers(1, 400).map(lambda count: count / 4)


@seeded
@given(st.data(), st.lists(st.tuples(quarters, names, quarters), min_size=1, max_size=6))
def test_intervals_however_saved(analyze, data, pieces):
    durations, labels, utils = zip(*pieces, strict=True)
    edges = [0.0, *accumulate(durations)]
    content = data.draw(
        saved(["start_ms", "end_ms", "phase", "util_pct"], zip(edges, edges[1:], labels, utils, strict=False))
    )
    assert analyze.gpu(content) == track_gpu_utilization(edges, utils, labels)


@seeded
@given(st.data(), st.dictionaries(names, st.lists(quarters, min_size=1, max_size=3), min_size=1))
def test_wrapper_times_however_saved(analyze, data, layers):
    content = data.draw(saved(["wrapper", "cumulative_ms"], [(name, ms) for name in layers for ms in layers[name]]))
    assert analyze(content) == profile_env_wrappers(list(layers), list(layers.values()))


@seeded
@given(st.data(), st.integers(1, 4), st.integers(2, 6), st.sampled_from(["", " %"]), st.booleans())
def test_logs_however_saved(analyze, data, gpus, rounds, unit, indexed):
    utils = [data.draw(st.lists(st.integers(0, 100), min_size=rounds, max_size=rounds)) for _ in range(gpus)]
    rows = [
        (f"2025/03/04 10:00:0{second}.00{gpu}", f"{utils[gpu][second]}{unit}", 55.5, gpu)
        for second in range(rounds)
        for gpu in range(gpus)
    ]
    header = ["timestamp", "utilization.gpu [%]", "power.draw [W]", "index"][: 3 + indexed]
    expected = {str(gpu): sum(own) / rounds for gpu, own in enumerate(utils)}
    assert analyze.means(data.draw(saved(header, rows))) == pytest.approx(expected, abs=0.006)


def span(category, name, start, length):
    return {"ph": "X", "cat": category, "name": name, "pid": 0, "tid": 1, "ts": start, "dur": length}


@seeded
@given(
    st.lists(st.tuples(st.integers(0, 30), st.integers(0, 20), names), min_size=1, max_size=8, unique_by=lambda a: a[0])
)
def test_the_annotation_that_began_last_owns_each_microsecond(analyze, annotations):
    events = [span("user_annotation", name, start, length) for start, length, name in annotations]
    owners = Counter(
        max((a for a in annotations if a[0] <= at < a[0] + a[1]), default=(0, 0, "other"))[2] for at in range(5, 40)
    )
    stats = analyze.gpu([*events, span("kernel", "k", 5, 35)])["phase_stats"]
    assert {name: round(own["total_time_ms"] * 1000) for name, own in stats.items()} == owners


VALID = [
    "timestamp, index, utilization.gpu [%]\n2025/03/04 10:00:00.000, 0, 10 %\n2025/03/04 10:00:01.000, 0, 30 %\n",
    "#Time gpu sm\n#HH:MM:SS Idx %\n 10:00:00 0 10\n 10:00:01 0 -\n",
    "start_ms;end_ms;phase;util_pct\n0;1,5;env;5\n2;3;update;\n",
    '{"wrapper_names": ["A", "B"], "cumulative_step_times": [[5], [1]]}',
    json.dumps({"traceEvents": [span("user_annotation", "a", 0, 9), span("kernel", "k", 5, 35)]}),
]
DAMAGE = [*'\n,;"#-.09[{\0\x1b', "", "e999", "null", "NaN", "9" * 30]


@pytest.mark.parametrize("text", VALID)
def test_the_files_that_are_damaged_below_give_figures_when_whole(analyze, text):
    result = analyze(text)
    assert result.get("total_overhead_ms") or result["gpus"]["0"]["total_time_ms"]


@settings(seeded, max_examples=250)
@given(
    st.sampled_from(VALID),
    st.lists(st.tuples(st.integers(0, 200), st.integers(0, 4), st.sampled_from(DAMAGE)), max_size=3),
)
def test_a_damaged_file_gives_a_result_or_one_line(analyze, text, edits):
    for at, length, new in edits:
        at %= len(text)
        text = text[:at] + new + text[at + length :]
    status, out, err = analyze.run(text)
    assert "\x1b" not in out + err
    if status == 0:
        assert json.loads(out)
    else:
        assert (status, out, err.count("\n")) == (2, "", 1)

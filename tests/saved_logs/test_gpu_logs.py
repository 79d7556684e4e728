"""nvidia-smi's CSV and dmon output."""

import pytest

from rlprof_tracking.saved_logs import table

HEADER = "timestamp, index, utilization.gpu [%], memory.used [MiB]\n"
ROWS = [f"2025/03/04 10:00:0{second}.250, 0, {util} %, 900 MiB\n" for second, util in enumerate([10, 20, 60])]
LOG = HEADER + "".join(ROWS)
FIGURES = {"total_time_ms": 2000, "avg_gpu_util_pct": 30, "gpu_idle_fraction_pct": 70}
DMON = "# gpu  pwr  gtemp  mtemp  sm  mem\n# Idx  W  C  C  %  %\n"


def timed(stamps, utils=(10, 20, 60), title="timestamp"):
    return f"{title};utilization.gpu\n" + "".join(f"{at};{util}\n" for at, util in zip(stamps, utils, strict=True))


@pytest.mark.parametrize(
    "content",
    [
        LOG,
        LOG.replace(" %", "").replace(" MiB", ""),
        LOG.rstrip(),
        "".join(HEADER + row for row in ROWS),
        HEADER + "".join(reversed(ROWS)),
        "GPU utilization\n\n" + LOG,
        "$ nvidia-smi --query-gpu=timestamp,index,utilization.gpu,memory.used --format=csv -l 1\n" + LOG,
        HEADER + "".join(ROWS[:2]) + "utilization.gpu [%], timestamp, index\n60 %, 2025/03/04 10:00:02.250, 0\n",
        timed(["2025-03-04T23:59:59Z", "2025-03-05T05:30:00+05:30", "2025-03-04T19:00:01-0500"]),
        timed(["04.03.2025 10:00:00,5", "04.03.2025 10:00:01,5", "04.03.2025 10:00:02,5"]),
        timed(["3/4/2025 11:59:59 AM", "3/4/2025 12:00:00 PM", "3/4/2025 12:00:01 PM"]),
        timed(["23:59:59", "00:00:00", "00:00:01"]),
        timed([1741082400, 1741082401, 1741082402]),
        timed([1741082400000, 1741082401000, 1741082402000]),
        timed([0, 1, 2], title="Elapsed (s)"),
    ],
)
def test_forms_of_one_log_give_the_same_figures(analyze, content):
    assert analyze(content) == {"gpus": {"0": FIGURES}}
    assert analyze.warnings == ""


def over_midnight(before, after):
    return f'Date,Time,util_pct\n"{before}",23:59:59,10\n"{after}",00:00:00,20\n"{after}",00:00:01,60\n'


@pytest.mark.parametrize(
    "dates",
    [
        ("24-03-2021", "25-03-2021"),
        ("12-03-2021", "13-03-2021"),
        ("03-12-2021", "03-13-2021"),
        ("3/31/21", "4/1/21"),
        ("04.03.2021", "05.03.2021"),
        ("2021-03-04", "2021-03-05"),
        ("2021.03.04", "2021.03.05"),
        ("20210304", "20210305"),
        ("4-Mar-2021", "5-Mar-2021"),
        ("Thu, March 4, 2021", "Fri, March 5, 2021"),
    ],
)
def test_a_date_in_a_column_of_its_own(analyze, dates):
    assert analyze.gpu(over_midnight(*dates)) == FIGURES
    assert analyze.warnings == ""


@pytest.mark.parametrize(
    ("dates", "message"),
    [
        (("04-03-2021", "05-03-2021"), "line 2: Date = '04-03-2021' may have the day or the month first"),
        (("24-03-21", "25-03-21"), "line 2: Date = '24-03-21' may have the day or the month first, or the year"),
        (("24-03-2021", "03-25-2021"), "line 3: Date = '03-25-2021' has no date"),
        (("4 März 2021", "5 März 2021"), "line 2: Date = '4 März 2021' has no date"),
    ],
)
def test_a_date_is_never_guessed(analyze, dates, message):
    assert message in analyze.error(over_midnight(*dates))


def test_a_reading_stands_for_the_time_since_the_one_before(analyze):
    log = timed([0, 1, 2, 5], [0, 0, 0, 100], "time_s")
    assert analyze.means(log) == {"0": 50}


def test_readings_within_one_second_share_it(analyze):
    log = timed(["10:00:00"] * 4 + ["10:00:01"] * 4, [0] * 4 + [100] * 4)
    assert "line 3 has about the same time" in analyze.error(log)
    assert analyze.means(log, "--gpu-count", 1) == {"0": 50}


@pytest.mark.parametrize("restart", [5000, -5000])
def test_a_break_in_the_log_is_not_measured_time(analyze, restart):
    figures = analyze.gpu(timed([0, 1, 2, restart, restart + 1], [0, 0, 0, 100, 100], "time_s"))
    assert (figures["total_time_ms"], figures["avg_gpu_util_pct"]) == (3000, 40)
    assert "breaks" in analyze.warnings


@pytest.mark.parametrize("missing", ["[N/A]", "N/A", "[Not Supported]", "[GPU is lost]", ""])
def test_a_missing_reading_is_never_zero(analyze, missing):
    assert analyze.means(LOG.replace("20 %", missing)) == {"0": 35}
    assert "1 of 3 rows" in analyze.warnings
    assert analyze.gpu(HEADER + ROWS[0].replace("10 %", missing))["gpu_idle_fraction_pct"] is None
    assert "MIG" in analyze.warnings


def test_a_last_line_cut_anywhere_changes_nothing(analyze):
    log = "timestamp, utilization.gpu [%]\n2025/03/04 10:00:00.000, 30 %\n2025/03/04 10:00:01.000, 30 %\n"
    last = "2025/03/04 10:00:02.000, 100 %"
    for length in range(1, len(last)):
        assert analyze.means(log + last[:length]) == {"0": 30}, length
        assert "line 4 is cut off" in analyze.warnings


@pytest.mark.parametrize(
    ("log", "warning"),
    [
        ("utilization.gpu, timestamp\n30, 2025/03/04 10:00:00.000\n90, 2025/03/04 10:0", "line 3 is cut off"),
        ("utilization.gpu, index\n30, 0\n90, ", "line 3 is cut off"),
        ("index, utilization.gpu\n0, 55\n0, 5", "line 3 has no line end"),
    ],
)
def test_a_cut_in_the_last_column_is_noticed(analyze, log, warning):
    assert analyze.means(log) == {"0": 30}
    assert warning in analyze.warnings


def test_a_message_between_the_rows_is_left_out(analyze):
    assert analyze.gpu(HEADER + ROWS[0] + "Unable to reach the driver\n" + "".join(ROWS[1:])) == FIGURES
    assert "line 3" in analyze.warnings


def test_time_is_absent_unless_the_log_or_the_user_gives_it(analyze):
    log = "utilization.gpu [%]\n10 %\n20 %\n60 %\n"
    assert analyze.gpu(log) == {"avg_gpu_util_pct": 30, "gpu_idle_fraction_pct": 70}
    assert analyze.gpu(log, "--period-s", 1) == FIGURES


def test_the_period_stands_in_for_times_that_a_spreadsheet_ruined(analyze):
    log = timed(["00:00.3", "00:01.3", "00:02.3"])
    assert "--period-s" in analyze.error(log)
    assert analyze.gpu(log, "--period-s", 1) == FIGURES


def two_gpus(header, row):
    rounds = [(0, 10, 70), (1, 30, 90), (2, 20, 80)]
    return header + "".join(
        row.format(second=second, gpu=gpu, util=util) + "\n"
        for second, *utils in rounds
        for gpu, util in enumerate(utils)
    )


@pytest.mark.parametrize(
    ("header", "row", "options"),
    [
        ("index, utilization.gpu [%]\n", "{gpu}, {util} %", ()),
        ("serial, uuid, utilization.gpu\n", "0, GPU-{gpu}f, {util}", ()),
        ("pci.bus_id, utilization.gpu\n", "0000:0{gpu}:00.0, {util}", ()),
        ("name, utilization.gpu\n", "Model {gpu}, {util}", ()),
        ("timestamp, utilization.gpu\n", "2025/03/04 10:00:0{second}.00{gpu}, {util}", ()),
        ("timestamp, utilization.gpu\n", "2025/03/04 10:00:0{second}.000, {util}", ()),
        ("utilization.gpu\n", "{util}", ("--gpu-count", 2)),
        ("", "{gpu}, {util} %, 900 MiB", ()),
        ("", "{gpu}, 5, {util}", ("--columns", "index,utilization.memory,utilization.gpu")),
        (DMON, "  {gpu}  60  40  -  {util}  5 ", ()),
        ("#Date Time gpu sm\n#YYYYMMDD HH:MM:SS Idx %\n", " 20250304 10:00:0{second} {gpu} {util}", ()),
        ("#gpu, pwr, sm\n#Idx, W, %\n", "{gpu}, 60, {util}", ()),
        ("", "  {gpu}  60  {util}  5", ("--columns", "gpu,pwr,sm,mem")),
    ],
)
def test_gpus_are_told_apart(analyze, header, row, options):
    assert analyze.means(two_gpus(header, row), *options) == {"0": 20, "1": 80}


def test_a_header_before_each_round_shows_how_many_gpus_there_are(analyze):
    assert analyze.means("utilization.gpu [%]\n20 %\n80 %\n" * 3) == {"0": 20, "1": 80}
    assert "2 GPUs in turn" in analyze.warnings


def test_a_gpu_keeps_its_index(analyze):
    assert analyze.means("index, utilization.gpu\n3, 10\n5, 40\n3, 20\n") == {"3": 15, "5": 40}


def test_row_numbers_are_not_gpus(analyze):
    assert analyze.means("index,utilization.gpu\n" + "".join(f"{row},40\n" for row in range(30))) == {"0": 40}


def test_dmon_rows_above_the_first_header_count(analyze):
    assert analyze.means("0 60 40 - 10 5\n" + DMON + "0 60 40 - 50 5\n" + DMON + "0 60 40 - - -\n") == {"0": 30}


def test_a_log_with_no_header_is_read_if_only_one_column_can_be_the_utilisation(analyze):
    assert analyze.gpu("".join(ROWS)) == FIGURES
    assert "column 3 was taken as utilization.gpu" in analyze.warnings
    assert analyze.means("10\n20\n60\n") == {"0": 30}


def test_readings_are_never_tagged_with_a_phase_column(analyze):
    assert "phase_stats" not in analyze.gpu("time_s,util_pct,phase\n0,10,env\n1,90,update\n")
    assert "--phases" in analyze.warnings


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("\n10 %, 5 %\n20 %, 5 %\n", (), "line 2: there is no header"),
        ("0 60 40 99 5\n0 61 40 98 5\n", (), "--columns"),
        ("10, 5\n", ("--columns", "utilization.gpu"), "line 1 has 2 columns, but --columns names 1"),
        ("10, 5\n", ("--columns", "a,b"), "--columns must name utilization.gpu"),
        ("timestamp, utilization.memory [%]\n10:00:00, 5 %\n", (), "line 1: the header needs utilization.gpu"),
        ("util, sm\n1, 2\n", (), "line 1: column 'sm' means the same"),
        (HEADER, (), "no rows"),
        (LOG.replace("20 %", "120 %"), (), "line 3: utilization.gpu [%] = '120 %' is outside 0-100"),
        (LOG.replace("20 %", "20 W"), (), "line 3: utilization.gpu [%] = '20 W' is not a number"),
        (LOG.replace(", 0, 20", ", x, 20"), (), "line 3: index = 'x'"),
        (LOG + "utilization.gpu [%]\n5 %\n", (), "line 5: this header has no timestamp"),
        (LOG, ("--gpu-count", 2), "the log names 1"),
        (timed([0, 1, 2]), (), "line 2: timestamp = '0' has no unit"),
        (timed(["01/02/2025 23:59:59", "02/02/2025 00:00:00", "02/02/2025 00:00:01"]), (), "day or the month first"),
        (timed(["2025/02/28 23:59:59", "2025/02/30 00:00:00", "2025/02/30 00:00:01"]), (), "line 3"),
        ("# gpu pid type sm mem\n0 4242 C 50 3\n", (), "pmon"),
    ],
)
def test_what_cannot_be_read_is_named(analyze, content, options, message):
    assert message in analyze.error(content, *options)


QUERY = "nvidia-smi --query-gpu=utilization.gpu,utilization.memory --format=csv"
TITLES = "utilization.gpu [%], utilization.memory [%]\n"


@pytest.mark.parametrize(
    "before",
    [
        "C:\\w>date /T\nTue 03/18/2025\n\nC:\\w>time /T\n11:{at}0 AM\n\nC:\\w>" + QUERY + "\n" + TITLES,
        "PS C:\\my runs> Get-Date\nTuesday, March 18, 2025 11:{at}0:00 AM\nPS C:\\my runs> " + QUERY + "\n" + TITLES,
        "(rl) ann@box:~/w$ date\nTue Mar 18 11:{at}0:00 UTC 2025\n(rl) ann@box:~/w$ " + QUERY + ",noheader\n",
        "+ date\n18.03.2025 11:{at}0:00,25\n+ " + QUERY + "\n" + TITLES,
    ],
)
def test_a_shells_transcript_gives_the_gpus_and_the_times(analyze, before):
    log = "".join(before.format(at=at) + f"{10 * at} %, 5 %\n{70 + 10 * at} %, 5 %\n" for at in range(3))
    figures = analyze(log.replace("\n", "\r\n"))["gpus"]
    assert {gpu: (own["avg_gpu_util_pct"], own["total_time_ms"]) for gpu, own in figures.items()} == {
        "0": (10, 1_200_000),
        "1": (80, 1_200_000),
    }
    assert analyze.warnings.count("\n") == 1


def test_messages_may_outnumber_the_rows(analyze):
    wait = "Waiting for 10 seconds, press a key to continue ...\n"
    assert analyze.means(TITLES + "10 %, 5 %\n" + wait * 3 + "30 %, 5 %\n" + wait) == {"0": 20}
    assert "(4 in all)" in analyze.warnings


def test_date_lines_among_dmons_rows(analyze):
    log = "".join(
        f"Tue Mar  4 10:00:0{at} UTC 2025\n{DMON}0 60 40 - {util} 5\n" for at, util in enumerate([10, 20, 60])
    )
    assert analyze.gpu(log) == FIGURES


def test_the_date_of_each_restart_is_not_the_time_of_its_rows(analyze):
    log = "".join(f"2025-03-04 1{at}:00:00\nindex, utilization.gpu\n" + "0, 40\n" * 30 for at in range(2))
    assert analyze.gpu(log) == {"avg_gpu_util_pct": 40, "gpu_idle_fraction_pct": 60}


def test_a_crash_anywhere_in_a_row_gives_no_wrong_reading(analyze):
    log, row = "timestamp, index, utilization.gpu\n2025/03/04 10:00:00.000, 0, 55\n", "2025/03/04 10:00:01.000, 0, 55\n"
    for at in range(len(row)):
        assert analyze.means(log + row[:at] + "\0" * 40 + row) == {"0": 55}, at
        assert analyze.means(log + "\0" * 40 + row[at:] + row) == {"0": 55}, at


def test_a_round_that_a_crash_cut_short_does_not_swap_the_gpus(analyze):
    whole = TITLES + "20 %, 5 %\n80 %, 5 %\n"
    assert analyze.means(whole + TITLES + "20 %, 5 %\n8\0\0\0" + whole * 2) == {"0": 20, "1": 80}


def test_a_ratio_is_never_taken_for_a_percentage(analyze):
    assert "line 2: util = 0.75 may be a ratio" in analyze.error("util\n0.75\n0.25\n")
    assert analyze.means("util\n0.75\n0.25\n", "--columns", "util_ratio") == {"0": 50}
    assert analyze.means("util_pct\n0.75\n0.25\n") == analyze.means("util\n1\n0\n") == {"0": 0.5}


@pytest.mark.parametrize("rows", [1, 2, 4])
def test_where_a_batch_ends_makes_no_difference(analyze, monkeypatch, rows):
    monkeypatch.setattr(table, "BATCH_ROWS", 20 + rows)
    log = "".join(f"10:00:{at:02}\nuuid, utilization.gpu\nGPU-a, {at}\nGPU-b, 80\n" for at in range(41))
    assert {gpu: tuple(own.values()) for gpu, own in analyze(log)["gpus"].items()} == {
        "0": (40_000, 20, 80),
        "1": (40_000, 80, 20),
    }

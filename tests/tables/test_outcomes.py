"""Events by any name, dates in any spelling, and features that give the outcome away."""

import numpy as np
import pandas as pd
import pytest

from tfdist.errors import InputError, TfdistWarning
from tfdist.tables.cohort import Roles, read_cohort, read_like
from tfdist.tables.table import from_frame

pytestmark = pytest.mark.filterwarnings("error::tfdist.TfdistWarning")


def events(values, **roles):
    frame = pd.DataFrame({"duration": 1, "event": values})
    cohort = read_cohort(from_frame(frame), Roles(**roles))
    return list(cohort.events), cohort.coding.causes


def days(start, end, **roles):
    frame = pd.DataFrame({"from": start, "to": end, "event": 1})
    return list(read_cohort(from_frame(frame), Roles(start="from", end="to", **roles)).durations)


@pytest.mark.parametrize(
    ("values", "censored", "expected", "causes"),
    [
        ([True, False], [], [1, 0], [1]),
        (["Yes", "NO", "1.0", "n"], [], [1, 0, 1, 0], [1]),
        (["Dead", "alive", "DEAD"], [], [1, 0, 1], ["Dead"]),
        ([1, 2, 2], ["1"], [0, 1, 1], [2]),
        ([0, 1], [1], [1, 0], [0]),
        ([0, 10, 2], [0], [0, 2, 1], [2, 10]),
        (["lost", "dead", "alive"], ["Alive", "lost"], [0, 1, 0], ["dead"]),
    ],
)
def test_events_are_read_however_they_are_named(values, censored, expected, causes):
    assert events(values, censored=censored) == (expected, causes)


@pytest.mark.parametrize(
    "values",
    [[1, 2], ["a", "b"], ["alive", "dead", "lost to follow-up"], ["yes", "no", "maybe"], [0, 1, 9]],
)
def test_an_unclear_coding_is_never_guessed(values):
    with pytest.raises(InputError, match="censored="):
        events(values)


STATUS = ["Censored", "Dead", "died.", "LFU", "ER+ relapse"]


@pytest.mark.parametrize(
    ("values", "censored", "listed", "expected", "causes"),
    [
        (STATUS, ["censored", "lfu"], ["death=Dead+Died+ER+ relapse"], None, 'no value "ER"'),
        (STATUS, [], [], None, r'"Dead", "died.", "ER\+ relapse", "LFU".* censored=.* causes='),
        (STATUS, ["censored", "lfu"], [], None, "List the causes"),
        (STATUS, ["censored"], ["dead+died"], None, r'make of "ER\+ relapse", "LFU"'),
        (STATUS, ["censored", "dead"], ["dead+died"], None, 'name "Dead" twice'),
        (["censored", "a", "b"], [], [], None, "List the causes"),
        (["censored", "a", "b"], [], ["x=a", "X=b"], None, 'name "x" twice'),
        (
            STATUS,
            ["censored", "lfu"],
            ["ER+ relapse", "death=Dead+Died"],
            [0, 2, 2, 0, 1],
            ["ER+ relapse", "death"],
        ),
        (["alive", "b", "a"], [], [("first", ["a"]), "b"], [0, 2, 1], ["first", "b"]),
        (["N", "F", "T"], ["n"], ["F", "T"], [0, 1, 2], ["F", "T"]),
        ([0, 1, 2, 3], [], ["death=1+3", 2], [0, 1, 2, 1], ["death", 2]),
        ([1, 2], [], ["2=1", "1=2"], [1, 2], [2, 1]),
    ],
)
def test_named_causes_are_taken_only_as_listed(values, censored, listed, expected, causes):
    if expected is None:
        with pytest.raises(InputError, match=causes):
            events(values, censored=censored, causes=listed)
    else:
        assert events(values, censored=censored, causes=listed) == (expected, causes)


def test_the_reading_states_each_outcome_with_its_values_and_rows():
    roles = Roles(censored=["Censored", "LFU"], causes=["death=Dead+Died"])
    frame = pd.DataFrame({"duration": 1, "event": STATUS[:4], "age": 50, "notes": "moved"})
    assert read_cohort(from_frame(frame), roles).reading == (
        "4 rows; censored: Censored, LFU (2 rows); cause: death = Dead + Died (2 rows); "
        "longest follow-up: 1; features: age, notes"
    )


def test_the_reading_says_that_dates_give_days():
    frame = pd.DataFrame({"from": "2020-01-01", "to": ["2020-01-31", "2020-03-01"], "event": 1})
    cohort = read_cohort(from_frame(frame), Roles(start="from", end="to"))
    assert "longest follow-up: 60 days;" in cohort.reading


@pytest.mark.parametrize(
    ("ends", "roles"),
    [
        (["2020-01-31", None], Roles(start="from", end="to")),
        (pd.to_datetime(["2020-01-31", None]), Roles(start="from", end="to")),
        ([30.0, None], Roles(duration="to")),
        (["30", "NA"], Roles(duration="to")),
    ],
)
def test_rows_with_no_end_are_not_to_be_removed(ends, roles):
    frame = pd.DataFrame({"from": "2020-01-01", "to": ends, "event": [0, 1]})
    with pytest.raises(InputError, match=r'row 1: column "to" .* copy it into this one') as caught:
        read_cohort(from_frame(frame), roles)
    assert "remove" not in str(caught.value)


@pytest.mark.parametrize("name", ["CNSR", "OS_CNSR", "is_censored", "Alive", "survived", "cens"])
def test_a_column_named_for_the_censored_needs_their_value(name):
    def read(values, censored):
        table = from_frame(pd.DataFrame({"duration": 1, name: values}))
        return list(read_cohort(table, Roles(event=name, censored=censored)).events)

    for values in ([0, 1], ["no", "yes"], [0, 1, 2], [1, 1]):
        with pytest.raises(InputError, match=r"pass censored=1.* pass censored=0"):
            read(values, [])
    assert read([0, 1], [1]) == [1, 0] and read([0, 1], [0]) == [0, 1] and read([1], [0]) == [1]
    assert read([0, 1, 2], [1, 2]) == [1, 0, 0]
    with pytest.raises(InputError, match="make of 0, 2"):
        read([0, 1, 2], [1])


def test_a_wrong_censored_value_is_refused():
    with pytest.raises(InputError, match='no value "live"'):
        events(["alive", "dead"], censored=["live"])


@pytest.mark.parametrize(
    "spelling",
    [
        *("%Y-%m-%d", "%Y/%m/%d", "%Y%m%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%m/%d/%y"),
        *(
            "%d-%b-%y",
            "%d%b%Y",
            "%d%b%Y:%H:%M:%S",
            "%B %d, %Y",
            "%Y-%m-%dT%H:%M:%SZ",
            "%m/%d/%Y %I:%M %p",
            None,
        ),
    ],
)
def test_dates_give_the_same_days_in_every_spelling(spelling):
    rng = np.random.default_rng(0)
    start = pd.Timestamp("1965-01-01") + pd.to_timedelta(rng.integers(0, 18_000, 40), "D")
    expected = rng.integers(0, 2000, 40)
    dates = start, start + pd.to_timedelta(expected, "D")
    assert days(*(each.strftime(spelling) if spelling else each for each in dates)) == list(
        expected
    )


def test_dates_that_read_two_ways_need_their_order():
    dates = ["01/02/2020"], ["03/04/2020"]
    with pytest.raises(InputError, match=r"01/02/2020.* date_order= to dmy or mdy"):
        days(*dates)
    assert days(["01/02/2020"], ["01/04/2020"], date_order="dmy") == [60]
    assert days(["01/02/2020"], ["01/04/2020"], date_order="mdy") == [2]
    assert days(["01.02.2020"], ["01.04.2020"]) == [60]
    assert days(["01.15.2020", "03.04.2020"], ["02.15.2020", "03.05.2020"]) == [31, 1]
    assert days(["03.04.2020"], ["03.05.2020"], date_order="mdy") == [1]
    assert days(["Fri 03/04/2020"], ["Sun 03/05/2020"], date_order="dmy") == [30]
    assert days(["15-Mar-20"], ["16-Mar-20"], date_order="ymd") == [366]


def test_plain_numbers_are_subtracted_aloud_but_parts_of_dates_are_refused():
    with pytest.warns(TfdistWarning, match="plain numbers"):
        assert days([50.5], [53]) == [2.5]
    for dates in ((["03.2019"], ["05.2020"]), (["050131"], ["050201"])):
        with pytest.raises(InputError, match="whole date"):
            days(*dates)


def test_later_tables_lean_on_the_spelling_of_the_training_rows():
    def table(start, dose):
        return from_frame(pd.DataFrame({"a": start, "b": "2021-01-01", "event": 1, "dose": dose}))

    first = read_cohort(table(["25/12/2020"], "2,5"), Roles(start="a", end="b"))
    like = first.roles, first.coding, first.numeric_by_column
    assert list(read_like(table(["01/12/2020"], "3"), *like).durations) == [31]
    with pytest.raises(InputError, match="decimal or a number of thousands"):
        read_like(table(["01/12/2020"], "5.246"), *like)


@pytest.mark.parametrize(
    "end", ["2019-12-31", None, "2020-02-30", "March 2021", "2021", "soon", "9999-12-31"]
)
def test_a_wrong_date_is_refused_by_row(end):
    with pytest.raises(InputError, match='row 1: column "to"'):
        days(["2020-01-01"] * 2, ["2020-05-01", end])


def test_two_orders_in_one_table_are_refused():
    with pytest.raises(InputError, match="no date in the order of the others"):
        days(["25/01/2020", "01/25/2020", "26/01/2020"], ["2021-01-01"] * 3)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (lambda f: np.random.default_rng(0).permutation(len(f)) + 7000, "an identifier"),
        (lambda f: f.duration / 30, "with the duration"),
        (lambda f: f.duration.where(f.event == 1, 3), "equals the duration"),
        (lambda f: f.age.where(f.event > 0), "is filled has an event"),
        (lambda f: np.where((f.event > 0) & (f.age > 60), "died", "home"), '"died" has an event'),
        (lambda f: (f.event > 0) + f.age / 100, "tells events from censored"),
        (lambda f: np.where((f.event > 0) != (f.index < 9), "d", "a"), "tells events from"),
        (lambda f: (f.index + 1.0).where(f.index != 7), "an identifier"),
    ],
)
def test_a_suspect_column_is_named_and_honest_ones_are_not(patients, column, message):
    honest = patients.drop(columns="split")
    read_cohort(from_frame(honest), Roles())
    with pytest.warns(TfdistWarning, match=f'Column "extra".*{message}.* drop='):
        read_cohort(from_frame(honest.assign(extra=column)), Roles())

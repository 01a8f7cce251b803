import numpy as np
import pandas as pd
import pytest

from tfdist.errors import InputError

pytestmark = pytest.mark.filterwarnings("error::tfdist.TfdistWarning")


@pytest.fixture
def people(patients):
    return patients.head(100).drop(columns="split").assign(who=[f"p{n}" for n in range(100)])


@pytest.fixture
def repeated(people):
    """One to four rows a subject, in no order."""
    rows = people.loc[people.index.repeat(np.resize([1, 2, 3, 4], 100))]
    return rows.sample(frac=1, random_state=0).reset_index(drop=True)


@pytest.mark.parametrize("seed", range(3))
def test_no_subject_is_in_two_parts(read, repeated, seed):
    shouted = repeated.assign(
        who=repeated.who.where(repeated.index % 2 == 0, repeated.who.str.upper())
    )
    parts = pd.Series(read(shouted, split=None, id="who", seed=seed).parts).groupby(repeated.who)
    assert (parts.nunique() == 1).all()
    assert parts.first().value_counts()["test"] == pytest.approx(20, abs=1)


def test_distinct_identifiers_do_not_change_the_split(read, people):
    named, plain = read(people, split=None, id="who"), read(people, split=None, drop=["who"])
    np.testing.assert_array_equal(named.parts, plain.parts)


def test_a_given_split_must_keep_subjects_whole(read, repeated):
    with pytest.raises(InputError, match="same --id is in another part"):
        read(repeated.assign(split=np.resize(["train", "test"], 250)), id="who")
    whole = repeated.assign(split=np.where(repeated.who.str.endswith("1"), "test", "train"))
    parts = pd.Series(read(whole, id="who").parts)
    assert (parts.groupby(repeated.who).nunique() == 1).all() and parts.nunique() == 3
    with pytest.raises(InputError, match='line 2: column "who" has no value'):
        read(repeated.assign(who=["", *repeated.who[1:]]), split=None, id="who")


@pytest.mark.parametrize("name", ["id", "Patient_ID", "USUBJID", "subject"])
def test_repeated_subjects_need_their_identifier_named(read, repeated, name):
    visits = repeated.assign(marker=np.sin(range(250))).rename(columns={"who": name})
    for drop in ([], [name]):
        with pytest.raises(InputError, match=f'100 identifiers in 250 rows.* "{name}" with --id'):
            read(visits, split=None, drop=drop)


def test_copied_rows_are_refused_but_a_coarse_table_is_not(read, repeated, patients):
    with pytest.raises(InputError, match="150 rows that repeat"):
        read(repeated.drop(columns="who"), split=None)
    coarse = patients[["event", "arm"]].assign(duration=patients.duration // 50)
    assert len(read(coarse, split=None).parts) == len(patients)


@pytest.mark.parametrize(
    "roles",
    [
        {"start": "from", "end": "to", "drop": ["tstart", "tstop", "duration"]},
        {"duration": "tstop", "drop": ["from", "to", "duration"]},
        {"duration": "duration", "drop": ["from", "to", "tstart", "tstop"]},
    ],
)
def test_start_stop_rows_are_refused_but_separate_episodes_are_not(read, repeated, roles):
    def intervals(gap):
        duration = np.random.default_rng(0).integers(1, 400, 250)
        stop = pd.Series(duration + gap).groupby(repeated.who).cumsum()
        days = {"from": stop - duration, "to": stop}
        dates = {k: pd.Timestamp("2020-01-01") + pd.to_timedelta(v, "D") for k, v in days.items()}
        return repeated.assign(duration=duration, tstart=stop - duration, tstop=stop, **dates)

    with pytest.raises(InputError, match='start-stop rows: within a subject of column "who"'):
        read(intervals(0), split=None, id="who", **roles)
    if roles.get("duration") != "tstop":
        assert len(read(intervals(30), split=None, id="who", **roles).parts) == 250

import csv

import numpy as np
import pytest

from gradmill_cli.study_tables import read_table, write_table
from gradmill_protocol.studies.variables import Variable
from gradmill_protocol.wire.errors import Failure
from tests.cli.running import message_of

VARIABLES = [
    Variable("rate", low=0.0, high=2000.0),
    Variable("kind", ("rbf", "a, b")),
    Variable("bias", (False, True)),
]
CLEAN = 'rate,kind,bias,reward\n0.5,rbf,true,-1.25\n64,"a, b",false,\n'
ROWS = [{"rate": 0.5, "kind": "rbf", "bias": True}, {"rate": 64, "kind": "a, b", "bias": False}]
RISKY = ["=1+1", "+x", "-x", "@a", "\tb", "'q", "007", "1e5", "1-2", "TRUE", "March 1", " a", ""]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        "rate;kind;bias;reward\n0,5;rbf;TRUE;-1,25\n64;a, b;FALSE;\n",
        "rate\tkind\tbias\treward\n5E-1\trbf\t1\t-1.25\n64.0\ta, b\t0\tNaN\n",
        'My runs\n\n,Reward, BIAS, Kind ,Rate,note\n0,-1.25, True, RBF ,.5,x\n,,,\n1,,0,"a, b",64',
        'rate,kind,bias,reward\n0.5,rbf,true,-1.25\nrate,kind,bias,reward\n64,"a, b",false',
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_files_rows(text):
    assert read_table(text, VARIABLES)[:2] == (ROWS, [-1.25, None])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rate,kind,bias\n1,rbf,true\n", "No line names the columns"),
        (CLEAN.replace("bias", "other"), "one column named 'bias', but there are 0"),
        (CLEAN.replace("reward", "reward,reward"), "'reward', but there are 2"),
        (CLEAN + "0,5,rbf,true,1\n", "Line 4: It has too many cells"),
        (CLEAN + "3000,rbf,true,1\n", "Line 4: 'rate' is '3000', but takes numbers from 0 to"),
        (CLEAN + "1,poly,true,1\n", "Line 4: 'kind' is 'poly'"),
        (CLEAN + "1,rbf,true,93%\n", "Line 4: reward is '93%'"),
        (CLEAN + '"1,234",rbf,true,1\n', "thousands separator"),
        ("rate;kind;bias;reward\n1.234;rbf;true;1\n", "thousands separator"),
        ("rate;kind;bias;reward\n1.234;rbf;true;0,5\n", "thousands separator"),
    ],
)
def test_a_faulty_or_ambiguous_file_is_refused_with_the_cause(text, message):
    with pytest.raises(Failure, match=message):
        read_table(text, VARIABLES)


def test_text_stays_text_in_a_spreadsheet_and_loads_back_as_it_was():
    values = (*RISKY, "plain", "Plain", 'say "a"\r\nb', "a\rb", "1", 1, True, -0.5)
    variables = [Variable("=name", values)]
    text = write_table(variables, [[value] for value in values], [0.0] * len(values), ",")
    (name, _), *rows = csv.reader(text.splitlines(keepends=True))
    assert name == "'=name"
    assert [row[0] for row in rows[: len(RISKY) + 1]] == [*(f"'{x}" for x in RISKY), "plain"]
    assert [repr(row["=name"]) for row in read_table(text, variables)[0]] == [
        *map(repr, values[:-3]),
        *("1.0", "True", "-0.5"),
    ]


@pytest.mark.parametrize("ending", ["csv", "TSV", "json"])
def test_an_export_loads_into_a_new_study(gradmill, embedded, client, name, tmp_path, ending):
    variables = [{"name": "é", "low": 0, "high": 1}, {"name": "kind", "values": ["=a", 2, True]}]
    old, new = (client.study(name + x, variables=variables, minimize=True) for x in "ab")
    rows = [{"é": 1 / 3, "kind": kind} for kind in ("=a", "=a", 2, True)]
    # In a noisy study, the second row is a new evaluation and leaves the failure as it is.
    old.add(rows, [None, 0.1, -1e-30, 3], replace=True)
    file = tmp_path / f"rows.{ending}"
    gradmill("study", old.name, "--export", file, url=embedded.url)
    assert ("\t" in file.read_text("utf-8")) == (ending == "TSV")
    done = gradmill("study", new.name, "--import", file)
    assert "Added 4 new rows" in done.stderr
    assert "kind = " in done.stdout
    assert repr(new.rows()[0]) == repr(rows)
    np.testing.assert_array_equal(new.rows()[1], [np.nan, 0.1, -1e-30, 3])


def test_a_refused_file_adds_no_row(gradmill, embedded, client, name, tmp_path):
    study, file = client.study(name, sizes=[2, 3], deterministic=True), tmp_path / "rows.csv"
    file.write_text("X1;X0;reward\n2;1;5\n", "utf-8-sig")
    gradmill("study", name, "--import", file, url=embedded.url)
    for content, message in [
        (b"x0,x1,reward\n0,0,1\n\n1,2,6\n", "Line 4: rewards[1] is 6.0"),
        (b'x0,x1,reward,note\n0,0,1,"open\n0,1,2,\n', "unexpected end of data"),
        ("x0,x1,reward\n0,0,1\n".encode("utf-16"), "UTF-8"),
    ]:
        file.write_bytes(content)
        assert message in message_of(gradmill("study", name, "--import", file))
    assert [column.tolist() for column in study.rows()] == [[[1, 2]], [5]]
    assert ".xlsx" in message_of(gradmill("study", name, "--export", tmp_path / "rows.xlsx"))
    assert not (tmp_path / "rows.xlsx").exists()


def test_a_plot_shows_names_and_values(gradmill, embedded, client, name, tmp_path):
    variables = [{"name": "$x^", "values": ["$a^", "b"]}, {"name": "rate", "low": 0, "high": 5}]
    study = client.study(name, variables=variables, minimize=True, deterministic=True)
    rows = study.suggest(60, seed=0)
    study.add(rows, [row["rate"] + 9 * (row["$x^"] == "b") for row in rows])
    gradmill("study", name, "--plot", tmp_path / "a.svg", url=embedded.url)
    picture = (tmp_path / "a.svg").read_text()
    assert all(text in picture for text in ("$x^", "best at $a^", "best at 0 to 1 "))

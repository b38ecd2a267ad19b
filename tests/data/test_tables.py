import re

import click
import numpy as np
import pytest

from quantkit.cli.sample_options import sample_options
from quantkit.data.feed import Feed
from quantkit.errors import QuantkitError
from tests.data.feeding import entry, feed, labels, port, program, program_of, ramp, values

MODEL = program((1, 3))
EXPECTED = np.float32([[1.5, -2, 1234.25], [0.125, 5, 6]])


def table(tmp_path, text, encoding="utf-8", name="t.csv"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return tmp_path / name


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "1.5,-2,1234.25\n0.125,5,6",
        "a,b,°C\r\n1.5, -2, 1234.25\r\n\r\n,,\r\n1.25e-1,+5,6\r\n",
        "Run 7, 2024\n\na;b;c\n1,5;-2;1.234,25\n0,125;5;6\n;;\n",
        "sep=;\na;b;c;\n1,5;-2;1 234,25;\n0,125;5;6;\n",
        "Title,,\na,b,c\nm,s,kg\n1.5,-2,1234.25\na,b,c\n.125,5,6",
        "a\tb\tc\r1,5\t-2\t1234,25\r0,125\t5\t6\r",
        '"a","b","c"\n"1.5","-2","1,234.25"\n"0.125","5","6"',
        "# a b c\n  1.5  -2  1234.25\n  0.125  5  6\n",
        "1.5|-2|1234.25\n0.125|5|6\n# done, twice\n#end\n",
        'note,a,b,c\n"x;y|z",1.5,-2,1234.25\n"x;y",0.125,5,6',
        "0,1,2\n1.5,-2,1234.25\n0.125,5,6",
        ",0,1,2\n0,1.5,-2,1234.25\n1,0.125,5,6",
        "time,a,b,c\n10:00:01,1.5,-2,1234.25\n10:00:02,0.125,5,6",
    ],
)
def test_a_messy_table_gives_the_samples_of_its_clean_twin(tmp_path, text, encoding):
    np.testing.assert_array_equal(values(feed(table(tmp_path, text, encoding), MODEL)), EXPECTED)


@pytest.mark.parametrize("name", ["t.TSV", "t.txt"])
def test_other_suffixes(tmp_path, name):
    path = table(tmp_path, "1.5\t-2\t1234.25\n0.125\t5\t6", name=name)
    np.testing.assert_array_equal(values(feed(path, MODEL)), EXPECTED)


@pytest.mark.parametrize("column", ["kind", " Kind", 2, "2", "-3"])
def test_label_column(tmp_path, column):
    samples = list(feed(table(tmp_path, "a,kind,b,c\n1.5,2,-2,1234.25\n0.125,0,5,6"), MODEL, label_column=column))
    np.testing.assert_array_equal(values(samples), EXPECTED)
    assert repr(labels(samples)) == "[2, 0]"


def test_named_classes_need_their_order(tmp_path):
    path = table(tmp_path, "1,2,3,run\n4,5,6,walk")
    assert labels(feed(path, MODEL, label_column=-1, class_names=["walk", "run"])) == [1, 0]
    samples = feed(path, MODEL, label_column=-1)
    assert labels(samples) == [None, None]
    assert "class_names=" in samples.warnings[0]


def test_rows_are_time_steps_of_a_window(tmp_path):
    rows = ramp(9, 3) + 1
    path = table(tmp_path, "\n".join(f"{a},{b},{c},{n}" for n, (a, b, c) in enumerate(rows)))
    windows = rows[:8].reshape(2, 4, 3)
    for shape, expected in (((1, 4, 3), windows), ((1, 3, 4), windows.transpose(0, 2, 1))):
        source = feed(path, program(shape), label_column=4)
        samples = list(source)
        np.testing.assert_array_equal(values(samples), expected)
        assert labels(samples) == [3, 7]
        assert "last 1 row" in source.warnings[0]


def test_columns_named_after_inputs(tmp_path):
    model = program_of(entry(port("age", (1, 1), "int64"), port("kg", (1, 1))))
    (sample,) = feed(table(tmp_path, "kg,age\n2.5,3"), model)
    assert [value.item() for value in sample.calls[0].inputs] == [3, 2.5]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no rows of numbers"),
        ("a,b,c\n", "no rows of numbers"),
        ("a,b,c,label\n1,2,3,0", "4 column.*label_column="),
        ("a,b,c\n1,2,3\n1,,3\n4,5,6", "Line 3.*nothing in the column b"),
        ("1,2,\n1,2,3\n4,5,6", "Line 1.*nothing"),
        ("1,2x,3\n1,2,3\n4,5,6", "Line 1.*'2x'"),
        ("1,2,3\n#DIV/0!,2,3\n4,5,6", "Line 2.*DIV"),
        ("1,2,3\n1,NaN,3\n4,5,6", "Line 2.*'NaN'"),
        ("1,2,3\n4,5,6\n1,2,3,4", "Line 3.*4 cells"),
        ("1,234\t2\t3\n4\t5\t6", "Line 1.*decimals or thousands"),
        ("1,5;2;3\n4.5;5;6", "Line 2.*'4.5'"),
    ],
)
def test_unclear_tables_are_refused(tmp_path, text, message):
    with pytest.raises(QuantkitError, match=message):
        feed(table(tmp_path, text), MODEL)


@pytest.mark.parametrize("cell", ["10%", "(1.2)", "$1,200.50", "-€5", "3,5 €", "USD 7", "12 kg", "9.8m/s2", "20 °C"])
@pytest.mark.parametrize("others", ["1;{};3", "{0};{0};3", "{0};{0};{0}"], ids=["one", "two", "all"])
def test_a_column_of_numbers_with_units_is_named_as_the_cause(tmp_path, cell, others):
    with pytest.raises(QuantkitError, match=re.escape(f"share has {cell!r}")):
        feed(table(tmp_path, "a;share;c\n" + (others.format(cell) + "\n") * 6), MODEL)


def test_a_first_row_with_a_number_in_brackets_is_no_header(tmp_path):
    with pytest.raises(QuantkitError, match=r"Line 2.*'\(1.2\)' in the column a"):
        feed(table(tmp_path, "a,b,c\n(1.2),(2),3\n4,5,6\n7,8,9"), MODEL)


def test_a_column_with_units_that_the_model_does_not_need_is_left_out(tmp_path):
    samples = feed(table(tmp_path, "a,battery,b,c\n0,90%,1,2\n3,89%,4,5"), MODEL)
    np.testing.assert_array_equal(values(samples), ramp(2, 3))
    assert "battery" in samples.warnings[0]


def test_an_empty_label_column_is_refused(tmp_path):
    with pytest.raises(QuantkitError, match=r"column label .* has no labels"):
        feed(table(tmp_path, "a,b,c,label\n1,2,3,\n4,5,6,"), MODEL, label_column="label")


def test_a_first_row_that_may_be_a_header_is_pointed_out(tmp_path):
    samples = feed(table(tmp_path, "0,1,2\n3,4,5"), MODEL)
    np.testing.assert_array_equal(values(samples), ramp(2, 3))
    assert "header" in samples.warnings[0]


def test_damaged_tables_give_samples_or_a_message(tmp_path):
    random, pieces, refused = np.random.default_rng(0), [*',;\t\n"#.-e \0', "", "label"], 0
    for _ in range(300):
        text = list("a,b,c,label\n1.5,2,3,0\n4,5,6,1\n7,8,9,2\n"[random.integers(14) :])
        for position in random.integers(len(text), size=random.integers(5)):
            text[position] = pieces[random.integers(len(pieces))]
        try:
            list(feed(table(tmp_path, "".join(text)), MODEL, label_column=[-1, "label", None][random.integers(3)]))
        except QuantkitError:
            refused += 1
    assert 0 < refused < 300


READINGS = np.random.default_rng(0).normal(size=(8, 3)).round(3)


def lines(prefix=""):
    return "".join(prefix.format(n) + ",".join(map(str, row)) + "\n" for n, row in enumerate(READINGS))


@pytest.mark.parametrize(
    "options",
    [{"drop_columns": "Time"}, {"drop_columns": [1]}, {"columns": ["a", "B", "c"]}, {"columns": [2, 3, -1]}],
)
def test_columns_are_chosen_or_dropped(tmp_path, options):
    samples = feed(table(tmp_path, "time,a,b,c\n" + lines("170000000{},")), MODEL, **options)
    np.testing.assert_allclose(values(samples), READINGS, 1e-6)
    assert not samples.warnings


def test_chosen_columns_come_in_the_order_given_and_the_others_are_not_checked(tmp_path):
    path = table(tmp_path, 'a,spare,"b, raw",c\n1,9,2,3\n4,broken,5,6\n7,9,8,9')
    command = click.command()(sample_options(lambda data: data))
    data = command.main(["--data", str(path), "--columns", 'c,"b, raw"', "--columns", "a"], standalone_mode=False)
    assert values(Feed(data, MODEL)).tolist() == [[3, 2, 1], [6, 5, 4], [9, 8, 7]]
    with pytest.raises(QuantkitError, match=r"no column d\. Its columns are a, spare"):
        feed(path, MODEL, columns=["a", "d"])


@pytest.mark.parametrize("header", ["400,410,420", "2019,2020,2021", "101,205,17", "0.1,0.2,0.3"])
def test_a_header_of_numbers_is_pointed_out_and_can_be_declared(tmp_path, header):
    path = table(tmp_path, f"{header}\n{lines()}")
    assert "header=True" in feed(path, MODEL).warnings[0]
    np.testing.assert_allclose(values(feed(path, MODEL, header=True)), READINGS, 1e-6)
    as_data = feed(path, MODEL, header=False)
    assert (len(list(as_data)), as_data.warnings) == (9, [])


@pytest.mark.parametrize(
    ("prefix", "closing"),
    [("r{},", "Total,{}"), ("r{},", "TOTAL:,{}\nAverage,1,2,3"), ("r{},", ",{}"), ("r{},", "Yhteensä,{}"), ("", "{}")],
)
def test_closing_totals_are_left_out(tmp_path, prefix, closing):
    sums = ",".join(map(str, READINGS.sum(0).round(3)))
    samples = feed(table(tmp_path, lines(prefix) + closing.format(sums)), MODEL)
    np.testing.assert_allclose(values(samples), READINGS, 1e-6)
    assert "totals" in samples.warnings[-1]


def test_a_word_that_other_rows_have_too_marks_no_total(tmp_path):
    assert len(list(feed(table(tmp_path, "max,1,5,3\nmean,4,2,6\nmax,7,1,9\nmean,1,9,2"), MODEL))) == 4
    assert len(list(feed(table(tmp_path, "good,1,5,3\n" + lines("average,")), MODEL))) == 9


@pytest.mark.parametrize("text", [lines("#{},"), lines("A{},").replace("A3", "#3").replace("A0", "#0")])
def test_an_id_may_start_with_a_hash(tmp_path, text):
    path = table(tmp_path, f"#exported today\nid,a,b,c\n{text}# 8,1,2,3\n")
    np.testing.assert_allclose(values(feed(path, MODEL)), READINGS, 1e-6)


def test_a_row_of_numbers_can_still_be_commented_out(tmp_path):
    np.testing.assert_allclose(values(feed(table(tmp_path, f"#1,2,3\n{lines()}#4,5,6"), MODEL)), READINGS, 1e-6)


@pytest.mark.parametrize(("mark", "expected"), [(",", 1.25), (".", 1250)])
def test_the_decimal_mark_can_be_given(tmp_path, mark, expected):
    assert values(feed(table(tmp_path, "1,250\t2\t3\n4\t5\t6"), MODEL, decimal=mark))[0, 0] == expected


def test_truth_values_and_a_typeset_minus_are_numbers(tmp_path):
    assert values(feed(table(tmp_path, "TRUE,false,\u22122.5"), MODEL)).tolist() == [[1, 0, -2.5]]


def test_columns_that_cannot_be_dropped_are_pointed_out():
    assert "Only a table" in feed(READINGS, MODEL, drop_columns=1).warnings[0]
